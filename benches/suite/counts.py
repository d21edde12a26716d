"""Counts the instructions, allocations and system calls of a request, which do not vary as times do."""

import json
from collections.abc import Iterator
from pathlib import Path

from . import egress, peers, previews
from .comparison import Proxy
from .environment import LOAD_CORE, PROXY_CORE, Environment
from .installation import Installation
from .results import Counts, Results

# Requests in flight. HTTP/2's are the streams of one connection.
CONCURRENCY = {"http1": 1, "paths": 1, "http2": 8}
ALLOCATORS = {"malloc", "calloc", "realloc", "posix_memalign", "aligned_alloc"}
ALLOCATORS |= {f"mi_{kind}alloc{ending}" for kind in ("m", "z", "re") for ending in ("", "_aligned")}
ALLOCATORS |= {"mi_wmalloc_small", "mi_wzalloc_small"}
# It would interrupt a slowed plugin as if that ran too long.
TIMER_THREAD = "plugin-ticker"


def per_request(env: Environment) -> Results:
    api, porthole = egress.start_api(env), Installation(env, PROXY_CORE)
    others = peers.for_previews(env, "bare hyper", "nginx", "HAProxy")
    edges = {"Porthole": previews.preview_target(env, porthole), **others}
    for title, work in ("preview, HTTP/1.1", "http1"), ("preview, HTTP/2", "http2"):
        for name, proxy in edges.items():
            yield count(env, title, work, name, proxy)
    gateways = {
        "Porthole, no injection": egress.with_key(egress.egress_target(env, porthole, api, egress.ALLOW, "plain")),
        "Porthole, `api-key`": egress.egress_target(env, porthole, api, egress.ALLOW + egress.INJECT),
        "Porthole, `aws-sigv4`": egress.egress_target(env, porthole, api, egress.ALLOW + egress.SIGN, "signed"),
        **peers.for_egress(env, api, "bare hyper", "nginx"),
    }
    for name, proxy in gateways.items():
        yield count(env, "egress over HTTPS", "paths", name, proxy)


def count(env: Environment, title: str, work: str, name: str, proxy: Proxy) -> Counts:
    def load(*more: str) -> str:
        command = [*proxy.load(env, work), f"--concurrency={CONCURRENCY[work]}", *more]
        return env.run(*command, core=LOAD_CORE, netns=proxy.netns)

    before = run_times(proxy)
    load("--millis=200")
    after = run_times(proxy)
    busiest = max(after, key=lambda thread: after[thread] - before.get(thread, 0))
    timers = [each for each in busiest.parent.iterdir() if (each / "comm").read_text().strip() == TIMER_THREAD]
    allocators = ",".join(map(str, allocator_addresses(env, busiest)))
    flags = [f"--count={busiest.name}", f"--allocators={allocators}", *(f"--freeze={each.name}" for each in timers)]
    return Counts(title, name, **json.loads(load("--millis=600000", *flags)))


def run_times(proxy: Proxy) -> dict[Path, int]:
    threads = (thread for pid in proxy.pids() for thread in Path(f"/proc/{pid}/task").iterdir())
    return {thread: int((thread / "schedstat").read_text().split()[0]) for thread in threads}


def allocator_addresses(env: Environment, thread: Path) -> Iterator[int]:
    program = str((thread / "exe").readlink())
    for line in (thread / "maps").read_text().splitlines():
        span, _, offset, *_, file = line.split()
        if int(offset, 16) == 0 and (file == program or "/libc.so" in file):
            symbols = env.run("nm", "--defined-only", *([] if file == program else ["--dynamic"]), file)
            for address, _, symbol in (each.split(maxsplit=2) for each in symbols.splitlines()):
                if symbol.split("@")[0] in ALLOCATORS:
                    yield int(span.split("-")[0], 16) + int(address, 16)
