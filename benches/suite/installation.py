"""Starts Porthole, and drives it through its API as a platform would."""

import http.client
import json
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .environment import DOMAIN, Environment, inside, terminate

Json = dict[str, Any]


@dataclass(frozen=True)
class Preview:
    host: str
    token: str
    id: str

    def request(self, *more: str) -> bytes:
        lines = ["GET / HTTP/1.1", f"Host: {self.host}", f"X-Porthole-Token: {self.token}", *more, "", ""]
        return "\r\n".join(lines).encode()


@dataclass(frozen=True)
class Answer:
    status: int
    error: str | None
    body: bytes


class Visitor:
    """An open HTTP/1.1 connection to a preview."""

    def __init__(self, address: tuple[str, int]) -> None:
        self.socket = socket.create_connection(address, timeout=120)

    def first_byte(self, request: bytes, refusal: str | None = None) -> float:
        """Sends a request, and returns the seconds until the response's first byte."""
        started = time.perf_counter()
        self.socket.sendall(request)
        self.socket.recv(1, socket.MSG_PEEK)
        latency = time.perf_counter() - started
        self.read_response(refusal)
        return latency

    def fetch(self, request: bytes) -> Answer:
        self.socket.sendall(request)
        return self._receive()

    def read_response(self, refusal: str | None = None) -> None:
        answer = self._receive()
        if answer.error != refusal or (refusal is None and answer.status != 200):
            raise RuntimeError(f"the response is {answer.status}: {answer.body!r}")

    def _receive(self) -> Answer:
        response = http.client.HTTPResponse(self.socket)
        response.begin()
        return Answer(response.status, response.getheader("Porthole-Error"), response.read())


class Machine:
    """A state folder, and the roles that run from it."""

    def __init__(
        self, env: Environment, core: int | None, number: int, settings: str, netns: Path | None = None
    ) -> None:
        self.env, self.core, self.netns, self.state = env, core, netns, env.folder / f"state{number}"
        api, self._http, https, ssh = range(7000 + 10 * number, 7004 + 10 * number)
        self.api, self.http, self.https = (f"127.0.0.1:{port}" for port in (api, self._http, https))
        self._settings = env.folder / f"porthole{number}.toml"
        self._settings.write_text(f"""
            {settings}
            api.listen = "{self.api}"
            gateway.extra_roots = ["root.pem"]
            host.first_uid = {0x7100_0000 + number * 0x20_0000}
            host.memory = "1000GB"
            host.kernel = "{env.tools.image}"
            [edge]
            domain = "{DOMAIN}"
            https = "{self.https}"
            http = "127.0.0.1:{self._http}"
            ssh = "127.0.0.1:{ssh}"
            certificates = [{{ chain = "identity.pem", key = "identity.pem" }}]
        """)
        self._process: subprocess.Popen[str] | None = None

    def join(self, token: str) -> None:
        self.env.run(*self._program(), "join", token, "--config", self._settings, netns=self.netns)

    def launch(self) -> None:
        command = [*self._program(), "up", "--config", str(self._settings)]
        self._process = self.env.start(*command, core=self.core, netns=self.netns)

    def stop(self) -> None:
        if self._process:
            terminate(self._process)

    def visitor(self) -> Visitor:
        with inside(self.netns):
            visitor = Visitor(("127.0.0.1", self._http))
        self.env.callback(visitor.socket.close)
        return visitor

    def _program(self) -> list[str]:
        return ["env", f"PORTHOLE_DIR={self.state}", str(self.env.tools.porthole)]


class Installation(Machine):
    """A machine that runs control: a standalone machine, or the first of a cluster."""

    def __init__(self, env: Environment, core: int | None = None, number: int = 0, settings: str = "") -> None:
        super().__init__(env, core, number, settings)
        self.key = self.state / "control/api-key"
        self._connections = threading.local()
        self.start()
        env.callback(self._take_down)

    def start(self) -> float:
        """Starts Porthole, and returns the seconds until every role is ready."""
        started = time.perf_counter()
        self.launch()
        self.env.until("Porthole is ready", self.is_ready)
        return time.perf_counter() - started

    def is_ready(self) -> bool:
        self._connections = threading.local()
        try:
            return all(role["ready"] for role in self.call("GET", "status")["roles"])
        except (OSError, http.client.HTTPException, RuntimeError):
            return False

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        return dict(self.request(method, path, body))

    def request(self, method: str, path: str, body: Json | None = None, key: str | None = None) -> Any:
        kept = self._connections.__dict__
        if not kept:
            kept["key"] = self.key.read_text().strip()
            kept["connection"] = http.client.HTTPConnection(self.api, timeout=300)
        headers = {"Authorization": f"Bearer {key or kept['key']}", "Content-Type": "application/json"}
        kept["connection"].request(method, f"/v1/{path}", body and json.dumps(body).encode(), headers)
        response = kept["connection"].getresponse()
        text = response.read()
        # 202 is a failure here: it means that some role has not yet applied the change.
        if response.status not in (200, 201):
            raise RuntimeError(f"{method} {path}: {response.status} {text!r}")
        return json.loads(text)

    def invite(self, name: str, role: str) -> str:
        return str(self.call("POST", "hosts", {"name": name, "roles": [role]})["token"])

    def create(self, name: str, **fields: object) -> Json:
        return self.call("POST", "sandboxes", {"name": name, **fields})

    def container(self, name: str, **fields: object) -> Path:
        """Creates an external sandbox with no guest, and returns its network namespace."""
        return Path(self.create(name, driver="external", link={"veth": True}, **fields)["slot"]["netns"])

    def slot_of(self, name: str) -> Path:
        return self.state / "host/slots" / str(self.call("GET", f"sandboxes/{name}")["id"])

    def apply(self, name: str, rules: str) -> None:
        self.call("POST", "policies", {"text": f"name = '{name}'\n{rules}"})

    def set_state(self, name: str, state: str) -> None:
        self.call("PUT", f"sandboxes/{name}/state", {"state": state})

    def run(self, name: str, *command: str) -> None:
        if (ended := self.call("POST", f"sandboxes/{name}/exec", {"command": command})) != {"exit": 0}:
            raise RuntimeError(f"{command} failed: {ended}")

    def preview(self, name: str) -> Preview:
        link = self.call("POST", f"sandboxes/{name}/tokens", {"ports": [3000]})
        return Preview(str(urlsplit(link["url"]).hostname), link["token"], link["id"])

    def roles(self) -> dict[str, int]:
        return {role["role"]: role["pid"] for role in self.call("GET", "status")["roles"]}

    def pids(self, machine: str | None = None) -> list[int]:
        """The pids of the roles on `machine`, or on all machines."""
        return [role["pid"] for role in self.call("GET", "status")["roles"] if machine in (None, role.get("host"))]

    def processes_of(self, name: str) -> list[int]:
        cgroup = f"porthole-{self.call('GET', f'sandboxes/{name}')['id']}"
        mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
        root = next(Path(place) for _, place, kind, *_ in mounts if kind == "cgroup2")
        return [int(pid) for pid in (root / cgroup / "cgroup.procs").read_text().split()]

    def _take_down(self) -> None:
        self.stop()
        self.env.run(*self._program(), "down")
