"""Gateway benchmarks, against proxies that add a fixed header or only relay bytes."""

import json
import os
from dataclasses import replace
from pathlib import Path
from statistics import median

from . import comparison, peers
from .comparison import Proxy
from .environment import API_NAME, LOAD_CORE, PROXY_CORE, Environment, Neighbour, memory
from .installation import Installation
from .peers import KEY
from .results import Comparison, Figure, Results, Runs

ALLOW = f"[[allow]]\nhosts = ['{API_NAME}']\nprivate = true\ninspect = true\n"
INJECT = f"""[[inject]]
hosts = ['{API_NAME}']
plugin = 'api-key'
secrets = {{ key = 'bench' }}
config = {{ header = 'authorization', prefix = 'Bearer ' }}
"""
SIGN = f"""[[inject]]
hosts = ['{API_NAME}']
plugin = 'aws-sigv4'
secrets = {{ access_key_id = 'bench', secret_access_key = 'bench' }}
config = {{ region = 'us-east-1', service = 's3' }}
"""
STREAMS = 2000


def start_api(env: Environment) -> Neighbour:
    """Starts a mock API that requires the key, so that a proxy which does not inject the key fails."""
    api = env.neighbour()
    address = f"{api.address}:443"
    origin = [address, "--identity", "identity.pem", f"--key=Bearer {KEY}", f"--key=AWS4-HMAC-SHA256 Credential={KEY}/"]
    env.start(env.rig, "origin", *origin, core=LOAD_CORE, netns=api.netns)
    env.until_listening(address)
    env.overlay(Path("/etc/hosts"), f"127.0.0.1 localhost\n{api.address} {API_NAME}\n")
    return api


def egress_target(env: Environment, porthole: Installation, api: Neighbour, rules: str, name: str = "bench") -> Proxy:
    """Creates the secret, and a policy and a sandbox called `name`. Returns the gateway as a load target."""
    porthole.call("PUT", "secrets/bench", {"value": KEY})
    porthole.apply(name, rules)
    netns = porthole.container(name, policy=name)
    (env.folder / f"{name}.pem").write_text(porthole.call("GET", f"sandboxes/{name}/slot")["bundle"])
    return Proxy(f"{api.address}:443", API_NAME, porthole.pids, roots=f"{name}.pem", netns=netns)


def with_key(proxy: Proxy) -> Proxy:
    return replace(proxy, headers={"authorization": f"Bearer {KEY}"})


def start_proxies(env: Environment, rules: str, *names: str) -> dict[str, Proxy]:
    api = start_api(env)
    ours = egress_target(env, Installation(env, PROXY_CORE), api, rules)
    return {"Porthole": ours, **peers.for_egress(env, api, *names)}


def injection(env: Environment) -> Results:
    proxies = start_proxies(env, ALLOW + INJECT, "nginx", "bare hyper", "Squid", "mitmproxy")
    yield (measured := comparison.run(env, "egress with key injection", "http1", proxies))
    yield Figure("injection and scrubbing: rate ÷ mitmproxy", measured.ratio("rate", "mitmproxy"), "×", at_least=15)
    ratio = measured.ratio("rate", "nginx")
    yield Figure("injection and scrubbing: rate ÷ nginx with a fixed header", ratio, "×", at_least=0.9)
    yield Figure("a fixed header: bare hyper's rate ÷ nginx", measured.ratio("rate", "nginx", of="bare hyper"), "×")


def inspection(env: Environment) -> Results:
    proxies = {name: with_key(proxy) for name, proxy in start_proxies(env, ALLOW, "nginx").items()}
    yield (measured := comparison.run(env, "inspected egress", "http1", proxies))
    yield Figure("inspected HTTPS: rate ÷ nginx", measured.ratio("rate", "nginx"), "×", at_least=1)


def signing(env: Environment) -> Results:
    """Each request has its own path, and so its own signature to scrub."""
    api, porthole = start_api(env), Installation(env, PROXY_CORE)
    # With `token_paths`, `api-key` caches no edits.
    in_wasm = INJECT.replace("config = {", "config = { token_paths = ['/session'],")
    rules = {"api-key": INJECT, "api-key-in-wasm": in_wasm, "aws-sigv4": SIGN}
    proxies = {name: egress_target(env, porthole, api, ALLOW + injected, name) for name, injected in rules.items()}
    cached, *others = (runs.cpu for runs in comparison.run(env, "plugins", "paths", proxies).runs.values())
    uncached, signed = (1e6 * median(b - a for a, b in zip(cached, cpu, strict=True)) for cpu in others)
    yield Figure("`aws-sigv4`: CPU per request − that of `api-key`", signed, "µs", at_most=25)
    yield Figure("`api-key`: CPU per request if its wasm runs − if its edits are cached", uncached, "µs")


def streams(env: Environment) -> Results:
    """Memory is taken from a proxy's first round, since it reuses that memory later."""
    limits = f"[limits]\nconnections = {2 * STREAMS}\nconnections_per_second = {STREAMS}\n"
    proxies = start_proxies(env, ALLOW + INJECT + limits, "nginx")
    proxies["no proxy"] = with_key(Proxy(proxies["Porthole"].address, API_NAME, lambda: [os.getpid()]))
    measured, sizes = Comparison("events", {name: Runs() for name in proxies}), dict[str, float]()
    for name, proxy in [*proxies.items()] * min(env.tools.rounds, 3):
        before, command = memory(*proxy.pids()), [*proxy.load(env, "streams"), f"--concurrency={STREAMS}"]
        load = env.start(*command, core=LOAD_CORE, netns=proxy.netns, pipe_stdout=True)
        assert load.stdout and load.stdout.readline() == "open\n", f"{name} did not open them all"
        sizes.setdefault(name, (memory(*proxy.pids()) - before) / STREAMS / 1000)
        measured.runs[name].add(**json.loads(load.stdout.readline()))
        load.wait()
    direct = measured.runs.pop("no proxy")
    for name, runs in measured.runs.items():
        title = f"{STREAMS:,} model streams, {name}"
        for rank, own, base in ("p50", runs.p50, direct.p50), ("p99", runs.p99, direct.p99):
            yield Figure(f"{title}: {rank} delay added to an event", 1000 * (median(own) - median(base)), "ms")
        yield Figure(f"{title}: CPU per event", 1e6 * median(runs.cpu), "µs")
        yield Figure(f"{title}: memory per stream", sizes[name], "KB")


def splice(env: Environment) -> Results:
    api, porthole = start_api(env), Installation(env, PROXY_CORE)
    rules = ALLOW.replace("inspect = true", "inspect = false")
    ours, spare = (egress_target(env, porthole, api, rules, name) for name in ("bench", "spare"))
    assert spare.netns
    in_slot = peers.haproxy_in_slot(env, api, porthole.slot_of("spare"), spare.netns)
    proxies = {"Porthole": ours, **peers.for_egress(env, api, "HAProxy"), "HAProxy in a slot": in_slot}
    proxies = {name: with_key(replace(proxy, roots="root.pem")) for name, proxy in proxies.items()}
    for title, work in ("spliced egress, small responses", "http1"), ("spliced egress, 1 GiB", "download"):
        yield (measured := comparison.run(env, title, work, proxies))
        yield Figure(f"{title}: rate ÷ HAProxy", measured.ratio("rate", "HAProxy"), "×", at_least=1)
        ratio = measured.ratio("rate", "HAProxy", of="HAProxy in a slot")
        yield Figure(f"{title}: HAProxy's rate in a slot ÷ outside", ratio, "×")


PARTS = {"injection": injection, "inspection": inspection, "signing": signing, "streams": streams, "splice": splice}


def all_loads(env: Environment) -> Results:
    for part in PARTS.values():
        with Environment(env.tools) as own:
            yield from part(own)
