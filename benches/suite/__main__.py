"""Runs the benchmarks that are named, or all, in a network and a mount namespace that the caller has made."""

import argparse
import os
import re
import resource
import socket
import subprocess
from pathlib import Path

from . import cluster, egress, fleet, previews, processes, report, soak, transports, vms
from .figures import Contest, Figure
from .stage import Stage, Tools

DOCS = Path(__file__).parents[2] / "docs"
TOGETHER = {
    "http1": previews.http1,
    "http2": previews.http2,
    "http3": previews.http3,
    "connections": previews.connections,
    "download": previews.download,
    "echo": previews.echo,
    "idle": previews.idle,
    "injection": egress.injection,
    "splice": egress.splice,
    "wake": processes.wake,
    "nextjs": processes.nextjs,
    "crowd": processes.crowd,
    "vm-wake": vms.wake,
    "fork": vms.fork,
    "wiring": fleet.wiring,
    "slots": fleet.slots,
    "million": fleet.million,
}
# Each has a block of its own on the page. The others share one, and the chart.
APART = {
    "transports": transports.compare,
    "hop": cluster.hop,
    "revocation": cluster.revocation,
    "five-million": cluster.five_million,
    "creations": cluster.creations,
    "soak": soak.soak,
}
BENCHMARKS = TOGETHER | APART
BY_DEFAULT = [name for name in BENCHMARKS if name != "soak"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench")
    parser.add_argument("target", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; all but soak by default")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--publish", action="store_true", help="write the figures into docs/performance.md")
    given = parser.parse_intermixed_args()
    if unknown := set(given.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark named {unknown.pop()}")
    if given.rounds < 1:
        parser.error("it takes at least one round")
    if given.publish and 0 < len(TOGETHER.keys() & given.names) < len(TOGETHER):
        parser.error(f"only these can be published without the rest: {', '.join(APART)}")
    if not {0, 1} <= os.sched_getaffinity(0) or len(socket.if_nameindex()) > 1:
        parser.error("it takes cores 0 and 1, and an empty network namespace")

    prepare_namespaces()
    parts = "release/porthole release/rig bench/release/pingora-peer bench/venv/bin/mitmdump image tools".split()
    porthole, rig, pingora, mitmdump, image, apps = (given.target / part for part in parts)
    tools = Tools(porthole, rig, pingora, mitmdump, image, apps, given.rounds)
    blocks: dict[str, list[Contest | Figure]] = {}
    for name in dict.fromkeys(given.names or BY_DEFAULT):
        with Stage(tools) as stage:
            for finding in BENCHMARKS[name](stage):
                print(report.rows(finding), flush=True)
                blocks.setdefault(name if name in APART else "figures", []).append(finding)
        if given.publish and name in APART:
            publish(name, blocks[name])
    if given.publish and "figures" in blocks:
        publish("figures", blocks["figures"])
        draw(blocks["figures"])


def prepare_namespaces() -> None:
    os.umask(0o022)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    subprocess.run("ip link set lo up && mount --mkdir -t tmpfs none /run/netns", shell=True, check=True)
    # Porthole chooses it for the link to a guest, so the peers get it too.
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")


def publish(block: str, findings: list[Contest | Figure]) -> None:
    page = DOCS / "performance.md"
    figures = re.compile(rf"(?<=<!-- {block} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(figures.sub(lambda _: f"{report.tables(findings)}\n", page.read_text(), count=1))


def draw(findings: list[Contest | Figure]) -> None:
    contests = [each for each in findings if isinstance(each, Contest) and "with one" not in each.runs]
    (DOCS / "performance.svg").write_text(report.chart(contests))


main()
