"""Puts the same load on several proxies, in turns."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .figures import Contest, Runs
from .stage import LOAD_CORE, Argument, Stage


@dataclass(frozen=True)
class Proxy:
    address: str
    host: str
    pids: Callable[[], list[int]]
    headers: dict[str, str] = field(default_factory=dict)
    roots: str = "root.pem"
    # Where the load comes from.
    netns: Path | None = None

    def load(self, stage: Stage, work: str) -> list[Argument]:
        headers = [f"--header={name}:{value}" for name, value in self.headers.items()]
        watched = ",".join(map(str, self.pids()))
        return [stage.rig, "load", work, self.address, self.host, self.roots, "--watch", watched, *headers]


def hold(stage: Stage, title: str, work: str, proxies: dict[str, Proxy]) -> Contest:
    contest = Contest(title, {name: Runs() for name in proxies})
    for number in range(stage.tools.rounds):
        # Each round starts one further on, so that none always follows the same other.
        first = number % len(proxies)
        for name in list(proxies)[first:] + list(proxies)[:first]:
            proxy = proxies[name]
            contest.runs[name].add(**json.loads(stage.run(*proxy.load(stage, work), core=LOAD_CORE, netns=proxy.netns)))
    return contest


def among(proxies: dict[str, Proxy], *names: str) -> dict[str, Proxy]:
    return {name: proxies[name] for name in names}
