"""Results as Markdown tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from contenders import CONTENDERS
from suites import SUITES
from tabulate import tabulate

Row = dict[str, Any]


def _speed(row: Row) -> str:
    figure = f"{row['ms']:.2f} ms" if row["contender"] == "loop" else f"{row['speed-up']:.2f}"
    return figure if row["right"] else f"({figure})"


def _memory(row: Row) -> str:
    return f"{row['extra MB']:.0f} MB, {row['bandwidth %']:.0f}%"


def _by_contender(rows: list[Row], cell: Callable[[Row], str]) -> str:
    names = [name for name in CONTENDERS if any(row["contender"] == name for row in rows)]
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        lines.setdefault((row["loop"], row["workload"], row["dtype"]), {})[row["contender"]] = cell(row)
    table = [[*case, *(cells.get(name) for name in names)] for case, cells in lines.items()]
    return tabulate(table, ["step", "workload", "dtype", *names], "github", disable_numparse=True)


def _sections(suite: str, rows: list[Row]) -> Iterator[str]:
    if suite == "steps":
        yield "### Speed-up over the loop. A contender in brackets gave other values."
        yield _by_contender(rows, _speed)
        yield "### Peak extra memory, and share of memory bandwidth."
        yield _by_contender(rows, _memory)
    else:
        yield f"### {SUITES[suite].__doc__}"
        yield tabulate(rows, "keys", "github", floatfmt=".2f")


def markdown(results: dict[str, Any]) -> str:
    parts = [part for suite in SUITES if suite in results for part in _sections(suite, results[suite])]
    return "\n\n".join([results["hardware"], *parts]) + "\n"
