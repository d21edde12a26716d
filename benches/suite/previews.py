"""Edge benchmarks, against reverse proxies that check no token."""

from dataclasses import replace

from . import comparison, peers
from .comparison import Proxy, select
from .environment import LOAD_CORE, PROXY_CORE, Environment, memory
from .installation import Installation
from .peers import SAME_HEADERS
from .results import Comparison, Figure, Results

IDLE_SOCKETS = 8000
PEERS = ("nginx", "HAProxy", "Caddy", "pingora")


def preview_target(env: Environment, porthole: Installation) -> Proxy:
    """Creates a sandbox that runs the origin server, and returns its preview as a load target."""
    netns = porthole.container("app")
    env.start(env.rig, "origin", "0.0.0.0:3000", core=LOAD_CORE, netns=netns)
    env.until_listening("127.0.0.1:3000", netns)
    preview = porthole.preview("app")
    return Proxy(porthole.https, preview.host, porthole.pids, {"x-porthole-token": preview.token})


def start_proxies(env: Environment) -> dict[str, Proxy]:
    ours, others = preview_target(env, Installation(env, PROXY_CORE)), peers.for_previews(env)
    others[SAME_HEADERS] = replace(others[SAME_HEADERS], host=ours.host, headers=ours.headers)
    return {"Porthole": ours, **others}


def http1(env: Environment) -> Results:
    yield (measured := comparison.run(env, "preview, HTTP/1.1", "http1", start_proxies(env)))
    yield cpu_figure("HTTP/1.1", measured, 0.9)
    yield from bare_hyper("HTTP/1.1", measured)
    yield Figure("HTTP/1.1: p99 ÷ the best of nginx and HAProxy", measured.ratio("p99", *PEERS[:2]), "×", at_most=1.2)


def http2(env: Environment) -> Results:
    proxies = select(start_proxies(env), "Porthole", *PEERS, "bare hyper", SAME_HEADERS)
    yield (measured := comparison.run(env, "preview, HTTP/2", "http2", proxies))
    yield cpu_figure("HTTP/2", measured, 1)
    yield from bare_hyper("HTTP/2", measured)


def cpu_figure(protocol: str, measured: Comparison, target: float) -> Figure:
    title = f"preview, {protocol}: CPU ÷ the best of nginx and HAProxy"
    return Figure(title, measured.ratio("cpu", *PEERS[:2]), "×", at_most=target)


def bare_hyper(protocol: str, measured: Comparison) -> Results:
    for name in "bare hyper", SAME_HEADERS:
        ratio = measured.ratio("cpu", *PEERS[:2], of=name)
        yield Figure(f"{protocol}, {name}: CPU ÷ the best of nginx and HAProxy", ratio, "×")


def http3(env: Environment) -> Results:
    yield (measured := comparison.run(env, "preview, HTTP/3", "http3", select(start_proxies(env), "Porthole", "Caddy")))
    yield Figure("preview, HTTP/3: CPU ÷ Caddy", measured.ratio("cpu", "Caddy"), "×", at_most=0.5)


def connections(env: Environment) -> Results:
    return by_rate(env, "new TLS connections", "connections")


def download(env: Environment) -> Results:
    return by_rate(env, "a download of 1 GiB", "download")


def echo(env: Environment) -> Results:
    return by_rate(env, "WebSocket echo", "echo")


def by_rate(env: Environment, title: str, work: str) -> Results:
    yield (measured := comparison.run(env, title, work, select(start_proxies(env), "Porthole", *PEERS, "floor")))
    yield Figure(f"{title}: rate ÷ the best other proxy", measured.ratio("rate", *PEERS), "×", at_least=1)


def idle(env: Environment) -> Results:
    for name, proxy in select(start_proxies(env), "Porthole", "nginx", "HAProxy").items():
        before = memory(*proxy.pids())
        holder = env.start(*proxy.load(env, "idle"), "--concurrency", IDLE_SOCKETS, core=LOAD_CORE, pipe_stdout=True)
        assert holder.stdout and holder.stdout.readline() == "open\n", f"{name} did not open them all"
        each = (memory(*proxy.pids()) - before) / IDLE_SOCKETS / 1000
        holder.communicate()
        assert holder.returncode == 0, f"{name} did not keep them all"
        target = 24 if name == "Porthole" else None
        yield Figure(f"{IDLE_SOCKETS:,} idle WebSockets: memory per socket, {name}", each, "KB", at_most=target)
