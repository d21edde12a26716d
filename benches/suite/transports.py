"""Compares HTTP/2 and QUIC as the transport for a tunnel between two machines."""

from . import comparison
from .comparison import Proxy
from .environment import API_NAME, LOAD_CORE, PROXY_CORE, Environment
from .results import Figure, Results

# Without this, glibc returns freed buffers to the kernel at once, and a download pays to fault them in again.
KEEP_HEAP = f"MALLOC_TRIM_THRESHOLD_={256 << 20}"


def hop(env: Environment, transport: str, origin: str) -> Proxy:
    """Starts both ends of a tunnel, joined by a veth pair. The ends share a core, and the CPU time of both counts."""
    machine = env.neighbour()
    near, far = f"{machine.address}:9001", f"{machine.gateway}:9002"
    command, trust = ["env", KEEP_HEAP, str(env.rig), "hop", transport], [API_NAME, "identity.pem", "root.pem"]
    ends = [env.start(*command, "far", far, origin, *trust, core=PROXY_CORE)]
    env.until(f"{far} listens", lambda: env.run("ss", "--no-header", "--listening", "--tcp", "--udp", "src", far))
    ends.append(env.start(*command, "near", near, far, *trust, core=PROXY_CORE, netns=machine.netns))
    env.until_listening(near)
    return Proxy(near, API_NAME, lambda: [end.pid for end in ends])


def compare(env: Environment) -> Results:
    """The load generator's TLS terminates at the origin, so the tunnel only relays bytes."""
    guest = env.neighbour()
    origin = f"{guest.address}:443"
    env.start(env.rig, "origin", origin, "--identity", "identity.pem", core=LOAD_CORE, netns=guest.netns)
    env.until_listening(origin)
    hops = {"HTTP/2": hop(env, "http2", origin), "QUIC": hop(env, "quic", origin)}
    for title, work in ("a hop, small responses", "http1"), ("a hop, 1 GiB", "download"):
        yield (measured := comparison.run(env, title, work, hops))
        yield Figure(f"{title}: CPU, QUIC ÷ HTTP/2", measured.ratio("cpu", "HTTP/2", of="QUIC"), "×")
