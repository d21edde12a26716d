"""Control under simulated hosts: creations, changes of state, the egress log, and a change of leader."""

import json
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .cluster import add_namespace, start_first
from .egress import ALLOW, INJECT
from .environment import Environment, cpu_seconds, memory
from .installation import Machine
from .peers import KEY
from .postgres import URL
from .results import Figure, Results, milliseconds

STANDBY_ADDRESS = "10.9.0.2"
RECEIVER = "127.0.0.1:4318"
IN_FLIGHT = 200
HOSTS, MANY_HOSTS = 200, 1000
SANDBOXES = 50_000
# A host whose reports go unread for seconds reconnects, and loses their events. So the changes come in waves.
WAVES, CHANGES_PER_WAVE = 4, 150_000
# The rates of changes of state under which creations are measured, and how many creations each time.
BACKGROUND_RATES, CREATIONS_BESIDE = (10_000, 25_000), 10_000
# Callers that never pause take the writer's time in proportion to their number.
IN_FLIGHT_BESIDE = 50
LOG_ENTRIES = 1_000_000


class SimulatedCluster:
    def __init__(self, env: Environment, hosts: int, has_standby: bool = False, settings: str = "") -> None:
        self.env, self.count, self.created = env, hosts, 0
        self.first, self.postgres = start_first(env, ["control"], settings=settings)
        assert self.postgres.run("SHOW fsync", "SHOW synchronous_commit") == ["on", "on"]
        self.machines = hosts + 1 + has_standby
        if has_standby:
            env.run("ip", "address", "add", STANDBY_ADDRESS, "dev", "lo")
            env.callback(env.run, "ip", "address", "delete", f"{STANDBY_ADDRESS}/32", "dev", "lo")
            own = f"store.url = '{URL}'\ncluster = {{ roles = ['control'], address = '{STANDBY_ADDRESS}' }}"
            standby = Machine(env, None, 1, f"{settings}\n{own}")
            standby.join(self.first.invite("second", "control"))
            standby.launch()
        place, tokens, certificates = add_namespace(env), env.folder / "tokens", env.folder / "hosts"
        env.run("ip", "route", "add", STANDBY_ADDRESS, "via", place.gateway, netns=place.netns)
        tokens.write_text("\n".join(self.first.invite(f"host{number}", "host") for number in range(hosts)))
        # Real hosts would not share one disk.
        env.run("mount", "--mkdir", "-t", "tmpfs", "none", certificates)
        env.callback(env.run, "umount", certificates)
        command = [env.rig, "hosts", f"{place.address}:20000", tokens, certificates]
        self.hosts = env.start(*map(str, command), netns=place.netns, pipe_stdout=True)
        env.until("the simulated hosts are ready", self.is_ready, pause=0.5)
        self.first.call("PUT", "secrets/bench", {"value": KEY})
        self.first.apply("shared", ALLOW + INJECT)

    def is_ready(self) -> bool:
        return self.first.is_ready() and len(self.first.request("GET", "hosts")) == self.machines

    def create(self, count: int, in_flight: int = IN_FLIGHT) -> list[float]:
        """Returns the seconds that each creation took."""
        fields = json.dumps({"policy": "shared", "labels": {"team": "bench"}})
        options = ["--concurrency", str(in_flight), "--first", str(self.created)]
        printed = self.env.run(self.env.rig, "create", self.first.api, self.first.key, count, fields, *options)
        self.created += count
        return list(map(float, printed.split()))

    def order(self, command: str) -> None:
        print(command, file=self.hosts.stdin, flush=True)

    def reported(self) -> list[int]:
        """Waits for the end of a `states` command. Returns its numbers of changes and of events."""
        assert self.hosts.stdout
        return list(map(int, self.hosts.stdout.readline().split()))

    def number(self, query: str) -> int:
        return int(self.postgres.run(query)[0])

    def await_number(self, query: str, expected: int) -> None:
        self.env.until(f"{query} is {expected}", lambda: self.number(query) >= expected, pause=0.2)
        assert self.number(query) == expected, f"{query} is more than {expected}"

    def controls(self) -> dict[str, int]:
        """The pids of the leader, and of the standby if there is one."""
        leader = next(host["name"] for host in self.first.request("GET", "hosts") if host["in_office"])
        controls = (role for role in self.first.call("GET", "status")["roles"] if role["role"] == "control")
        return {"the leader" if role["host"] == leader else "the standby": role["pid"] for role in controls}

    def counters(self, metric: str) -> dict[str, int]:
        header = f"Authorization: Bearer {self.first.key.read_text().strip()}"
        text = self.env.run("curl", "-fsS", "-H", header, f"http://{self.first.api}/metrics")
        return {label: int(count) for label, count in re.findall(rf'{metric}{{\w+="(\w+)"}} (\d+)', text)}

    @contextmanager
    def measured(self) -> Iterator[dict[str, float]]:
        """Fills its dictionary afterwards, with each part's seconds of CPU, and the "elapsed" seconds."""
        pids = self.controls() | {"the simulated hosts": self.hosts.pid}

        def read() -> dict[str, float]:
            cpu = {name: cpu_seconds(pid) for name, pid in pids.items()}
            return cpu | {"PostgreSQL": self.postgres.cpu_seconds(), "elapsed": time.perf_counter()}

        before, used = read(), dict[str, float]()
        yield used
        used.update({name: seconds - before[name] for name, seconds in read().items()})


def cpu_figures(used: dict[str, float], what: str, count: int) -> Results:
    for name in sorted(used.keys() - {"elapsed"}):
        yield Figure(f"CPU per {what}: {name}", 1e6 * used[name] / count, "µs")


def creations(env: Environment) -> Results:
    cluster, last_event = SimulatedCluster(env, HOSTS), "SELECT max(id) FROM events"
    with cluster.measured() as used:
        latencies = cluster.create(SANDBOXES)
    running = "SELECT count(*), count(DISTINCT host) FROM sandboxes WHERE state = 'running' AND is_made = 1"
    assert cluster.postgres.run(running) == [f"{SANDBOXES}|{HOSTS}"]
    yield Figure("creations, alone", SANDBOXES / used["elapsed"], "/s", at_least=700)
    yield Figure(f"latency of a creation, {IN_FLIGHT} in flight: p99", milliseconds(latencies, 99), "ms")
    yield from cpu_figures(used, "creation", SANDBOXES)
    yield Figure("memory of control afterwards", memory(cluster.controls()["the leader"]) / 1e6, "MB")

    changes = 0
    with cluster.measured() as used:
        for _ in range(WAVES):
            before = cluster.number(last_event)
            cluster.order(f"states {CHANGES_PER_WAVE} inf")
            reported, events = cluster.reported()
            cluster.await_number(last_event, before + events)
            changes += reported
    yield Figure("changes of state, alone", changes / used["elapsed"], "/s", at_least=25_000)
    yield from cpu_figures(used, "change of state", changes)

    for rate in BACKGROUND_RATES:
        before = cluster.number(last_event)
        with cluster.measured() as used:
            cluster.order(f"states {600 * rate} {rate}")
            cluster.create(CREATIONS_BESIDE, IN_FLIGHT_BESIDE)
            cluster.order("stop")
            changes, events = cluster.reported()
            cluster.await_number(last_event, before + events + 2 * CREATIONS_BESIDE)
        title = f"together, with {rate:,} changes of state a second offered"
        yield Figure(f"{title}: changes", changes / used["elapsed"], "/s")
        yield Figure(f"{title}: creations", CREATIONS_BESIDE / used["elapsed"], "/s", at_least=700)


def log(env: Environment) -> Results:
    env.start(env.rig, "origin", RECEIVER)
    settings = f"telemetry.egress_log = 'http://{RECEIVER}/v1/logs'\nlog.max_size = '10GB'"
    cluster = SimulatedCluster(env, HOSTS, has_standby=True, settings=settings)
    cluster.create(SANDBOXES)
    with cluster.measured() as used:
        started = time.perf_counter()
        cluster.order(f"log {LOG_ENTRIES // HOSTS}")
        cluster.await_number("SELECT last_id FROM totals", LOG_ENTRIES)
        stored = time.perf_counter() - started
        cluster.await_number("SELECT last_id FROM export", LOG_ENTRIES)
    assert cluster.number("SELECT sum(bytes_in) FROM tallies") == LOG_ENTRIES
    yield Figure("log entries stored", LOG_ENTRIES / stored, "/s")
    yield Figure("log entries stored and exported", LOG_ENTRIES / used["elapsed"], "/s")
    yield Figure("stored by the leader", 100 * cluster.counters("log_entries_total")["leader"] / LOG_ENTRIES, "%")
    yield from cpu_figures(used, "entry", LOG_ENTRIES)


def failover(env: Environment) -> Results:
    cluster = SimulatedCluster(env, MANY_HOSTS, has_standby=True)
    cluster.create(SANDBOXES)
    for title, is_forced in ("a change of leader", False), ("the same, with snapshots forced", True):
        if is_forced:
            cluster.postgres.run("DELETE FROM positions WHERE role <> 'control'")
        controls = cluster.controls()
        started, before = time.perf_counter(), cpu_seconds(controls["the standby"])
        os.kill(controls["the leader"], signal.SIGKILL)
        env.until("every role is ready again", cluster.is_ready, pause=0.25)
        took, cpu = time.perf_counter() - started, cpu_seconds(controls["the standby"]) - before
        assert cluster.controls()["the leader"] == controls["the standby"]
        starts = cluster.counters("watch_starts_total")
        yield Figure(f"{title}: until all {3 * MANY_HOSTS:,} roles are ready", took, "s")
        yield Figure(f"{title}: CPU of the new leader", cpu, "s")
        yield Figure(f"{title}: streams that took a snapshot", 100 * starts["snapshot"] / sum(starts.values()), "%")
