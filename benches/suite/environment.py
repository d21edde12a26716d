"""The environment of one benchmark: its temporary folder, network namespaces and processes."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

PROXY_CORE, LOAD_CORE = 0, 1
DOMAIN = "preview.localhost"
API_NAME = "api.bench.test"
CLONE_NEWNET = 0x40000000

Argument = str | int | Path


@dataclass(frozen=True)
class Tools:
    porthole: Path
    rig: Path
    pingora: Path
    mitmdump: Path
    image: Path
    apps: Path
    rounds: int


@dataclass(frozen=True)
class Neighbour:
    """A network namespace at the far end of a veth pair, like a sandbox's."""

    netns: Path
    address: str
    gateway: str


class Environment(ExitStack):
    def __init__(self, tools: Tools) -> None:
        super().__init__()
        let_kernel_settle()
        self.tools = tools
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="porthole-bench-", dir="/var/tmp")))
        self.folder.chmod(0o755)
        (self.folder / "scratch").mkdir()
        (self.folder / "scratch").chmod(0o777)
        (self.folder / "bin").mkdir()
        self.rig = Path(shutil.copy(tools.rig, self.folder / "bin"))
        self._neighbours = 0
        self._processes: list[subprocess.Popen[str]] = []
        self._make_certificates()
        self.overlay(Path("/etc/resolv.conf"), "nameserver 127.0.0.1\n")

    def overlay(self, file: Path, text: str) -> None:
        (self.folder / file.name).write_text(text)
        self.run("mount", "--bind", file.name, file)
        self.callback(self.run, "umount", file)

    def neighbour(self) -> Neighbour:
        self._neighbours += 1
        name, network = f"bench{self._neighbours}", f"10.9.{self._neighbours}"
        self.run("ip", "netns", "add", name)
        self.callback(self.run, "ip", "netns", "delete", name)
        self.run("ip", "link", "add", name, "type", "veth", "peer", "eth0", "netns", name)
        self.callback(self.run, "ip", "link", "delete", name)
        for inside, device, host in ([], name, 1), (["-netns", name], "eth0", 2):
            self.run("ip", *inside, "address", "add", f"{network}.{host}/24", "dev", device)
            self.run("ip", *inside, "link", "set", device, "up")
        return Neighbour(Path("/run/netns", name), f"{network}.2", f"{network}.1")

    def run(self, *command: Argument, core: int | None = None, netns: Path | None = None) -> str:
        ended = subprocess.run(wrap_command(command, core, netns), cwd=self.folder, capture_output=True, text=True)
        if ended.returncode != 0:
            raise RuntimeError(f"{' '.join(map(str, command))} failed: {ended.stderr}")
        return ended.stdout

    def start(
        self, *command: Argument, core: int | None = None, netns: Path | None = None, pipe_stdout: bool = False
    ) -> subprocess.Popen[str]:
        """Starts a background process, which is stopped when the benchmark ends."""
        with open(self.folder / "output.log", "a") as log:
            process = subprocess.Popen(
                wrap_command(command, core, netns),
                cwd=self.folder,
                env=os.environ | {"HOME": str(self.folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if pipe_stdout else log,
                stderr=log,
                text=True,
            )
        self._processes.append(process)
        self.callback(terminate, process)
        return process

    def until(self, what: str, holds: Callable[[], object], pause: float = 0.005) -> None:
        deadline = time.monotonic() + 120
        while not holds():
            if time.monotonic() > deadline or any((process.poll() or 0) > 0 for process in self._processes):
                raise TimeoutError(f"timed out before {what}:\n{(self.folder / 'output.log').read_text()[-2000:]}")
            time.sleep(pause)

    def until_listening(self, address: str, netns: Path | None = None) -> None:
        host, port = address.split(":")

        def is_listening() -> bool:
            with inside(netns), socket.socket() as probe:
                return probe.connect_ex((host, int(port))) == 0

        self.until(f"{address} listens", is_listening)

    def _make_certificates(self) -> None:
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2".split()
        self.run(*request, "-subj", "/CN=Root", "-keyout", "root.key", "-out", "root.pem")
        names = f"subjectAltName=DNS:*.{DOMAIN},DNS:{API_NAME}"
        leaf = ["-addext", names, "-addext", "basicConstraints=CA:false", "-CA", "root.pem", "-CAkey", "root.key"]
        identity = self.run(*request, "-subj", "/CN=Server", *leaf, "-keyout", "-", "-out", "-")
        (self.folder / "identity.pem").write_text(identity)


def let_kernel_settle() -> None:
    """Waits for the kernel to free an earlier benchmark's namespaces, since that work slows down new namespaces."""
    for _ in range(120):
        before = proc_bytes("/proc/meminfo", "SUnreclaim")
        time.sleep(1)
        if before - proc_bytes("/proc/meminfo", "SUnreclaim") < 200_000:
            return


def wrap_command(command: tuple[Argument, ...], core: int | None, netns: Path | None) -> list[str]:
    pin = [] if core is None else ["taskset", "--cpu-list", str(core)]
    enter = [] if netns is None else ["nsenter", f"--net={netns}"]
    return [*pin, *enter, *map(str, command)]


def terminate(process: subprocess.Popen[str]) -> None:
    # SIGINT stops pingora at once. SIGTERM is for a process that inherited an ignored SIGINT from its shell.
    process.send_signal(signal.SIGINT)
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextmanager
def inside(netns: Path | None) -> Iterator[None]:
    """Enters a network namespace for a `with` block. Sockets created in the block stay in that namespace."""

    def move(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter or leave {netns}")

    with open("/proc/thread-self/ns/net") as home, open(netns or home.name) as there:
        move(there.fileno())
        try:
            yield
        finally:
            move(home.fileno())


def process_tree(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [pid, *(descendant for child in children for descendant in process_tree(child))]


def proc_bytes(file: str, name: str) -> int:
    """Reads a size from a /proc file with lines such as `Pss: 4 kB`."""
    return next(int(line.split()[1]) * 1024 for line in Path(file).read_text().splitlines() if line.startswith(name))


def busy_seconds() -> float:
    """The CPU time of the whole machine."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def cpu_seconds(*pids: int, with_children: bool = True) -> float:
    """The CPU time of the processes, by default with that of their reaped children."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(ticks) for each in fields for ticks in each[11 : 15 if with_children else 13]) / os.sysconf(
        "SC_CLK_TCK"
    )


def memory(*pids: int) -> int:
    """The proportional set size (PSS) of the processes, in bytes."""
    return sum(proc_bytes(f"/proc/{pid}/smaps_rollup", "Pss:") for pid in pids)
