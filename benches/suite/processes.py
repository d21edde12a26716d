"""Waking and making sandboxes of the `process` driver."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from .figures import Figure, Findings, milliseconds
from .installation import Installation, Preview
from .stage import Stage

AT_ONCE = 8
CROWD = 500
# For Porthole to finish what a pause leaves it to do, as it would have long before a real visitor comes.
SETTLE = 0.02


def serve(stage: Stage, porthole: Installation, name: str, **fields: object) -> Preview:
    mount = f"{stage.rig.parent}:/opt/rig:ro"
    porthole.create(name, mounts=[mount], command=["/opt/rig/rig", "origin", "0.0.0.0:3000"], **fields)
    return porthole.preview(name)


def awake_and_woken(porthole: Installation, name: str, preview: Preview, count: int) -> tuple[list[float], list[float]]:
    visitor, awake, woken = porthole.visitor(), [], []
    visitor.first_byte(preview.request())
    for _ in range(count):
        time.sleep(SETTLE)
        awake.append(visitor.first_byte(preview.request()))
        porthole.order(name, "paused")
        time.sleep(SETTLE)
        woken.append(visitor.first_byte(preview.request()))
    return awake, woken


def wake(stage: Stage) -> Findings:
    porthole = Installation(stage)
    awake, woken = awake_and_woken(porthole, "app", serve(stage, porthole, "app"), 300)
    for percentile, target in (50, 1), (99, 5):
        extra = milliseconds(woken, percentile) - milliseconds(awake)
        yield Figure(f"waking a process sandbox: p{percentile} over an awake request", extra, "ms", at_most=target)


def nextjs(stage: Stage) -> Findings:
    porthole, apps = Installation(stage), stage.tools.apps
    places = (apps, "/opt/apps"), (apps / "node_modules", "/home/sandbox/node_modules")
    mounts = [f"{host}:{guest}:ro" for host, guest in places]
    script = "cp -r /opt/apps/templates/next/. .; exec /opt/apps/node/bin/node node_modules/.bin/next dev"
    porthole.create("next", mounts=mounts, command=["sh", "-ec", script])
    awake, woken = awake_and_woken(porthole, "next", porthole.preview("next"), 40)
    yield Figure("first byte of a page of `next dev`, awake", milliseconds(awake), "ms")
    yield Figure("the same, from paused", milliseconds(woken), "ms")


def crowd(stage: Stage) -> Findings:
    porthole, numbers, previews = Installation(stage), itertools.count(), dict[str, Preview]()

    def make(deadline: float, most: float) -> int:
        visitor, in_time = porthole.visitor(), 0
        while time.perf_counter() < deadline and len(previews) < most:
            name = f"app{next(numbers)}"
            previews[name] = serve(stage, porthole, name)
            visitor.first_byte(previews[name].request())
            in_time += time.perf_counter() < deadline
        return in_time

    with ThreadPoolExecutor(AT_ONCE) as pool:
        deadline = time.perf_counter() + 5
        made = sum(pool.map(lambda _: make(deadline, 2 * CROWD), range(AT_ONCE)))
        yield Figure("process sandboxes made in 5 s, each to its first reply", made, "", at_least=400)
        sum(pool.map(lambda _: make(deadline + 300, CROWD), range(AT_ONCE)))
        sleepers = list(previews)[:CROWD]
        list(pool.map(lambda name: porthole.order(name, "paused"), sleepers))

    visitors = [porthole.visitor() for _ in sleepers]
    began = time.perf_counter()
    for name, visitor in zip(sleepers, visitors, strict=True):
        visitor.socket.sendall(previews[name].request())
    for visitor in visitors:
        visitor.read_answer()
    yield Figure(f"{CROWD} of them woken at once, to the last reply", 1000 * (time.perf_counter() - began), "ms")
