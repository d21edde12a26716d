"""Gateway benchmarks, against proxies that add a fixed header or only relay bytes."""

from dataclasses import replace
from pathlib import Path

from . import comparison, peers
from .comparison import Proxy, select
from .environment import API_NAME, LOAD_CORE, PROXY_CORE, Environment, Neighbour
from .installation import Installation
from .peers import KEY
from .results import Figure, Results

ALLOW = f"[[allow]]\nhosts = ['{API_NAME}']\nprivate = true\n"
INJECT = f"""[[inject]]
hosts = ['{API_NAME}']
plugin = 'api-key'
secrets = {{ key = 'bench' }}
config = {{ header = 'authorization', prefix = 'Bearer ' }}
"""


def start_api(env: Environment) -> Neighbour:
    """Starts a mock API that requires the key, so that a proxy which does not inject the key fails."""
    api = env.neighbour()
    address = f"{api.address}:443"
    origin = [address, "--identity", "identity.pem", "--key", f"Bearer {KEY}"]
    env.start(env.rig, "origin", *origin, core=LOAD_CORE, netns=api.netns)
    env.until_listening(address)
    env.overlay(Path("/etc/hosts"), f"127.0.0.1 localhost\n{api.address} {API_NAME}\n")
    return api


def egress_target(env: Environment, porthole: Installation, api: Neighbour, rules: str) -> Proxy:
    """Creates the secret, the policy `bench` and a sandbox with that policy. Returns the gateway as a load target."""
    porthole.call("PUT", "secrets/bench", {"value": KEY})
    porthole.apply("bench", rules)
    netns = porthole.container("agent", policy="bench")
    (env.folder / "bundle.pem").write_text(porthole.call("GET", "sandboxes/agent/slot")["bundle"])
    return Proxy(f"{api.address}:443", API_NAME, porthole.pids, roots="bundle.pem", netns=netns)


def start_proxies(env: Environment, rules: str) -> dict[str, Proxy]:
    api = start_api(env)
    ours = egress_target(env, Installation(env, PROXY_CORE), api, rules)
    return {"Porthole": ours, **peers.for_egress(env, api)}


def injection(env: Environment) -> Results:
    proxies = select(start_proxies(env, ALLOW + INJECT), "Porthole", "nginx", "Squid", "mitmproxy")
    yield (measured := comparison.run(env, "egress with key injection", "http1", proxies))
    yield Figure("injection and scrubbing: rate ÷ mitmproxy", measured.ratio("rate", "mitmproxy"), "×", at_least=15)
    ratio = measured.ratio("rate", "nginx")
    yield Figure("injection and scrubbing: rate ÷ nginx with a fixed header", ratio, "×", at_least=0.7)


def splice(env: Environment) -> Results:
    proxies = select(start_proxies(env, ALLOW), "Porthole", "HAProxy")
    proxies = {name: replace(proxy, headers={"authorization": f"Bearer {KEY}"}) for name, proxy in proxies.items()}
    for title, work in ("spliced egress, small responses", "http1"), ("spliced egress, 1 GiB", "download"):
        yield (measured := comparison.run(env, title, work, proxies))
        yield Figure(f"{title}: rate ÷ HAProxy", measured.ratio("rate", "HAProxy"), "×", at_least=0.9)
