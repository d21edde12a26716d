"""The baseline for creating a `process` sandbox: bubblewrap by hand, with a disk and a network namespace of its own.

It has no firewall, gateway, link, cgroup, helper or record, and the app is requested on the sandbox's loopback.
"""

import itertools
import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .environment import Argument, Environment, inside
from .installation import Visitor

DISK_BYTES = 10 << 30
# The options with which Porthole makes a disk, which write as little as mke2fs can.
MKE2FS = "mke2fs -q -F -t ext4 -m 0 -I 256 -b 4096 -i 8192 -O ^resize_inode,sparse_super2 -E".split()
MKE2FS += ["nodiscard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,packed_meta_blocks=1"]
BWRAP = "bwrap --unshare-all --as-pid-1 --die-with-parent --ro-bind /usr /usr --proc /proc --dev /dev --tmpfs /tmp"
BWRAP += " --symlink usr/lib /lib --symlink usr/lib64 /lib64"


def start(env: Environment, home: Path) -> subprocess.Popen[bytes]:
    """Returns once the app has responded."""
    home.mkdir()
    with open(disk := home.with_suffix(".img"), "x") as file:
        file.truncate(DISK_BYTES)
    env.run(*MKE2FS, disk)
    env.run("mount", "-t", "ext4", "-o", "loop,noinit_itable", disk, home)
    reader, writer = os.pipe()
    mounts: list[Argument] = ["--bind", home, "/home", "--ro-bind", env.rig.parent, "/opt/rig", "--info-fd", writer]
    command = [*BWRAP.split(), *map(str, mounts), "/opt/rig/rig", "origin", "127.0.0.1:3000"]
    process = subprocess.Popen(command, pass_fds=[writer])
    os.close(writer)
    with open(reader) as info:
        netns = Path(f"/proc/{json.load(info)['child-pid']}/ns/net")
    with inside(netns):
        env.until("the app listens", is_listening)
        visitor = Visitor(("127.0.0.1", 3000))
    with visitor.socket:
        visitor.first_byte(b"GET / HTTP/1.1\r\nHost: app\r\n\r\n")
    # bubblewrap reads the whole mount table for each mount that it makes.
    env.run("umount", "--lazy", home)
    return process


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 3000)) == 0


def started_within(env: Environment, seconds: float, concurrency: int) -> int:
    numbers, deadline = itertools.count(), time.perf_counter() + seconds
    processes = list[subprocess.Popen[bytes]]()

    def make(_: int) -> int:
        in_time = 0
        while time.perf_counter() < deadline:
            processes.append(start(env, env.folder / f"bare{next(numbers)}"))
            in_time += time.perf_counter() < deadline
        return in_time

    try:
        with ThreadPoolExecutor(concurrency) as pool:
            return sum(pool.map(make, range(concurrency)))
    finally:
        for process in processes:
            process.kill()
            process.wait()
