"""Wakes a sandbox's own VM with no Porthole in the way: the same QEMU, state and link, over QMP."""

import json
import re
import socket
import subprocess
import time
from pathlib import Path

from .installation import Json, Visitor
from .stage import inside

GUEST = ("192.0.0.2", 3000)


class Monitor:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._lines = connection, connection.makefile()
        self.order("qmp_capabilities")

    def order(self, command: str, **arguments: object) -> Json:
        self.socket.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        reply = next(line for line in map(json.loads, self._lines) if {"return", "error"} & line.keys())
        return dict(reply["return"])

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


def slot_of(folder: Path) -> Path:
    return folder.parents[1] / "slots" / folder.name


def first_byte(began: float) -> float:
    visitor = Visitor(GUEST)
    with visitor.socket:
        return time.perf_counter() - began + visitor.first_byte(b"GET / HTTP/1.1\r\nHost: guest\r\n\r\n")


def resume(folder: Path, pause: float) -> float:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(folder / "qmp.sock"))
    monitor = Monitor(connection)
    monitor.order("stop")
    time.sleep(pause)
    with inside(slot_of(folder)):
        began = time.perf_counter()
        monitor.order("cont")
        waited = first_byte(began)
    monitor.close()
    return waited


def restore(folder: Path, command: list[str]) -> float:
    """`command` is the one with which Porthole restored this VM. What it has saved is left as it is."""
    ours, theirs = socket.socketpair()
    with open(folder / "devices") as devices, ours, inside(slot_of(folder)):
        changes = {
            r"^tap,.*": "tap,id=link,ifname=guest0,script=no,downscript=no",
            r"^socket,id=qmp.*": f"socket,id=qmp,fd={theirs.fileno()}",
            r"mem-path=[^,]*": "mem-path=memory",
            r"disk\.0": "scratch-disk",
        }
        for old, new in changes.items():
            command = [re.sub(old, new, argument) for argument in command]
        subprocess.run(["cp", "--sparse=always", "disk.0", "scratch-disk"], cwd=folder, check=True)
        began = time.perf_counter()
        with theirs:
            kept, null = [theirs.fileno(), devices.fileno()], subprocess.DEVNULL
            qemu = subprocess.Popen(command, cwd=folder, pass_fds=kept, stdin=null, stdout=null)
        try:
            monitor = Monitor(ours)
            monitor.order("migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}])
            monitor.order("migrate-incoming", uri=f"fd:{kept[1]}")
            while monitor.order("query-status")["status"] == "inmigrate":
                time.sleep(0.001)
            monitor.order("cont")
            return first_byte(began)
        finally:
            qemu.kill()
            qemu.wait()
