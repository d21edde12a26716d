"""Cluster benchmarks on PostgreSQL: a cross-host hop, revocation, and five million sandboxes."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from . import comparison
from .environment import PROXY_CORE, Environment, Neighbour, memory
from .installation import Installation, Machine, Preview, Visitor
from .postgres import URL, Postgres
from .previews import preview_target
from .results import Figure, Results, milliseconds, timed

FIRST_ADDRESS = "10.9.0.1"
REVOCATIONS = 500
STORED = 5_000_000
TEAMS = 1000
QUERIES = 1000
PAGE = 100


def start_first(
    env: Environment, roles: list[str], core: int | None = None, settings: str = ""
) -> tuple[Installation, Postgres]:
    """Starts PostgreSQL and a cluster's first machine, in the benchmark's own network namespace."""
    env.run("ip", "address", "add", FIRST_ADDRESS, "dev", "lo")
    env.callback(env.run, "ip", "address", "delete", f"{FIRST_ADDRESS}/32", "dev", "lo")
    postgres = Postgres(env)
    settings += f"\nstore.url = '{URL}'\ncluster = {{ roles = {roles}, address = '{FIRST_ADDRESS}' }}"
    return Installation(env, core, settings=settings), postgres


def add_namespace(env: Environment) -> Neighbour:
    """Creates a network namespace for another machine, joined to the first machine by a veth pair."""
    place = env.neighbour()
    env.run("ip", "link", "set", "lo", "up", netns=place.netns)
    env.run("ip", "route", "add", FIRST_ADDRESS, "via", place.gateway, netns=place.netns)
    return place


def add_edge(env: Environment, first: Installation, number: int) -> Machine:
    name = f"edge{number}"
    edge = Machine(env, first.core, number, "cluster.roles = ['edge']", add_namespace(env).netns)
    edge.join(first.invite(name, "edge"))
    edge.launch()
    env.until(f"{name} is ready", first.is_ready)
    return edge


def hop(env: Environment) -> Results:
    """Compares one sandbox through its own machine's edge and through a remote edge. The load runs beside the edge."""
    first, _ = start_first(env, ["control", "edge", "host"], PROXY_CORE)
    edge = add_edge(env, first, 1)
    across = replace(preview_target(env, first), address=edge.https, netns=edge.netns)
    within = replace(across, address=first.https, netns=None, pids=lambda: first.pids("first"))
    proxies = {"cross-host": across, "same host": within}
    yield (measured := comparison.run(env, "preview in a cluster, HTTP/1.1", "http1", proxies))
    ratio = measured.ratio("cpu", "same host", of="cross-host")
    yield Figure("CPU per request, cross-host ÷ same host", ratio, "×", at_most=1.6)


def revocation(env: Environment) -> Results:
    first, _ = start_first(env, ["control", "host"])
    edges = [add_edge(env, first, number) for number in (1, 2, 3)]
    preview_target(env, first)
    latencies = []
    with ThreadPoolExecutor(1) as caller:
        for _ in range(REVOCATIONS):
            preview = first.preview("app")
            visitors = [edge.visitor() for edge in edges]
            for visitor in visitors:
                visitor.first_byte(preview.request())
            started = time.perf_counter()
            call = caller.submit(first.call, "DELETE", f"sandboxes/app/tokens/{preview.id}")
            for edge, visitor in zip(edges, visitors, strict=True):
                poll_until_refused(edge, visitor, preview)
            latencies.append(time.perf_counter() - started)
            call.result()
    title = f"revoking a token, until each of {len(edges)} edges has refused it"
    yield Figure(f"{title}: p50", milliseconds(latencies), "ms")
    yield Figure(f"{title}: p99", milliseconds(latencies, 99), "ms", at_most=100)


def poll_until_refused(edge: Machine, visitor: Visitor, preview: Preview) -> None:
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        with visitor.socket, suppress(ConnectionError):
            while time.monotonic() < deadline:
                if visitor.fetch(preview.request()).error == "token_invalid":
                    return
        # The revocation closed the connection during a request, so reconnect.
        visitor = edge.visitor()
    raise TimeoutError("an edge does not refuse a revoked token")


def five_million(env: Environment) -> Results:
    first, postgres = start_first(env, ["control", "host"])
    first.create("old")
    first.set_state("old", "stopped")
    first.stop()
    insert_cold_copies(postgres, "old", STORED - 1)
    title = f"{STORED:,} sandboxes stored"
    yield Figure(f"{title}: start-up time", first.start(), "s")

    def lookup(number: int) -> None:
        assert first.call("GET", f"sandboxes/old{number}")["labels"]["team"] == f"t{number % TEAMS}"

    def page(number: int) -> None:
        team, after = f"t{number % TEAMS}", f"old{number}"
        listed = first.request("GET", f"sandboxes?label=team={team}&after={after}&limit={PAGE}")
        assert len(listed) == PAGE and all(each["labels"]["team"] == team and each["name"] > after for each in listed)

    rng = random.Random(0)
    # Skip the last names in sort order, since a page that starts there would not be full.
    numbers = [number for number in rng.sample(range(1, STORED), 4 * QUERIES) if str(number) < "8"]
    queries = {
        "a lookup by name": lookup,
        f"a page of {PAGE} with a label, cache not warmed": page,
        "later pages": page,
    }
    for what, query in queries.items():
        latencies = [timed(query, numbers.pop()) for _ in range(QUERIES)]
        for percentile in 50, 99:
            yield Figure(f"{what}: p{percentile}", milliseconds(latencies, percentile), "ms", at_most=10)
    [size] = postgres.run("SELECT pg_database_size(current_database())")
    yield Figure("database size per sandbox with two labels", int(size) / STORED, "bytes")
    yield Figure("memory of control", memory(first.roles()["control"]) / 1e6, "MB")


def insert_cold_copies(postgres: Postgres, name: str, count: int) -> None:
    """Copies a sandbox's row as cold sandboxes, in SQL because the API would take hours. Indexes are rebuilt after."""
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
    # NOT VALID skips checking the existing rows. The foreign key still applies to new rows.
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
