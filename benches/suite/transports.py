"""A hop between two machines, over HTTP/2 and over QUIC."""

from . import contest
from .contest import Proxy
from .figures import Figure, Findings
from .stage import API_NAME, LOAD_CORE, PROXY_CORE, Stage

# Or glibc returns freed buffers to the kernel at once, and a download pays to fault them in again.
KEEP_HEAP = f"MALLOC_TRIM_THRESHOLD_={256 << 20}"


def hop(stage: Stage, transport: str, origin: str) -> Proxy:
    """A veth joins its ends. They share a core, and the CPU of both counts."""
    machine = stage.neighbour()
    near, far = f"{machine.address}:9001", f"{machine.gateway}:9002"
    command, trust = ["env", KEEP_HEAP, str(stage.rig), "hop", transport], [API_NAME, "identity.pem", "root.pem"]
    ends = [stage.start(*command, "far", far, origin, *trust, core=PROXY_CORE)]
    stage.until(f"{far} listens", lambda: stage.run("ss", "--no-header", "--listening", "--tcp", "--udp", "src", far))
    ends.append(stage.start(*command, "near", near, far, *trust, core=PROXY_CORE, netns=machine.netns))
    stage.until_listening(near)
    return Proxy(near, API_NAME, lambda: [end.pid for end in ends])


def compare(stage: Stage) -> Findings:
    """The load's own TLS ends at the origin, so the hop only carries bytes."""
    guest = stage.neighbour()
    origin = f"{guest.address}:443"
    stage.start(stage.rig, "origin", origin, "--identity", "identity.pem", core=LOAD_CORE, netns=guest.netns)
    stage.until_listening(origin)
    hops = {"HTTP/2": hop(stage, "http2", origin), "QUIC": hop(stage, "quic", origin)}
    for title, work in ("a hop, small replies", "http1"), ("a hop, 1 GiB", "download"):
        yield (found := contest.hold(stage, title, work, hops))
        yield Figure(f"{title}: CPU of QUIC, to HTTP/2", found.against("cpu", "HTTP/2", of="QUIC"), "×")
