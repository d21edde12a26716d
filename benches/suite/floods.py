"""How long a revocation and another tenant's call take while control is flooded."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .cluster import start_first
from .environment import DOMAIN, LOAD_CORE, Environment
from .installation import Installation
from .results import Figure, Results, milliseconds, timed

CALLS = 300
LISTED = 20


def both_stores(env: Environment) -> Results:
    yield from measure(env, Installation(env, number=1), "SQLite")
    yield from measure(env, start_first(env, ["control", "edge", "host"])[0], "PostgreSQL")


def measure(env: Environment, porthole: Installation, store: str) -> Results:
    """The flood comes from the tenant `default`, whose own tokens are also the ones that are revoked."""
    for number in range(LISTED):
        porthole.create(f"app{number}", driver="external")
    own, other = (
        str(porthole.call("POST", "keys", {"name": "key", "role": "admin", "tenant": tenant})["key"])
        for tenant in ("default", "other")
    )

    def api(key: str, line: str, body: str = "") -> tuple[str, str]:
        head = f"{line} HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}"
        return porthole.api, f"{head}\r\n\r\n{body}"

    def latencies(tokens: list[str]) -> tuple[float, float]:
        revoking = [timed(porthole.request, "DELETE", f"sandboxes/app0/tokens/{token}", key=own) for token in tokens]
        calling = [timed(porthole.request, "PUT", "secrets/theirs", {"value": "x"}, key=other) for _ in tokens]
        return milliseconds(revoking), milliseconds(calling)

    floods = {
        "wrong keys": (api("porthole_{n}", "GET /v1/sandboxes"), "401"),
        "unknown names": ((porthole.http, f"GET / HTTP/1.1\r\nHost: 3000-x{{n}}-abcdefghij.{DOMAIN}\r\n\r\n"), "401"),
        "a tenant's reads": (api(own, "GET /v1/sandboxes"), "200"),
        "a tenant's writes": (api(own, "PUT /v1/secrets/flood", '{"value": "x"}'), "200"),
    }
    for name, (request, status) in floods.items():
        # Revoking a sandbox's tokens all at once also forgets those that were revoked singly.
        porthole.call("DELETE", "sandboxes/app0/tokens")
        quiet = latencies([porthole.preview("app0").id for _ in range(CALLS)])
        porthole.call("DELETE", "sandboxes/app0/tokens")
        tokens = [porthole.preview("app0").id for _ in range(CALLS)]
        with flood(env, *request) as statuses:
            started, flooded = time.perf_counter(), latencies(tokens)
        assert list(statuses) == [status], f"the flood's responses are {statuses}"
        title = f"{store}, {name}"
        yield Figure(f"{title}: the flood", statuses[status] / (time.perf_counter() - started), "/s")
        yield Figure(f"{title}: a revocation", flooded[0], "ms")
        yield Figure(f"{title}: a revocation ÷ quiet", flooded[0] / quiet[0], "×", at_most=3)
        yield Figure(f"{title}: another tenant's write ÷ quiet", flooded[1] / quiet[1], "×")


@contextmanager
def flood(env: Environment, address: str, request: str) -> Iterator[dict[str, int]]:
    """Fills its dictionary afterwards, with the count of each status."""
    process: subprocess.Popen[str] = env.start(env.rig, "flood", address, request, core=LOAD_CORE, pipe_stdout=True)
    assert process.stdout and process.stdout.readline()
    statuses = dict[str, int]()
    yield statuses
    statuses.update(json.loads(process.communicate("")[0]))
