"""The headline chart."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from contenders import CONTENDERS, OURS
from matplotlib.figure import Figure


def draw(rows: list[dict[str, Any]], hardware: str, path: Path) -> None:
    rows = [row for row in rows if row["loop"] == rows[0]["loop"] and row["dtype"] == "float32"]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    names = [name for name in CONTENDERS if any(row["contender"] == name for row in rows)]
    figure = Figure(figsize=(2.6 * len(workloads) + 1.8, 3.2), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads):
        speed = {row["contender"]: row["speed-up"] for row in rows if row["workload"] == workload}
        colours = ["#d9480f" if name in OURS else "#adb5bd" for name in names]
        bars = axes.barh(names, [speed.get(name, 0) for name in names], color=colours)
        axes.bar_label(bars, [f"{speed[name]:.1f}x" if name in speed else "not run" for name in names], padding=2)
        axes.set(title=workload, xticks=[], xlim=(0, 1.25 * max(speed.values())), ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"{rows[0]['loop']}, float32: speed-up over the plain loop\n{hardware}", fontsize=10)
    figure.savefig(path, dpi=110)
