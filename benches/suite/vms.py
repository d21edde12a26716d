"""Waking and forking VMs of the `qemu` driver."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import by_hand
from .figures import Figure, Findings, milliseconds
from .installation import Installation, Preview
from .stage import Stage, memory

SERVER = "mkdir -p www; echo hello >www/index.html; exec httpd -f -p 3000 -h www"
SETTLE = 0.1
CHILDREN = 20


def boot(stage: Stage, porthole: Installation) -> tuple[Preview, Path]:
    vm = porthole.create(
        "vm", driver="qemu", image=str(stage.tools.image), memory="128MiB", command=["sh", "-c", SERVER]
    )
    preview = porthole.preview("vm")
    porthole.visitor().first_byte(preview.request())
    return preview, porthole.state / "host/sandboxes" / vm["id"]


def wake(stage: Stage) -> Findings:
    porthole = Installation(stage)
    preview, folder = boot(stage, porthole)
    visitor = porthole.visitor()
    ours, theirs = [], []
    for _ in range(8 * stage.tools.rounds):
        porthole.order("vm", "paused")
        time.sleep(SETTLE)
        ours.append(visitor.first_byte(preview.request()))
        theirs.append(by_hand.resume(folder, SETTLE))
    yield from compare("paused", ours, theirs)

    ours, theirs, command = [], [], list[str]()
    for _ in range(2 * stage.tools.rounds):
        porthole.order("vm", "hibernated")
        theirs += [by_hand.restore(folder, command)] if command else []
        time.sleep(SETTLE)
        ours.append(visitor.first_byte(preview.request()))
        command = Path(f"/proc/{porthole.processes_of('vm')[0]}/cmdline").read_text().split("\0")[:-1]
    yield from compare("hibernated", ours, theirs)


def compare(state: str, ours: list[float], theirs: list[float]) -> Findings:
    yield Figure(f"waking a {state} VM, to the first byte", milliseconds(ours), "ms")
    yield Figure(f"from {state}, to the same by hand", milliseconds(ours) / milliseconds(theirs), "×", at_most=1.15)


def fork(stage: Stage) -> Findings:
    porthole = Installation(stage)
    preview, _ = boot(stage, porthole)
    visitor, waits, idle = porthole.visitor(), {1: list[float](), CHILDREN: list[float]()}, []
    for count in [*waits] * stage.tools.rounds:
        names, longest = [f"child{number}" for number in range(count)], 0.0
        with ThreadPoolExecutor(1) as pool:
            forking = pool.submit(porthole.call, "POST", "sandboxes/vm/forks", {"names": names})
            while not forking.done():
                longest = max(longest, visitor.first_byte(preview.request()))
                time.sleep(0.002)
            forking.result()
        waits[count].append(longest)
        for name in names:
            visitor.first_byte(porthole.preview(name).request())
        if count == CHILDREN:
            idle.append(memory(*(pid for name in names for pid in porthole.processes_of(name))) / count)
        for name in names:
            porthole.call("DELETE", f"sandboxes/{name}")

    one, many = map(milliseconds, waits.values())
    yield Figure(f"fork into {CHILDREN}: the longest wait of the parent's visitor", many, "ms", at_most=50)
    yield Figure("the same, to that for one child", many / one, "×", at_most=1)
    yield Figure("an idle child's memory", max(idle) / 1e6, "MB", at_most=64)
