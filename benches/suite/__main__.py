"""Runs the named benchmarks, or all. The caller must provide fresh network and mount namespaces."""

import argparse
import os
import resource
import socket
import subprocess
from pathlib import Path

from . import (
    cluster,
    counts,
    egress,
    floods,
    images,
    next_vm,
    previews,
    processes,
    report,
    scale,
    simulated,
    soak,
    transports,
    vms,
)
from .environment import Environment, Tools
from .publishing import draw, publish
from .results import Result

MAIN = {
    "http1": previews.http1,
    "http2": previews.http2,
    "http3": previews.http3,
    "connections": previews.connections,
    "download": previews.download,
    "echo": previews.echo,
    "idle": previews.idle,
    "wake": processes.wake,
    "nextjs": processes.nextjs,
    "crowd": processes.crowd,
    "vm-start": vms.start,
    "vm-wake": vms.wake,
    "fork": vms.fork,
    "wiring": scale.slot_setup,
    "slots": scale.slots,
    "million": scale.million,
}
# Each of these has its own block in docs/performance.md. The main benchmarks share one block and the chart.
SEPARATE = {
    "egress": egress.all_loads,
    "counts": counts.per_request,
    "transports": transports.compare,
    "hop": cluster.hop,
    "revocation": cluster.revocation,
    "five-million": cluster.five_million,
    "creations": simulated.creations,
    "log": simulated.log,
    "failover": simulated.failover,
    "floods": floods.both_stores,
    "images": images.creation,
    "next-vm": next_vm.first_pages,
    "soak": soak.soak,
}
BENCHMARKS = MAIN | SEPARATE | egress.PARTS
BY_DEFAULT = [name for name in MAIN | SEPARATE if name not in ("soak", "counts", "next-vm")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench")
    parser.add_argument("target", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"main, {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--publish", action="store_true", help="write the figures into docs/performance.md")
    args = parser.parse_intermixed_args()
    args.names = [each for name in args.names for each in (MAIN if name == "main" else [name])]
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark named {unknown.pop()}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.publish and (0 < len(MAIN.keys() & args.names) < len(MAIN) or egress.PARTS.keys() & args.names):
        parser.error(f"only these can be published by themselves: main, {', '.join(SEPARATE)}")
    if not {0, 1} <= os.sched_getaffinity(0) or len(socket.if_nameindex()) > 1:
        parser.error("the benchmarks need cores 0 and 1, and an empty network namespace")

    prepare_namespaces()
    parts = "release/porthole release/rig bench/release/pingora-peer bench/venv/bin/mitmdump image tools".split()
    porthole, rig, pingora, mitmdump, image, apps = (args.target / part for part in parts)
    tools = Tools(porthole, rig, pingora, mitmdump, image, apps, args.rounds)
    blocks: dict[str, list[Result]] = {}
    for name in dict.fromkeys(args.names or BY_DEFAULT):
        with Environment(tools) as env:
            for result in BENCHMARKS[name](env):
                print(report.rows(result), flush=True)
                blocks.setdefault(name if name in SEPARATE else "figures", []).append(result)
        if args.publish and name in SEPARATE:
            publish(name, blocks[name])
    if args.publish and "figures" in blocks:
        publish("figures", blocks["figures"])
        draw(blocks["figures"])


def prepare_namespaces() -> None:
    os.umask(0o022)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    subprocess.run("ip link set lo up && mount --mkdir -t tmpfs none /run/netns", shell=True, check=True)
    # Porthole uses Reno on the link to a guest, so the other proxies get Reno too.
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")


main()
