"""Writes results into docs/performance.md."""

import re
from pathlib import Path

from . import report
from .results import Comparison, Figure, Result

DOCS = Path(__file__).parents[2] / "docs"


def publish(block: str, results: list[Result]) -> None:
    """Rewrites a block. A figure whose title is in the opening table goes there, and not into the block."""
    page = DOCS / "performance.md"
    text = page.read_text()
    opening, rest = contents(text, "targets"), list[Result]()
    for result in results:
        row = isinstance(result, Figure) and re.search(rf"^\| {re.escape(result.title)} \|.*", opening, re.MULTILINE)
        if row:
            opening = opening.replace(row[0], report.rows(result))
        else:
            rest.append(result)
    page.write_text(replaced(replaced(text, "targets", opening), block, f"{report.tables(rest)}\n"))


def draw(results: list[Result]) -> None:
    comparisons = [each for each in results if isinstance(each, Comparison) and "one sandbox" not in each.runs]
    (DOCS / "performance.svg").write_text(report.chart(comparisons))


def contents(text: str, block: str) -> str:
    return text.split(f"<!-- {block} -->\n")[1].split("<!-- end -->")[0]


def replaced(text: str, block: str, new: str) -> str:
    return text.replace(f"<!-- {block} -->\n{contents(text, block)}", f"<!-- {block} -->\n{new}")
