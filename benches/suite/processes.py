"""Benchmarks of waking and creating sandboxes with the `process` driver."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from . import bare_bubblewrap
from .environment import Environment, busy_seconds, cpu_seconds, let_kernel_settle
from .installation import Installation, Preview
from .results import Figure, Results, milliseconds

CONCURRENCY = 8
WOKEN_AT_ONCE = 500
# Seconds for Porthole to finish its background work after a pause, as it would long before a real visit.
SETTLE = 0.02


def serve(env: Environment, porthole: Installation, name: str, **fields: object) -> Preview:
    mount = f"{env.rig.parent}:/opt/rig:ro"
    porthole.create(name, mounts=[mount], command=["/opt/rig/rig", "origin", "0.0.0.0:3000"], **fields)
    return porthole.preview(name)


def awake_and_woken(porthole: Installation, name: str, preview: Preview, count: int) -> tuple[list[float], list[float]]:
    visitor, awake, woken = porthole.visitor(), [], []
    visitor.first_byte(preview.request())
    for _ in range(count):
        time.sleep(SETTLE)
        awake.append(visitor.first_byte(preview.request()))
        porthole.set_state(name, "paused")
        time.sleep(SETTLE)
        woken.append(visitor.first_byte(preview.request()))
    return awake, woken


def wake(env: Environment) -> Results:
    porthole = Installation(env)
    awake, woken = awake_and_woken(porthole, "app", serve(env, porthole, "app"), 300)
    for percentile, target in (50, 1), (99, 5):
        extra = milliseconds(woken, percentile) - milliseconds(awake)
        yield Figure(f"waking a process sandbox: p{percentile} delay added to a request", extra, "ms", at_most=target)


def nextjs(env: Environment) -> Results:
    porthole, apps = Installation(env), env.tools.apps
    places = (apps, "/opt/apps"), (apps / "node_modules", "/home/sandbox/node_modules")
    mounts = [f"{host}:{guest}:ro" for host, guest in places]
    script = "cp -r /opt/apps/templates/next/. .; exec /opt/apps/node/bin/node node_modules/.bin/next dev"
    porthole.create("next", mounts=mounts, command=["sh", "-ec", script])
    awake, woken = awake_and_woken(porthole, "next", porthole.preview("next"), 40)
    yield Figure("first byte of a page of `next dev`, awake", milliseconds(awake), "ms")
    yield Figure("first byte of a page of `next dev`, from paused", milliseconds(woken), "ms")


def crowd(env: Environment) -> Results:
    by_hand = bare_bubblewrap.started_within(env, 5, CONCURRENCY)
    yield Figure("bare bubblewrap: sandboxes created and serving within 5 s", by_hand, "")
    let_kernel_settle()
    porthole, numbers, previews = Installation(env), itertools.count(), dict[str, Preview]()

    def make(deadline: float, most: float) -> int:
        visitor, in_time = porthole.visitor(), 0
        while time.perf_counter() < deadline and len(previews) < most:
            name = f"app{next(numbers)}"
            previews[name] = serve(env, porthole, name)
            visitor.first_byte(previews[name].request())
            in_time += time.perf_counter() < deadline
        return in_time

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        roles = porthole.pids()
        deadline, busy, own = time.perf_counter() + 5, busy_seconds(), cpu_seconds(*roles, with_children=False)
        made = sum(pool.map(lambda _: make(deadline, 2 * WOKEN_AT_ONCE), range(CONCURRENCY)))
        yield Figure("process sandboxes created and serving within 5 s", made, "", at_least=500)
        busy, own = busy_seconds() - busy, cpu_seconds(*roles, with_children=False) - own
        yield Figure("CPU per process sandbox: Porthole's roles", 1000 * own / len(previews), "ms")
        yield Figure("CPU per process sandbox: all else on the machine", 1000 * (busy - own) / len(previews), "ms")
        sum(pool.map(lambda _: make(deadline + 300, WOKEN_AT_ONCE), range(CONCURRENCY)))
        sleepers = list(previews)[:WOKEN_AT_ONCE]
        list(pool.map(lambda name: porthole.set_state(name, "paused"), sleepers))

    visitors = [porthole.visitor() for _ in sleepers]
    started = time.perf_counter()
    for name, visitor in zip(sleepers, visitors, strict=True):
        visitor.socket.sendall(previews[name].request())
    for visitor in visitors:
        visitor.read_response()
    elapsed = 1000 * (time.perf_counter() - started)
    yield Figure(f"{WOKEN_AT_ONCE} process sandboxes woken at once, until the last response", elapsed, "ms")
