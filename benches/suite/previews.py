"""The edge, beside reverse proxies that check no token."""

from . import contest, peers
from .contest import Proxy, among
from .figures import Figure, Findings
from .installation import Installation
from .stage import LOAD_CORE, PROXY_CORE, Stage, memory

IDLE_SOCKETS = 8000
PEERS = ("nginx", "HAProxy", "Caddy", "pingora")


def serving(stage: Stage, porthole: Installation) -> Proxy:
    """Gives it a sandbox with the origin in it."""
    netns = porthole.container("app")
    stage.start(stage.rig, "origin", "0.0.0.0:3000", core=LOAD_CORE, netns=netns)
    stage.until_listening("127.0.0.1:3000", netns)
    preview = porthole.preview("app")
    return Proxy(porthole.https, preview.host, porthole.pids, {"x-porthole-token": preview.token})


def lineup(stage: Stage) -> dict[str, Proxy]:
    return {"Porthole": serving(stage, Installation(stage, PROXY_CORE)), **peers.for_previews(stage)}


def http1(stage: Stage) -> Findings:
    yield (found := contest.hold(stage, "preview, HTTP/1.1", "http1", lineup(stage)))
    yield Figure("HTTP/1.1: CPU, to the best of nginx and HAProxy", found.against("cpu", *PEERS[:2]), "×", at_most=1)
    yield Figure("HTTP/1.1: p99, to the same", found.against("p99", *PEERS[:2]), "×", at_most=1.2)


def http2(stage: Stage) -> Findings:
    yield (found := contest.hold(stage, "preview, HTTP/2", "http2", among(lineup(stage), "Porthole", *PEERS)))
    yield Figure("HTTP/2: CPU, to the best of nginx and HAProxy", found.against("cpu", *PEERS[:2]), "×", at_most=0.85)


def http3(stage: Stage) -> Findings:
    yield (found := contest.hold(stage, "preview, HTTP/3", "http3", among(lineup(stage), "Porthole", "Caddy")))
    yield Figure("HTTP/3: CPU, to Caddy", found.against("cpu", "Caddy"), "×", at_most=0.5)


def connections(stage: Stage) -> Findings:
    return by_rate(stage, "new TLS connections", "connections")


def download(stage: Stage) -> Findings:
    return by_rate(stage, "a download of 1 GiB", "download")


def echo(stage: Stage) -> Findings:
    return by_rate(stage, "WebSocket echo", "echo")


def by_rate(stage: Stage, title: str, work: str) -> Findings:
    yield (found := contest.hold(stage, title, work, lineup(stage)))
    yield Figure(f"{title}: rate, to the best peer", found.against("rate", *PEERS), "×", at_least=1)


def idle(stage: Stage) -> Findings:
    for name, proxy in among(lineup(stage), "Porthole", "nginx", "HAProxy").items():
        before = memory(*proxy.pids())
        holder = stage.start(*proxy.load(stage, "idle"), "--width", IDLE_SOCKETS, core=LOAD_CORE, talks=True)
        assert holder.stdout and holder.stdout.readline() == "open\n", f"{name} did not open them all"
        each = (memory(*proxy.pids()) - before) / IDLE_SOCKETS / 1000
        holder.communicate()
        assert holder.returncode == 0, f"{name} did not keep them all"
        target = 24 if name == "Porthole" else None
        yield Figure(f"{IDLE_SOCKETS:,} idle WebSockets: memory for each, {name}", each, "KB", at_most=target)
