"""The baseline for waking a VM: the same QEMU command, saved state and tap, driven over QMP without Porthole."""

import json
import re
import socket
import subprocess
import time
from pathlib import Path

from .environment import inside
from .installation import Json, Visitor

GUEST, HELPER = ("192.0.0.2", 3000), ("192.0.0.2", 4)


class Monitor:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._lines = connection, connection.makefile()
        self.execute("qmp_capabilities")

    def execute(self, command: str, **arguments: object) -> Json:
        self.socket.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        reply = next(line for line in map(json.loads, self._lines) if {"return", "error"} & line.keys())
        return dict(reply["return"])

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


def slot_of(folder: Path) -> Path:
    return folder.parents[1] / "slots" / folder.name


def first_byte(started: float) -> float:
    visitor = Visitor(GUEST)
    with visitor.socket:
        return time.perf_counter() - started + visitor.first_byte(b"GET / HTTP/1.1\r\nHost: guest\r\n\r\n")


def set_clock(helper: socket.socket) -> None:
    """Sends the helper's `SetClock`, which also thaws a hibernated VM's programs."""
    request = json.dumps({"SetClock": {"unix_millis": time.time_ns() // 1_000_000}}).encode()
    helper.sendall(b"\0" + len(request).to_bytes(4) + request)
    if b"Done" not in helper.recv(100):
        raise RuntimeError("the helper has not set the clock")


def resume(folder: Path, pause: float, sets_clock: bool) -> float:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(folder / "qmp.sock"))
    monitor = Monitor(connection)
    with inside(slot_of(folder)), socket.create_connection(HELPER) as helper:
        time.sleep(pause)
        monitor.execute("stop")
        time.sleep(pause)
        started = time.perf_counter()
        monitor.execute("cont")
        if sets_clock:
            set_clock(helper)
        latency = first_byte(started)
    monitor.close()
    return latency


def restore(folder: Path, command: list[str]) -> float:
    """Times a restore with the QEMU `command` that Porthole used. The VM's saved state is not modified."""
    ours, theirs = socket.socketpair()
    with open(folder / "devices") as devices, ours, inside(slot_of(folder)):
        changes = {
            r"^tap,.*": "tap,id=link,ifname=guest0,script=no,downscript=no",
            r"^socket,id=qmp.*": f"socket,id=qmp,fd={theirs.fileno()}",
            r"mem-path=[^,]*": "mem-path=memory",
            re.escape(top := max(disk.name for disk in folder.glob("disk.[0-9]"))): "scratch-disk",
        }
        for old, new in changes.items():
            command = [re.sub(old, new, argument) for argument in command]
        subprocess.run(["cp", "--sparse=always", top, "scratch-disk"], cwd=folder, check=True)
        started = time.perf_counter()
        with theirs:
            kept, null = [theirs.fileno(), devices.fileno()], subprocess.DEVNULL
            qemu = subprocess.Popen(command, cwd=folder, pass_fds=kept, stdin=null, stdout=null)
        try:
            monitor = Monitor(ours)
            monitor.execute("migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}])
            monitor.execute("migrate-incoming", uri=f"fd:{kept[1]}")
            while monitor.execute("query-status")["status"] == "inmigrate":
                time.sleep(0.001)
            monitor.execute("cont")
            with socket.create_connection(HELPER) as helper:
                set_clock(helper)
            return first_byte(started)
        finally:
            qemu.kill()
            qemu.wait()
