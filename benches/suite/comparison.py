"""Runs the same load against several proxies, in alternating rounds."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .environment import LOAD_CORE, Argument, Environment
from .results import Comparison, Runs


@dataclass(frozen=True)
class Proxy:
    address: str
    host: str
    pids: Callable[[], list[int]]
    headers: dict[str, str] = field(default_factory=dict)
    roots: str = "root.pem"
    # The network namespace in which the load generator runs.
    netns: Path | None = None

    def load(self, env: Environment, work: str) -> list[Argument]:
        headers = [f"--header={name}:{value}" for name, value in self.headers.items()]
        watched = ",".join(map(str, self.pids()))
        return [env.rig, "load", work, self.address, self.host, self.roots, "--watch", watched, *headers]


def run(env: Environment, title: str, work: str, proxies: dict[str, Proxy]) -> Comparison:
    comparison = Comparison(title, {name: Runs() for name in proxies})
    for number in range(env.tools.rounds):
        # Rotate the order in each round, so that no proxy always runs first or last.
        first = number % len(proxies)
        for name in list(proxies)[first:] + list(proxies)[:first]:
            proxy = proxies[name]
            comparison.runs[name].add(**json.loads(env.run(*proxy.load(env, work), core=LOAD_CORE, netns=proxy.netns)))
    return comparison


def select(proxies: dict[str, Proxy], *names: str) -> dict[str, Proxy]:
    return {name: proxies[name] for name in names}
