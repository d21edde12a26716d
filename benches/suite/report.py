"""Formats results as Markdown tables and an SVG chart."""

import math
from html import escape
from statistics import median

from .results import Comparison, Counts, Figure, Result

HEADERS = {
    Figure: "| what | figure | target | |\n|---|--:|--:|---|",
    Comparison: "| load | proxy | per second | CPU per operation | p99 |\n|---|---|--:|--:|--:|",
    Counts: "| load | proxy | instructions | allocations | system calls |\n|---|---|--:|--:|--:|",
}


def rows(result: Result) -> str:
    if isinstance(result, Counts):
        counts = map(number, (result.instructions, result.allocations, result.system_calls))
        return f"| {result.title} | {result.proxy} | {' | '.join(counts)} |"
    if isinstance(result, Figure):
        unit = result.unit if result.unit in ("", "×") else f" {result.unit}"
        bounds = (("≤", result.at_most), ("≥", result.at_least))
        target = "".join(f"{sign} {bound:,g}{unit}" for sign, bound in bounds if bound is not None)
        verdict = target and ("met" if result.is_met() else "**missed**")
        return f"| {result.title} | {number(result.value)}{unit} | {target} | {verdict} |"
    titles = [result.title] + [""] * len(result.runs)
    return "\n".join(
        f"| {title} | {name} | {number(median(runs.rate))} {spread(runs.rate)} "
        f"| {duration(median(runs.cpu))} {spread(runs.cpu)} | {duration(median(runs.p99))} |"
        for title, (name, runs) in zip(titles, result.runs.items(), strict=False)
    )


def tables(results: list[Result]) -> str:
    by_kind = {header: [rows(each) for each in results if isinstance(each, kind)] for kind, header in HEADERS.items()}
    return "\n\n".join("\n".join([header, *lines]) for header, lines in by_kind.items() if lines)


def number(value: float) -> str:
    """Rounds to three significant digits, but keeps all digits before the decimal point."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value) or 1)))}f}"


def duration(seconds: float) -> str:
    return f"{number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{number(seconds * 1e3)} ms"


def spread(rounds: list[float]) -> str:
    return f"±{(max(rounds) - min(rounds)) / 2 / median(rounds):.0%}"


def chart(comparisons: list[Comparison]) -> str:
    """Draws a panel of bars for each comparison, three to a row. A bar over five times the shortest is truncated."""
    width, height, longest = 300, 160, 140
    parts = ['<text x="12" y="24" font-weight="bold">CPU per request, connection or message: lower is better</text>']
    for place, comparison in enumerate(comparisons):
        left, top = 12 + place % 3 * width, 56 + place // 3 * height
        costs = {name: median(runs.cpu) for name, runs in comparison.runs.items()}
        scale = min(max(costs.values()), 5 * min(costs.values()))
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{escape(comparison.title)}</text>')
        for line, (name, cost) in enumerate(costs.items(), 1):
            y, length = top + 20 * line, round(longest * min(cost / scale, 1))
            colour = "#0b6bcb" if name == "Porthole" else "#b6bec8"
            label = duration(cost) + (" ›" if cost > scale else "")
            parts += [
                f'<text x="{left}" y="{y}">{escape(name)}</text>',
                f'<rect x="{left + 70}" y="{y - 11}" width="{length}" height="14" fill="{colour}"/>',
                f'<text x="{left + 75 + length}" y="{y}">{label}</text>',
            ]
    size = f'width="{3 * width + 12}" height="{40 + math.ceil(len(comparisons) / 3) * height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
