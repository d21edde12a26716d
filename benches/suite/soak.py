"""Everything at once, at a moderate pace and for long, to show what fails now and then and what is never given back."""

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
from .contest import Proxy
from .figures import Figure, Findings
from .installation import Installation, Preview
from .stage import Stage, figure

SECONDS = 20 * 60
# As parts of the run. Caches and pools fill before the first.
EARLY, LATE = (0.25, 0.4), (0.85, 1.0)
MEMORY_TOLERANCE = 1.1
DESCRIPTOR_TOLERANCE = 10
SLEEPERS = 6


@dataclass(frozen=True)
class Chore:
    """`work` is done again and again, and returns how many requests it made."""

    name: str
    work: Callable[[], int]
    rest: float = 0


@dataclass(frozen=True)
class Sample:
    memory: int
    descriptors: int


def soak(stage: Stage) -> Findings:
    api = egress.start_api(stage)
    porthole = Installation(stage)
    agent = egress.governing(stage, porthole, api, egress.ALLOW + egress.INJECT)
    chores = [*traffic(stage, porthole, agent), naps(stage, porthole), vm_naps(stage, porthole), churn(stage, porthole)]
    roles, over = porthole.roles(), Event()
    with ThreadPoolExecutor(len(chores)) as pool:
        running = {chore.name: pool.submit(repeat, chore, over) for chore in chores}
        try:
            samples = watch(roles)
        finally:
            over.set()
    counts = {name: each.result() for name, each in running.items()}
    total = sum(counts.values(), Counter[str]())

    assert porthole.is_ready(), "a role is not ready"
    wakes = {each["name"]: each["wakes"] for each in porthole.request("GET", "sandboxes")}
    yield Figure(f"requests and WebSocket messages in {SECONDS // 60} minutes", total["requests"], "")
    yield Figure("failures, calls of the API included", total["failures"], "", at_most=0)
    yield Figure("wakes of the VM, from paused and from hibernated in turn", wakes.pop("vm"), "")
    yield Figure("wakes of process sandboxes", sum(wakes.values()), "")
    yield Figure("sandboxes made, visited and deleted", counts["churn"]["requests"], "")
    for role, own in samples.items():
        yield from growth(role, own)


def traffic(stage: Stage, porthole: Installation, agent: Proxy) -> Iterator[Chore]:
    preview = processes.serve(stage, porthole, "app")
    app = Proxy(porthole.https, preview.host, porthole.pids, {"x-porthole-token": preview.token})

    def load(name: str, proxy: Proxy, work: str, rest_millis: int = 80, seconds: int = 10) -> Chore:
        command = [*proxy.load(stage, work), "--width", 16, "--rest-millis", rest_millis, "--millis", 1000 * seconds]
        return Chore(name, lambda: round(seconds * float(json.loads(stage.run(*command, netns=proxy.netns))["rate"])))

    for work in "http1", "http2", "http3", "echo":
        yield load(work, app, work)
    yield load("new connections", app, "connections", rest_millis=800)
    yield load("lasting WebSockets", app, "echo", rest_millis=1000, seconds=SECONDS)
    yield load("egress", agent, "http1")


def naps(stage: Stage, porthole: Installation) -> Chore:
    """They pause by themselves and are visited by chance, so some visits meet one that is falling asleep."""
    names, chance = (f"sleeper{number}" for number in range(SLEEPERS)), random.Random(0)
    previews = [processes.serve(stage, porthole, name, sleep={"pause_after": "1s"}) for name in names]
    return Chore("naps", lambda: visit(porthole, chance.choice(previews)), rest=0.25)


def vm_naps(stage: Stage, porthole: Installation) -> Chore:
    (preview, _), states = vms.boot(stage, porthole), itertools.cycle(["paused", "hibernated"])

    def work() -> int:
        porthole.order("vm", next(states))
        time.sleep(2)
        return visit(porthole, preview)

    return Chore("the VM's naps", work, rest=3)


def churn(stage: Stage, porthole: Installation) -> Chore:
    names = (f"brief{number}" for number in itertools.count())

    def work() -> int:
        name = next(names)
        requests = visit(porthole, processes.serve(stage, porthole, name, policy="bench"))
        porthole.call("DELETE", f"sandboxes/{name}")
        return requests

    return Chore("churn", work, rest=0.5)


def visit(porthole: Installation, preview: Preview) -> int:
    visitor = porthole.visitor()
    with visitor.socket:
        visitor.first_byte(preview.request())
    return 1


def repeat(chore: Chore, over: Event) -> Counter[str]:
    counts = Counter[str]()
    while not over.wait(chore.rest):
        try:
            counts["requests"] += chore.work()
        except (OSError, HTTPException, RuntimeError) as error:
            counts["failures"] += 1
            print(f"{time.strftime('%X')} {chore.name}: {error}", file=sys.stderr)
            over.wait(1)
    return counts


def watch(roles: dict[str, int]) -> dict[str, list[Sample]]:
    """One a second. It fails if a role ends."""
    samples, began = {role: list[Sample]() for role in roles}, time.monotonic()
    for second in range(1, SECONDS):
        time.sleep(max(0, began + second - time.monotonic()))
        for role, pid in roles.items():
            # Pages of files come and go with the kernel's cache.
            samples[role].append(Sample(figure(f"/proc/{pid}/status", "RssAnon:"), len(os.listdir(f"/proc/{pid}/fd"))))
    return samples


def growth(role: str, samples: list[Sample]) -> Findings:
    def typical(start: float, end: float) -> tuple[float, float]:
        part = samples[round(start * len(samples)) : round(end * len(samples))]
        return median(each.memory for each in part), median(each.descriptors for each in part)

    (memory, descriptors), (late_memory, late_descriptors) = typical(*EARLY), typical(*LATE)
    title = f"{role}: memory late, to the {memory / 1e6:.1f} MB early"
    yield Figure(title, late_memory / memory, "×", at_most=MEMORY_TOLERANCE)
    title = f"{role}: descriptors late, over the {descriptors:.0f} early"
    yield Figure(title, round(late_descriptors - descriptors), "", at_most=DESCRIPTOR_TOLERANCE)
