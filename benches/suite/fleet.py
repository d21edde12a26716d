"""A host with a thousand slots, and a store with a million sandboxes."""

import sqlite3
import time
from contextlib import closing

from . import contest
from .egress import ALLOW, INJECT
from .figures import Figure, Findings, milliseconds, timed
from .installation import Installation
from .peers import KEY
from .previews import serving
from .stage import PROXY_CORE, Stage, figure, memory

WIRED = 1000
ON_RECORD = 1_000_000
CHANGES = 200


def rules(number: int) -> str:
    return f"{ALLOW}{INJECT}[[allow]]\ncidrs = ['11.{number}.0.0/16']\nports = [22]"


def wire(porthole: Installation, count: int) -> list[float]:
    porthole.call("PUT", "secrets/bench", {"value": KEY})
    porthole.apply("shared", rules(0))
    return [timed(porthole.create, f"slot{number}", driver="external", policy="shared") for number in range(count)]


def wiring(stage: Stage) -> Findings:
    waits = list(
        map(float, stage.run(stage.rig, "wire", WIRED, f"name = 'a'\n{rules(0)}", stage.folder / "slots").split())
    )
    yield Figure("wiring a slot, policy included: p50", milliseconds(waits), "ms", at_most=3)
    yield Figure(f"{WIRED:,} of them, one after another", sum(waits), "s", at_most=3)
    yield Figure("the last 100, to the first", milliseconds(waits[-100:]) / milliseconds(waits[:100]), "×", at_most=1.5)


def slots(stage: Stage) -> Findings:
    porthole = Installation(stage)
    roles = porthole.roles()
    for role, pid in roles.items():
        yield Figure(f"memory at rest: {role}", memory(pid) / 1e6, "MB")
    before = memory(*roles.values()), figure("/proc/meminfo", "SUnreclaim")
    waits = wire(porthole, WIRED)
    yield Figure("creating an external sandbox through the API, wiring included: p50", milliseconds(waits), "ms")
    yield Figure("memory for a slot: in the roles", (memory(*roles.values()) - before[0]) / WIRED / 1e3, "KB")
    yield Figure("in the kernel's slabs", (figure("/proc/meminfo", "SUnreclaim") - before[1]) / WIRED / 1e3, "KB")

    shared = [timed(porthole.apply, "shared", rules(1 + number)) for number in range(4 * stage.tools.rounds)]
    yield Figure(f"changing a CIDR rule that all {WIRED:,} share: p99", milliseconds(shared, 99), "ms", at_most=500)
    porthole.apply("own", rules(0))
    porthole.call("PATCH", "sandboxes/slot0", {"policy": "own"})
    changes = {
        "one sandbox's policy": lambda number: porthole.apply("own", rules(1 + number)),
        "a secret": lambda number: porthole.call("PUT", "secrets/bench", {"value": f"{KEY}{number}"}),
        "a sandbox's tokens": lambda number: porthole.call("DELETE", f"sandboxes/slot{number}/tokens"),
    }
    for what, change in changes.items():
        waits = [timed(change, number) for number in range(CHANGES)]
        yield Figure(f"changing {what}, until it is active: p99", milliseconds(waits, 99), "ms", at_most=20)


def million(stage: Stage) -> Findings:
    few, many = Installation(stage, PROXY_CORE, 0), Installation(stage, PROXY_CORE, 1)
    proxies = {"Porthole": serving(stage, many), "with one": serving(stage, few)}
    wire(many, WIRED - 1)
    old = many.create("old", policy="shared")["id"]
    many.order("old", "stopped")
    many.stop()
    copy_to_shelf(many, "old", ON_RECORD - WIRED - 1)
    cold = range(1, ON_RECORD - WIRED, ON_RECORD // CHANGES)
    copy_folder_to_shelf(many, old, cold)
    title = f"{ON_RECORD:,} sandboxes on record, {WIRED:,} wired"
    yield Figure(f"{title}: ready after", many.start(), "s", at_most=2)

    yield (found := contest.hold(stage, f"preview among {ON_RECORD:,}", "http1", proxies))
    yield Figure("CPU for a request, to that with one sandbox", found.against("cpu", "with one"), "×", at_most=1.1)
    visitor, waits = many.visitor(), []
    for preview in [many.preview(f"old{number}") for number in cold]:
        time.sleep(0.01)
        # It passes the check and reaches the host like any other, but the time of a boot is left out.
        waits.append(visitor.first_byte(preview.request("X-Porthole-Health-Check: 1"), "asleep"))
    yield Figure("first request to a cold name: p99", milliseconds(waits, 99), "ms", at_most=5)
    yield Figure("memory of all roles", memory(*many.pids()) / 1e6, "MB", at_most=1000)


def copy_to_shelf(porthole: Installation, name: str, count: int) -> None:
    """Through the API, each would have to be started and stopped, and then wait to be shelved."""
    own = {"id": "substr(id, 1, length(id) - 7) || format('%07d', n)", "name": "name || n", "is_shelved": "1"}
    own["label"] = "name || n || substr(label, length(name) + 1)"
    with closing(sqlite3.connect(porthole.state / "control/porthole.db")) as store, store:
        columns = [own.get(column, column) for _, column, *_ in store.execute("PRAGMA table_info(sandboxes)")]
        numbers = "WITH RECURSIVE numbers (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)"
        copies = f"SELECT {', '.join(columns)} FROM sandboxes, numbers WHERE name = ?"
        store.execute(f"INSERT INTO sandboxes {numbers} {copies}", (count, name))


def copy_folder_to_shelf(porthole: Installation, original: str, numbers: range) -> None:
    """For those of the copies that will be asked for, so that the host has its real work to do."""
    record = (porthole.state / "host/sandboxes" / original / "record.json").read_text()
    for number in numbers:
        folder = porthole.state / "host/shelf" / f"{original[:-7]}{number:07}"
        folder.mkdir(parents=True)
        (folder / "record.json").write_text(record.replace(original, folder.name))
