"""The gateway, beside proxies that add a header or only pass bytes on."""

from dataclasses import replace
from pathlib import Path

from . import contest, peers
from .contest import Proxy, among
from .figures import Figure, Findings
from .installation import Installation
from .peers import KEY
from .stage import API_NAME, LOAD_CORE, PROXY_CORE, Neighbour, Stage

ALLOW = f"[[allow]]\nhosts = ['{API_NAME}']\nprivate = true\n"
INJECT = f"""[[inject]]
hosts = ['{API_NAME}']
plugin = 'api-key'
secrets = {{ key = 'bench' }}
config = {{ header = 'authorization', prefix = 'Bearer ' }}
"""


def start_api(stage: Stage) -> Neighbour:
    """The API refuses a request without the key, so a proxy that failed to add it cannot score."""
    api = stage.neighbour()
    address = f"{api.address}:443"
    origin = [address, "--identity", "identity.pem", "--key", f"Bearer {KEY}"]
    stage.start(stage.rig, "origin", *origin, core=LOAD_CORE, netns=api.netns)
    stage.until_listening(address)
    stage.overlay(Path("/etc/hosts"), f"127.0.0.1 localhost\n{api.address} {API_NAME}\n")
    return api


def governing(stage: Stage, porthole: Installation, api: Neighbour, rules: str) -> Proxy:
    """Gives it the key, the policy `bench`, and a sandbox under that."""
    porthole.call("PUT", "secrets/bench", {"value": KEY})
    porthole.apply("bench", rules)
    netns = porthole.container("agent", policy="bench")
    (stage.folder / "bundle.pem").write_text(porthole.call("GET", "sandboxes/agent/slot")["bundle"])
    return Proxy(f"{api.address}:443", API_NAME, porthole.pids, roots="bundle.pem", netns=netns)


def lineup(stage: Stage, rules: str) -> dict[str, Proxy]:
    api = start_api(stage)
    ours = governing(stage, Installation(stage, PROXY_CORE), api, rules)
    return {"Porthole": ours, **peers.for_egress(stage, api)}


def injection(stage: Stage) -> Findings:
    proxies = among(lineup(stage, ALLOW + INJECT), "Porthole", "nginx", "Squid", "mitmproxy")
    yield (found := contest.hold(stage, "egress with a key put in", "http1", proxies))
    yield Figure("injection and scrubbing: rate, to mitmproxy", found.against("rate", "mitmproxy"), "×", at_least=15)
    yield Figure("the same, to nginx with a fixed header", found.against("rate", "nginx"), "×", at_least=0.7)


def splice(stage: Stage) -> Findings:
    proxies = among(lineup(stage, ALLOW), "Porthole", "HAProxy")
    proxies = {name: replace(proxy, headers={"authorization": f"Bearer {KEY}"}) for name, proxy in proxies.items()}
    for title, work in ("spliced egress, small replies", "http1"), ("spliced egress, 1 GiB", "download"):
        yield (found := contest.hold(stage, title, work, proxies))
        yield Figure(f"{title}: rate, to HAProxy", found.against("rate", "HAProxy"), "×", at_least=0.9)
