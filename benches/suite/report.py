"""Writes findings as Markdown and as a chart."""

import math
from html import escape
from statistics import median

from .figures import Contest, Figure

CONTESTS = "| work | proxy | a second | CPU for each | p99 |\n|---|---|--:|--:|--:|"
FIGURES = "| what | figure | target | |\n|---|--:|--:|---|"


def rows(finding: Contest | Figure) -> str:
    if isinstance(finding, Figure):
        unit = finding.unit if finding.unit in ("", "×") else f" {finding.unit}"
        bounds = (("≤", finding.at_most), ("≥", finding.at_least))
        target = "".join(f"{sign} {bound:,g}{unit}" for sign, bound in bounds if bound is not None)
        verdict = target and ("met" if finding.is_met() else "**missed**")
        return f"| {finding.title} | {number(finding.value)}{unit} | {target} | {verdict} |"
    titles = [finding.title] + [""] * len(finding.runs)
    return "\n".join(
        f"| {title} | {name} | {number(median(runs.rate))} {spread(runs.rate)} "
        f"| {duration(median(runs.cpu))} {spread(runs.cpu)} | {duration(median(runs.p99))} |"
        for title, (name, runs) in zip(titles, finding.runs.items(), strict=False)
    )


def tables(findings: list[Contest | Figure]) -> str:
    figures, contests = ([rows(each) for each in findings if isinstance(each, kind)] for kind in (Figure, Contest))
    return "\n".join([FIGURES, *figures, *(["", CONTESTS, *contests] if contests else [])])


def number(value: float) -> str:
    """To three digits, or to a whole."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value) or 1)))}f}"


def duration(seconds: float) -> str:
    return f"{number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{number(seconds * 1e3)} ms"


def spread(rounds: list[float]) -> str:
    return f"±{(max(rounds) - min(rounds)) / 2 / median(rounds):.0%}"


def chart(contests: list[Contest]) -> str:
    """A panel for each, in rows of three. A bar that would dwarf the others is cut off."""
    width, height, longest = 300, 160, 140
    parts = [
        '<text x="12" y="24" font-weight="bold">CPU for each request, connection or message: less is better</text>'
    ]
    for place, contest in enumerate(contests):
        left, top = 12 + place % 3 * width, 56 + place // 3 * height
        costs = {name: median(runs.cpu) for name, runs in contest.runs.items()}
        scale = min(max(costs.values()), 5 * min(costs.values()))
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{escape(contest.title)}</text>')
        for line, (name, cost) in enumerate(costs.items(), 1):
            y, length = top + 20 * line, round(longest * min(cost / scale, 1))
            colour = "#0b6bcb" if name == "Porthole" else "#b6bec8"
            label = duration(cost) + (" ›" if cost > scale else "")
            parts += [
                f'<text x="{left}" y="{y}">{escape(name)}</text>',
                f'<rect x="{left + 70}" y="{y - 11}" width="{length}" height="14" fill="{colour}"/>',
                f'<text x="{left + 75 + length}" y="{y}">{label}</text>',
            ]
    size = f'width="{3 * width + 12}" height="{40 + math.ceil(len(contests) / 3) * height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
