"""Scale benchmarks on one machine: a thousand slots, and a million stored sandboxes."""

import sqlite3
import time
from contextlib import closing

from . import comparison
from .egress import ALLOW, INJECT
from .environment import PROXY_CORE, Environment, memory, proc_bytes
from .installation import Installation
from .peers import KEY
from .previews import preview_target
from .results import Figure, Results, milliseconds, timed

SLOTS = 1000
STORED = 1_000_000
CHANGES = 200


def rules(number: int) -> str:
    return f"{ALLOW}{INJECT}[[allow]]\ncidrs = ['11.{number}.0.0/16']\nports = [22]"


def create_with_slots(porthole: Installation, count: int) -> list[float]:
    porthole.call("PUT", "secrets/bench", {"value": KEY})
    porthole.apply("shared", rules(0))
    return [timed(porthole.create, f"slot{number}", driver="external", policy="shared") for number in range(count)]


def slot_setup(env: Environment) -> Results:
    latencies = list(
        map(float, env.run(env.rig, "slots", SLOTS, f"name = 'a'\n{rules(0)}", env.folder / "slots").split())
    )
    yield Figure("setting up a slot with its policy: p50", milliseconds(latencies), "ms", at_most=3)
    yield Figure(f"{SLOTS:,} slots set up one after another", sum(latencies), "s", at_most=3)
    ratio = milliseconds(latencies[-100:]) / milliseconds(latencies[:100])
    yield Figure("setup time, last 100 slots ÷ first 100", ratio, "×", at_most=1.5)


def slots(env: Environment) -> Results:
    porthole = Installation(env)
    roles = porthole.roles()
    for role, pid in roles.items():
        yield Figure(f"idle memory: {role}", memory(pid) / 1e6, "MB")
    before = memory(*roles.values()), proc_bytes("/proc/meminfo", "SUnreclaim")
    latencies = create_with_slots(porthole, SLOTS)
    yield Figure("creating an external sandbox and its slot through the API: p50", milliseconds(latencies), "ms")
    yield Figure("memory per slot, in the roles", (memory(*roles.values()) - before[0]) / SLOTS / 1e3, "KB")
    slabs = proc_bytes("/proc/meminfo", "SUnreclaim") - before[1]
    yield Figure("memory per slot, in the kernel's slabs", slabs / SLOTS / 1e3, "KB")

    shared = [timed(porthole.apply, "shared", rules(1 + number)) for number in range(4 * env.tools.rounds)]
    yield Figure(f"changing a CIDR rule that all {SLOTS:,} share: p99", milliseconds(shared, 99), "ms", at_most=500)
    porthole.apply("own", rules(0))
    porthole.call("PATCH", "sandboxes/slot0", {"policy": "own"})
    changes = {
        "one sandbox's policy": lambda number: porthole.apply("own", rules(1 + number)),
        "a secret": lambda number: porthole.call("PUT", "secrets/bench", {"value": f"{KEY}{number}"}),
        "a sandbox's tokens": lambda number: porthole.call("DELETE", f"sandboxes/slot{number}/tokens"),
    }
    for what, change in changes.items():
        latencies = [timed(change, number) for number in range(CHANGES)]
        yield Figure(f"changing {what}, until it is active: p99", milliseconds(latencies, 99), "ms", at_most=20)


def million(env: Environment) -> Results:
    few, many = Installation(env, PROXY_CORE, 0), Installation(env, PROXY_CORE, 1)
    proxies = {"Porthole": preview_target(env, many), "one sandbox": preview_target(env, few)}
    create_with_slots(many, SLOTS - 1)
    old = many.create("old", policy="shared")["id"]
    many.set_state("old", "stopped")
    many.stop()
    insert_cold_copies(many, "old", STORED - SLOTS - 1)
    cold = range(1, STORED - SLOTS, STORED // CHANGES)
    create_cold_records(many, old, cold)
    title = f"{STORED:,} sandboxes stored, {SLOTS:,} with slots"
    yield Figure(f"{title}: start-up time", many.start(), "s", at_most=2)

    yield (measured := comparison.run(env, f"preview, sandboxes stored: {STORED:,}", "http1", proxies))
    yield Figure("CPU per request ÷ CPU with one sandbox", measured.ratio("cpu", "one sandbox"), "×", at_most=1.1)
    visitor, latencies = many.visitor(), []
    for preview in [many.preview(f"old{number}") for number in cold]:
        time.sleep(0.01)
        # A health check is authorised and reaches the host like any request, but does not boot the sandbox.
        latencies.append(visitor.first_byte(preview.request("X-Porthole-Health-Check: 1"), "asleep"))
    yield Figure("first request to a cold sandbox: p99", milliseconds(latencies, 99), "ms", at_most=5)
    yield Figure("memory of all roles", memory(*many.pids()) / 1e6, "MB", at_most=1000)


def insert_cold_copies(porthole: Installation, name: str, count: int) -> None:
    """Copies a sandbox's row as cold sandboxes. Through the API, each would have to start, stop and be evicted."""
    own = {"id": "substr(id, 1, length(id) - 7) || format('%07d', n)", "name": "name || n", "is_shelved": "1"}
    own["label"] = "name || n || substr(label, length(name) + 1)"
    with closing(sqlite3.connect(porthole.state / "control/porthole.db")) as store, store:
        columns = [own.get(column, column) for _, column, *_ in store.execute("PRAGMA table_info(sandboxes)")]
        numbers = "WITH RECURSIVE numbers (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)"
        copies = f"SELECT {', '.join(columns)} FROM sandboxes, numbers WHERE name = ?"
        store.execute(f"INSERT INTO sandboxes {numbers} {copies}", (count, name))


def create_cold_records(porthole: Installation, original: str, numbers: range) -> None:
    """Creates the host's records for the cold sandboxes that will be requested, so that the host really loads them."""
    record = (porthole.state / "host/sandboxes" / original / "record.json").read_text()
    for number in numbers:
        folder = porthole.state / "host/shelf" / f"{original[:-7]}{number:07}"
        folder.mkdir(parents=True)
        (folder / "record.json").write_text(record.replace(original, folder.name))
