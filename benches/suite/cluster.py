"""Many machines on PostgreSQL: the hop between two, a revocation, five million sandboxes, and a rush of creations."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from . import contest
from .egress import ALLOW, INJECT
from .figures import Figure, Findings, milliseconds, timed
from .installation import Installation, Machine, Preview, Visitor
from .peers import KEY
from .postgres import URL, Postgres
from .previews import serving
from .stage import PROXY_CORE, Neighbour, Stage, cpu_seconds, memory

FIRST_ADDRESS = "10.9.0.1"
REVOCATIONS = 500
ON_RECORD = 5_000_000
TEAMS = 1000
QUERIES = 1000
PAGE = 100
SIMULATED_HOSTS = 200
CREATIONS = 50_000


def found(stage: Stage, roles: list[str], core: int | None = None) -> tuple[Installation, Postgres]:
    """The first machine, which has the stage's own namespace."""
    stage.run("ip", "address", "add", FIRST_ADDRESS, "dev", "lo")
    stage.callback(stage.run, "ip", "address", "delete", f"{FIRST_ADDRESS}/32", "dev", "lo")
    postgres = Postgres(stage)
    settings = f"store.url = '{URL}'\ncluster = {{ roles = {roles}, address = '{FIRST_ADDRESS}' }}"
    return Installation(stage, core, settings=settings), postgres


def elsewhere(stage: Stage) -> Neighbour:
    """A veth away from the first machine."""
    place = stage.neighbour()
    stage.run("ip", "link", "set", "lo", "up", netns=place.netns)
    stage.run("ip", "route", "add", FIRST_ADDRESS, "via", place.gateway, netns=place.netns)
    return place


def add_edge(stage: Stage, first: Installation, number: int) -> Machine:
    name = f"edge{number}"
    edge = Machine(stage, first.core, number, "cluster.roles = ['edge']", elsewhere(stage).netns)
    edge.join(first.invite(name, "edge"))
    edge.launch()
    stage.until(f"{name} is ready", first.is_ready)
    return edge


def hop(stage: Stage) -> Findings:
    """One sandbox, through its own machine's edge and through another's. The load is on the edge's machine."""
    first, _ = found(stage, ["control", "edge", "host"], PROXY_CORE)
    edge = add_edge(stage, first, 1)
    across = replace(serving(stage, first), address=edge.https, netns=edge.netns)
    within = replace(across, address=first.https, netns=None, pids=lambda: first.pids("first"))
    proxies = {"to another host": across, "on its own host": within}
    yield (held := contest.hold(stage, "preview in a cluster, HTTP/1.1", "http1", proxies))
    ratio = held.against("cpu", "on its own host", of="to another host")
    yield Figure("CPU for a request that crosses hosts, to one that does not", ratio, "×", at_most=1.6)


def revocation(stage: Stage) -> Findings:
    first, _ = found(stage, ["control", "host"])
    edges = [add_edge(stage, first, number) for number in (1, 2, 3)]
    serving(stage, first)
    waits = []
    with ThreadPoolExecutor(1) as caller:
        for _ in range(REVOCATIONS):
            preview = first.preview("app")
            visitors = [edge.visitor() for edge in edges]
            for visitor in visitors:
                visitor.first_byte(preview.request())
            began = time.perf_counter()
            call = caller.submit(first.call, "DELETE", f"sandboxes/app/tokens/{preview.id}")
            for edge, visitor in zip(edges, visitors, strict=True):
                ask_until_refused(edge, visitor, preview)
            waits.append(time.perf_counter() - began)
            call.result()
    title = f"revoking a token, until each of {len(edges)} edges has refused it"
    yield Figure(f"{title}: p50", milliseconds(waits), "ms")
    yield Figure(f"{title}: p99", milliseconds(waits, 99), "ms", at_most=100)


def ask_until_refused(edge: Machine, visitor: Visitor, preview: Preview) -> None:
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        with visitor.socket, suppress(ConnectionError):
            while time.monotonic() < deadline:
                if visitor.refusal_of(preview.request()) == "token_invalid":
                    return
        # The revocation has cut a request that was under way.
        visitor = edge.visitor()
    raise TimeoutError("an edge does not refuse a revoked token")


def five_million(stage: Stage) -> Findings:
    first, postgres = found(stage, ["control", "host"])
    first.create("old")
    first.order("old", "stopped")
    first.stop()
    copy_to_shelf(postgres, "old", ON_RECORD - 1)
    title = f"{ON_RECORD:,} sandboxes on record"
    yield Figure(f"{title}: ready after", first.start(), "s")

    def look_up(number: int) -> None:
        assert first.call("GET", f"sandboxes/old{number}")["labels"]["team"] == f"t{number % TEAMS}"

    def page(number: int) -> None:
        team, after = f"t{number % TEAMS}", f"old{number}"
        listed = first.request("GET", f"sandboxes?label=team={team}&after={after}&limit={PAGE}")
        assert len(listed) == PAGE and all(each["labels"]["team"] == team and each["name"] > after for each in listed)

    chance = random.Random(0)
    # A page that began among the last names would not be full.
    numbers = [number for number in chance.sample(range(1, ON_RECORD), 4 * QUERIES) if str(number) < "8"]
    queries = {
        "a look-up by name": look_up,
        f"a page of {PAGE} with a label, from a cold start": page,
        "further pages": page,
    }
    for what, query in queries.items():
        waits = [timed(query, numbers.pop()) for _ in range(QUERIES)]
        for percentile in 50, 99:
            yield Figure(f"{what}: p{percentile}", milliseconds(waits, percentile), "ms", at_most=10)
    [size] = postgres.run("SELECT pg_database_size(current_database())")
    yield Figure("the database, for each sandbox with two labels", int(size) / ON_RECORD, "bytes")
    yield Figure("memory of control", memory(first.roles()["control"]) / 1e6, "MB")


def copy_to_shelf(postgres: Postgres, name: str, count: int) -> None:
    """Through the API it would take hours. For speed, keys and indexes are dropped meanwhile."""
    tables = "('sandboxes'::regclass, 'labels'::regclass)"
    constraints = (
        f"FROM pg_constraint WHERE contype IN ('f', 'p', 'u') AND (conrelid IN {tables} OR confrelid IN {tables})"
    )
    indexes = f"FROM pg_index WHERE indrelid IN {tables} AND NOT indisunique"
    removal = "format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname)"
    drops = postgres.run(
        f"SELECT {removal} {constraints} ORDER BY contype",
        f"SELECT format('DROP INDEX %s', indexrelid::regclass) {indexes}",
    )
    # A foreign key that is NOT VALID holds from then on, and is only not checked for the rows that are there.
    addition = "format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid))"
    additions = postgres.run(
        f"SELECT {addition} || CASE contype WHEN 'f' THEN ' NOT VALID' ELSE '' END {constraints} ORDER BY contype DESC",
        f"SELECT pg_get_indexdef(indexrelid) {indexes}",
    )
    labels = {"team": f"'t' || n % {TEAMS}", "user": "'u' || n / 5"}
    own = {
        "id": "left(md5(n::text), length(id))",
        "name": "name || n",
        "label": "name || n || substr(label, length(name) + 1)",
        "labels": f"""'{{"team":"' || {labels["team"]} || '","user":"' || {labels["user"]} || '"}}'""",
        "is_shelved": "1",
    }
    columns = postgres.run(
        "SELECT column_name FROM information_schema.columns WHERE table_name = 'sandboxes' ORDER BY ordinal_position"
    )
    copies = f"FROM sandboxes, generate_series(1, {count}) AS n WHERE name = '{name}'"
    postgres.run(
        "SET maintenance_work_mem = '1GB'",
        *drops,
        *(f"INSERT INTO labels SELECT tenant, name || n, '{key}', {value} {copies}" for key, value in labels.items()),
        f"INSERT INTO sandboxes SELECT {', '.join(own.get(column, column) for column in columns)} {copies}",
        *additions,
        "VACUUM ANALYZE",
        "CHECKPOINT",
    )


def creations(stage: Stage) -> Findings:
    first, postgres = found(stage, ["control"])
    assert postgres.run("SHOW fsync", "SHOW synchronous_commit") == ["on", "on"]
    place, tokens = elsewhere(stage), stage.folder / "tokens"
    tokens.write_text("\n".join(first.invite(f"host{number}", "host") for number in range(SIMULATED_HOSTS)))
    hosts = stage.start(stage.rig, "hosts", f"{place.address}:20000", tokens, "hosts", netns=place.netns)

    def have_joined() -> bool:
        return sum(host["ready"] for host in first.request("GET", "hosts")) == 1 + SIMULATED_HOSTS

    stage.until("the simulated hosts are ready", have_joined, pause=0.5)
    first.call("PUT", "secrets/bench", {"value": KEY})
    first.apply("shared", ALLOW + INJECT)

    control = first.roles()["control"]

    def cpu() -> dict[str, float]:
        pids = {"control": [control], "PostgreSQL": postgres.pids(), "the simulated hosts": [hosts.pid]}
        return {name: cpu_seconds(*each) for name, each in pids.items()}

    fields = json.dumps({"policy": "shared", "labels": {"team": "bench"}})
    before, began = cpu(), time.perf_counter()
    printed = stage.run(stage.rig, "create", first.api, first.key, CREATIONS, fields, "--width", SIMULATED_HOSTS)
    took, after = time.perf_counter() - began, cpu()
    made = postgres.run("SELECT count(*), count(DISTINCT host) FROM sandboxes WHERE state = 'running' AND is_made = 1")
    assert made == [f"{CREATIONS}|{SIMULATED_HOSTS}"], f"running sandboxes and their hosts: {made}"

    yield Figure(f"{CREATIONS:,} creations on {SIMULATED_HOSTS} simulated hosts", took, "s", at_most=70)
    yield Figure(
        f"one of them, among {SIMULATED_HOSTS} at once: p99", milliseconds(map(float, printed.split()), 99), "ms"
    )
    for name, seconds in after.items():
        yield Figure(f"CPU for each: {name}", 1000 * (seconds - before[name]) / CREATIONS, "ms")
    yield Figure("memory of control afterwards", memory(control) / 1e6, "MB")
