"""A PostgreSQL with its default settings, on the loopback of the benchmarks' namespace."""

import shutil
from contextlib import suppress
from pathlib import Path

from .environment import Environment, cpu_seconds, process_tree

AS_NOBODY = ["setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"]
URL = "postgres://bench@127.0.0.1/postgres"


class Postgres:
    def __init__(self, env: Environment) -> None:
        self._stage = env
        self._programs = max(Path("/usr/lib/postgresql").iterdir(), key=lambda version: float(version.name)) / "bin"
        data = env.folder / "postgres"
        data.mkdir()
        shutil.chown(data, "nobody")
        options = "--no-sync --username bench --auth trust --encoding UTF8 --locale C".split()
        env.run(*AS_NOBODY, self._programs / "initdb", *options, data)
        self._server = env.start(*AS_NOBODY, self._programs / "postgres", "-D", data, "-h", "127.0.0.1", "-k", "")
        env.until("PostgreSQL is ready", (data / "postmaster.pid").exists)
        env.until("PostgreSQL is ready", lambda: "ready" in (data / "postmaster.pid").read_text().split())

    def run(self, *statements: str) -> list[str]:
        """Runs the statements in one session, each in its own transaction, and returns the rows."""
        options = "--no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1".split()
        commands = [f"--command={statement}" for statement in statements]
        return self._stage.run(self._programs / "psql", *options, *commands, URL).splitlines()

    def cpu_seconds(self) -> float:
        while True:
            # A backend may exit between the two steps.
            with suppress(FileNotFoundError, ProcessLookupError):
                return cpu_seconds(*process_tree(self._server.pid))
