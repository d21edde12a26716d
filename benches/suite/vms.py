"""Benchmarks of starting, waking and forking VMs with the `qemu` driver."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import bare_qemu
from .environment import Environment, cpu_seconds, memory
from .installation import Installation, Preview
from .results import Figure, Results, milliseconds, timed

SERVER = "mkdir -p www; echo hello >www/index.html; exec httpd -f -p 3000 -h www"
SETTLE = 0.1
CHILDREN = 20


def boot(env: Environment, porthole: Installation) -> tuple[Preview, Path]:
    vm = porthole.create("vm", driver="qemu", image=str(env.tools.image), memory="128MiB", command=["sh", "-c", SERVER])
    preview = porthole.preview("vm")
    porthole.visitor().first_byte(preview.request())
    return preview, porthole.state / "host/sandboxes" / vm["id"]


def start(env: Environment) -> Results:
    """In both installations, the image's first VM keeps running."""
    installations = Installation(env), Installation(env, number=1, settings="host.boot_snapshots = 0")

    def first_command(porthole: Installation, name: str) -> None:
        porthole.create(name, driver="qemu", image=str(env.tools.image))
        porthole.run(name, "true")

    first, _ = (1000 * timed(first_command, porthole, "first") for porthole in installations)
    seconds, in_qemu = ([list[float]() for _ in installations] for _ in range(2))
    for which, porthole in [*enumerate(installations)] * env.tools.rounds:
        seconds[which].append(timed(first_command, porthole, "vm"))
        in_qemu[which].append(cpu_seconds(*porthole.processes_of("vm")))
        porthole.call("DELETE", "sandboxes/vm")
    restored, booted = map(milliseconds, seconds)
    yield Figure("a VM from an image to its first command", restored, "ms")
    yield Figure("a VM from an image to its first command ÷ a cold boot", restored / booted, "×", at_most=0.1)
    yield Figure("QEMU's own CPU time in that start ÷ a cold boot", milliseconds(in_qemu[0]) / booted, "×")
    yield Figure("an image's first VM, which takes the snapshot ÷ a cold boot", first / booted, "×")


def wake(env: Environment) -> Results:
    porthole = Installation(env)
    preview, folder = boot(env, porthole)
    visitor = porthole.visitor()
    ours, theirs, with_clock = [], [], []
    for _ in range(8 * env.tools.rounds):
        porthole.set_state("vm", "paused")
        time.sleep(SETTLE)
        ours.append(visitor.first_byte(preview.request()))
        theirs.append(bare_qemu.resume(folder, SETTLE, sets_clock=False))
        with_clock.append(bare_qemu.resume(folder, SETTLE, sets_clock=True))
    yield from compare("paused", ours, theirs)
    yield Figure(
        "waking a paused VM by hand: with its clock set ÷ without", milliseconds(with_clock) / milliseconds(theirs), "×"
    )

    ours, theirs, command = [], [], list[str]()
    for _ in range(2 * env.tools.rounds):
        porthole.set_state("vm", "hibernated")
        theirs += [bare_qemu.restore(folder, command)] if command else []
        time.sleep(SETTLE)
        ours.append(visitor.first_byte(preview.request()))
        command = Path(f"/proc/{porthole.processes_of('vm')[0]}/cmdline").read_text().split("\0")[:-1]
    yield from compare("hibernated", ours, theirs)


def compare(state: str, ours: list[float], theirs: list[float]) -> Results:
    yield Figure(f"waking a {state} VM, until the first byte", milliseconds(ours), "ms")
    yield Figure(f"waking a {state} VM ÷ bare QEMU", milliseconds(ours) / milliseconds(theirs), "×", at_most=1.15)


def fork(env: Environment) -> Results:
    porthole = Installation(env)
    preview, _ = boot(env, porthole)
    visitor, latencies, idle = porthole.visitor(), {1: list[float](), CHILDREN: list[float]()}, []
    for count in [*latencies] * env.tools.rounds:
        names, longest = [f"child{number}" for number in range(count)], 0.0
        with ThreadPoolExecutor(1) as pool:
            forking = pool.submit(porthole.call, "POST", "sandboxes/vm/forks", {"names": names})
            while not forking.done():
                longest = max(longest, visitor.first_byte(preview.request()))
                time.sleep(0.002)
            forking.result()
        latencies[count].append(longest)
        for name in names:
            visitor.first_byte(porthole.preview(name).request())
        if count == CHILDREN:
            idle.append(memory(*(pid for name in names for pid in porthole.processes_of(name))) / count)
        for name in names:
            porthole.call("DELETE", f"sandboxes/{name}")

    one, many = map(milliseconds, latencies.values())
    yield Figure(f"fork into {CHILDREN}: the parent's slowest response", many, "ms", at_most=50)
    yield Figure(f"the parent's slowest response, {CHILDREN} children ÷ 1 child", many / one, "×", at_most=1)
    yield Figure("an idle child's memory", max(idle) / 1e6, "MB", at_most=64)
