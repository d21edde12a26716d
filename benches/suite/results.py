"""The results that benchmarks yield: single figures, and comparisons of proxies."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median


@dataclass
class Runs:
    """One proxy's results, with an entry for each round. Times are in seconds."""

    rate: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    p50: list[float] = field(default_factory=list)
    p99: list[float] = field(default_factory=list)

    def add(self, rate: float, cpu: float, p50: float, p99: float) -> None:
        self.rate.append(rate)
        self.cpu.append(cpu)
        self.p50.append(p50)
        self.p99.append(p99)


@dataclass
class Comparison:
    title: str
    runs: dict[str, Runs]

    def ratio(self, measure: str, *peers: str, of: str = "Porthole") -> float:
        """The ratio of `of` to the best of `peers`. Ratios are taken per round, because the machine's speed drifts."""
        ours, *theirs = (getattr(self.runs[name], measure) for name in (of, *peers))
        ratios = [median(own / other for own, other in zip(ours, peer, strict=True)) for peer in theirs]
        return float(min(ratios) if measure == "rate" else max(ratios))


@dataclass
class Figure:
    title: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    def is_met(self) -> bool:
        is_enough = self.at_least is None or self.value >= self.at_least
        return is_enough and (self.at_most is None or self.value <= self.at_most)


@dataclass
class Counts:
    """What one proxy's busiest thread does for a request."""

    title: str
    proxy: str
    instructions: float
    allocations: float
    system_calls: float


Result = Comparison | Figure | Counts
Results = Iterator[Result]


def milliseconds(seconds: Iterable[float], percentile: int = 50) -> float:
    ordered = sorted(seconds)
    return 1000 * ordered[math.ceil(len(ordered) * percentile / 100) - 1]


def timed(work: Callable[..., object], *arguments: object, **named: object) -> float:
    started = time.perf_counter()
    work(*arguments, **named)
    return time.perf_counter() - started
