"""The soak test: a long, moderate load of every kind at once, to find rare failures and leaks."""

import itertools
import json
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from statistics import median
from threading import Event

from . import egress, processes, vms
from .comparison import Proxy
from .environment import Environment, proc_bytes
from .installation import Installation, Preview
from .results import Figure, Results

SECONDS = 20 * 60
# The periods to compare, as fractions of the run. Caches and pools fill before the early period.
EARLY, LATE = (0.25, 0.4), (0.85, 1.0)
MEMORY_TOLERANCE = 1.1
DESCRIPTOR_TOLERANCE = 10
SLEEPERS = 6


@dataclass(frozen=True)
class Workload:
    """A load that runs in a loop. `work` returns the number of requests that it made."""

    name: str
    work: Callable[[], int]
    rest: float = 0


@dataclass(frozen=True)
class Sample:
    memory: int
    descriptors: int


def soak(env: Environment) -> Results:
    api = egress.start_api(env)
    porthole = Installation(env)
    agent = egress.egress_target(env, porthole, api, egress.ALLOW + egress.INJECT)
    lifecycle = process_wakes, vm_wakes, churn
    workloads = [*traffic(env, porthole, agent), *(start(env, porthole) for start in lifecycle)]
    roles, over = porthole.roles(), Event()
    with ThreadPoolExecutor(len(workloads)) as pool:
        running = {workload.name: pool.submit(repeat, workload, over) for workload in workloads}
        try:
            samples = watch(roles)
        finally:
            over.set()
    counts = {name: each.result() for name, each in running.items()}
    total = sum(counts.values(), Counter[str]())

    assert porthole.is_ready(), "a role is not ready"
    wakes = {each["name"]: each["wakes"] for each in porthole.request("GET", "sandboxes")}
    yield Figure(f"requests and WebSocket messages in {SECONDS // 60} minutes", total["requests"], "")
    yield Figure("failures, including API calls", total["failures"], "", at_most=0)
    yield Figure("wakes of the VM, from paused and from hibernated in turn", wakes.pop("vm"), "")
    yield Figure("wakes of process sandboxes", sum(wakes.values()), "")
    yield Figure("sandboxes created, visited and deleted", counts["churn"]["requests"], "")
    for role, own in samples.items():
        yield from growth(role, own)


def traffic(env: Environment, porthole: Installation, agent: Proxy) -> Iterator[Workload]:
    preview = processes.serve(env, porthole, "app")
    app = Proxy(porthole.https, preview.host, porthole.pids, {"x-porthole-token": preview.token})

    def load(name: str, proxy: Proxy, work: str, rest_millis: int = 80, seconds: int = 10) -> Workload:
        options: list[str | int] = ["--concurrency", 16, "--rest-millis", rest_millis, "--millis", 1000 * seconds]
        command = [*proxy.load(env, work), *options]
        return Workload(name, lambda: round(seconds * float(json.loads(env.run(*command, netns=proxy.netns))["rate"])))

    for work in "http1", "http2", "http3", "echo":
        yield load(work, app, work)
    yield load("new connections", app, "connections", rest_millis=800)
    yield load("lasting WebSockets", app, "echo", rest_millis=1000, seconds=SECONDS)
    yield load("egress", agent, "http1")


def process_wakes(env: Environment, porthole: Installation) -> Workload:
    """Visits sandboxes that pause when idle, at random, so that some visits race with a pause."""
    names, rng = (f"sleeper{number}" for number in range(SLEEPERS)), random.Random(0)
    previews = [processes.serve(env, porthole, name, sleep={"pause_after": "1s"}) for name in names]
    return Workload("process wakes", lambda: visit(porthole, rng.choice(previews)), rest=0.25)


def vm_wakes(env: Environment, porthole: Installation) -> Workload:
    (preview, _), states = vms.boot(env, porthole), itertools.cycle(["paused", "hibernated"])

    def work() -> int:
        porthole.set_state("vm", next(states))
        time.sleep(2)
        return visit(porthole, preview)

    return Workload("VM wakes", work, rest=3)


def churn(env: Environment, porthole: Installation) -> Workload:
    names = (f"brief{number}" for number in itertools.count())

    def work() -> int:
        name = next(names)
        requests = visit(porthole, processes.serve(env, porthole, name, policy="bench"))
        porthole.call("DELETE", f"sandboxes/{name}")
        return requests

    return Workload("churn", work, rest=0.5)


def visit(porthole: Installation, preview: Preview) -> int:
    visitor = porthole.visitor()
    with visitor.socket:
        visitor.first_byte(preview.request())
    return 1


def repeat(workload: Workload, over: Event) -> Counter[str]:
    counts = Counter[str]()
    while not over.wait(workload.rest):
        try:
            counts["requests"] += workload.work()
        except (OSError, HTTPException, RuntimeError) as error:
            counts["failures"] += 1
            print(f"{time.strftime('%X')} {workload.name}: {error}", file=sys.stderr)
            over.wait(1)
    return counts


def watch(roles: dict[str, int]) -> dict[str, list[Sample]]:
    """Samples each role once a second. Fails if a role exits."""
    samples, started = {role: list[Sample]() for role in roles}, time.monotonic()
    for second in range(1, SECONDS):
        time.sleep(max(0, started + second - time.monotonic()))
        for role, pid in roles.items():
            # Anonymous memory only, since file-backed pages vary with the kernel's page cache.
            samples[role].append(
                Sample(proc_bytes(f"/proc/{pid}/status", "RssAnon:"), len(os.listdir(f"/proc/{pid}/fd")))
            )
    return samples


def growth(role: str, samples: list[Sample]) -> Results:
    def typical(start: float, end: float) -> tuple[float, float]:
        part = samples[round(start * len(samples)) : round(end * len(samples))]
        return median(each.memory for each in part), median(each.descriptors for each in part)

    (memory, descriptors), (late_memory, late_descriptors) = typical(*EARLY), typical(*LATE)
    title = f"{role}: late memory ÷ early memory ({memory / 1e6:.1f} MB)"
    yield Figure(title, late_memory / memory, "×", at_most=MEMORY_TOLERANCE)
    title = f"{role}: late descriptors − early descriptors ({descriptors:.0f})"
    yield Figure(title, round(late_descriptors - descriptors), "", at_most=DESCRIPTOR_TOLERANCE)
