"""A running Porthole, driven through its API as a platform would."""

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

from .stage import DOMAIN, Stage, end, inside

Json = dict[str, Any]


@dataclass(frozen=True)
class Preview:
    host: str
    token: str
    id: str

    def request(self, *more: str) -> bytes:
        lines = ["GET / HTTP/1.1", f"Host: {self.host}", f"X-Porthole-Token: {self.token}", *more, "", ""]
        return "\r\n".join(lines).encode()


class Visitor:
    """One open connection."""

    def __init__(self, address: tuple[str, int]) -> None:
        self.socket = socket.create_connection(address, timeout=120)

    def first_byte(self, request: bytes, refusal: str | None = None) -> float:
        """The seconds until the answer begins."""
        began = time.perf_counter()
        self.socket.sendall(request)
        self.socket.recv(1, socket.MSG_PEEK)
        waited = time.perf_counter() - began
        self.read_answer(refusal)
        return waited

    def refusal_of(self, request: bytes) -> str | None:
        self.socket.sendall(request)
        answer = http.client.HTTPResponse(self.socket)
        answer.begin()
        answer.read()
        return answer.getheader("Porthole-Error")

    def read_answer(self, refusal: str | None = None) -> None:
        answer = http.client.HTTPResponse(self.socket)
        answer.begin()
        body = answer.read()
        if answer.getheader("Porthole-Error") != refusal or (refusal is None and answer.status != 200):
            raise RuntimeError(f"the answer is {answer.status}: {body!r}")


class Machine:
    """A state folder, and the roles that run from it."""

    def __init__(self, stage: Stage, core: int | None, number: int, settings: str, netns: Path | None = None) -> None:
        self.stage, self.core, self.netns, self.state = stage, core, netns, stage.folder / f"state{number}"
        api, self._http, https, ssh = range(7000 + 10 * number, 7004 + 10 * number)
        self.api, self.https = f"127.0.0.1:{api}", f"127.0.0.1:{https}"
        self._settings = stage.folder / f"porthole{number}.toml"
        self._settings.write_text(f"""
            {settings}
            api.listen = "{self.api}"
            gateway.extra_roots = ["root.pem"]
            host = {{ first_uid = {0x7100_0000 + number * 0x20_0000}, memory = "1000GB" }}
            [edge]
            domain = "{DOMAIN}"
            https = "{self.https}"
            http = "127.0.0.1:{self._http}"
            ssh = "127.0.0.1:{ssh}"
            certificates = [{{ chain = "identity.pem", key = "identity.pem" }}]
        """)
        self._process: subprocess.Popen[str] | None = None

    def join(self, token: str) -> None:
        self.stage.run(*self._program(), "join", token, "--config", self._settings, netns=self.netns)

    def launch(self) -> None:
        command = [*self._program(), "up", "--config", str(self._settings)]
        self._process = self.stage.start(*command, core=self.core, netns=self.netns)

    def stop(self) -> None:
        if self._process:
            end(self._process)

    def visitor(self) -> Visitor:
        with inside(self.netns):
            visitor = Visitor(("127.0.0.1", self._http))
        self.stage.callback(visitor.socket.close)
        return visitor

    def _program(self) -> list[str]:
        return ["env", f"PORTHOLE_DIR={self.state}", str(self.stage.tools.porthole)]


class Installation(Machine):
    """The only machine, or the first of a cluster."""

    def __init__(self, stage: Stage, core: int | None = None, number: int = 0, settings: str = "") -> None:
        super().__init__(stage, core, number, settings)
        self.key = self.state / "control/api-key"
        self._connections = threading.local()
        self.start()
        stage.callback(self._take_down)

    def start(self) -> float:
        """The seconds until every role is ready."""
        began = time.perf_counter()
        self.launch()
        self.stage.until("Porthole is ready", self.is_ready)
        return time.perf_counter() - began

    def is_ready(self) -> bool:
        self._connections = threading.local()
        try:
            return all(role["ready"] for role in self.call("GET", "status")["roles"])
        except OSError:
            return False

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        return dict(self.request(method, path, body))

    def request(self, method: str, path: str, body: Json | None = None) -> Any:
        kept = self._connections.__dict__
        if not kept:
            key = self.key.read_text().strip()
            kept["headers"] = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            kept["connection"] = http.client.HTTPConnection(self.api, timeout=300)
        kept["connection"].request(method, f"/v1/{path}", body and json.dumps(body).encode(), kept["headers"])
        answer = kept["connection"].getresponse()
        text = answer.read()
        # 202 would be a change that is not yet in force.
        if answer.status not in (200, 201):
            raise RuntimeError(f"{method} {path}: {answer.status} {text!r}")
        return json.loads(text)

    def invite(self, name: str, role: str) -> str:
        return str(self.call("POST", "hosts", {"name": name, "roles": [role]})["token"])

    def create(self, name: str, **fields: object) -> Json:
        return self.call("POST", "sandboxes", {"name": name, **fields})

    def container(self, name: str, **fields: object) -> Path:
        """The namespace of a sandbox in which nothing runs yet."""
        return Path(self.create(name, driver="external", link={"veth": True}, **fields)["slot"]["netns"])

    def apply(self, name: str, rules: str) -> None:
        self.call("POST", "policies", {"text": f"name = '{name}'\n{rules}"})

    def order(self, name: str, state: str) -> None:
        self.call("PUT", f"sandboxes/{name}/state", {"state": state})

    def preview(self, name: str) -> Preview:
        link = self.call("POST", f"sandboxes/{name}/tokens", {"ports": [3000]})
        return Preview(str(urlsplit(link["url"]).hostname), link["token"], link["id"])

    def roles(self) -> dict[str, int]:
        return {role["role"]: role["pid"] for role in self.call("GET", "status")["roles"]}

    def pids(self, machine: str | None = None) -> list[int]:
        """Of every machine, unless one is named."""
        return [role["pid"] for role in self.call("GET", "status")["roles"] if machine in (None, role.get("host"))]

    def processes_of(self, name: str) -> list[int]:
        cgroup = f"porthole-{self.call('GET', f'sandboxes/{name}')['id']}"
        mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
        root = next(Path(place) for _, place, kind, *_ in mounts if kind == "cgroup2")
        return [int(pid) for pid in (root / cgroup / "cgroup.procs").read_text().split()]

    def _take_down(self) -> None:
        self.stop()
        self.stage.run(*self._program(), "down")
