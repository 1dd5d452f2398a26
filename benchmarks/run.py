"""Runs the benchmarks, and writes tables, JSON and a chart."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import measure
import tables
import torch
from loops import LOOPS
from suites import SUITES, Settings
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rows and rounds, and no Inductor")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--suites", nargs="+", choices=SUITES)
    parser.add_argument("--loops", nargs="+", choices=LOOPS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "bfloat16"))
    parser.add_argument("--inductor", choices=("none", "targets", "all"))
    parser.add_argument("--no-chart", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    loops = args.loops or (["adamw"] if args.quick else list(LOOPS))
    workloads = args.workloads or [name for name in WORKLOADS if not (args.quick and name == "gpt2")]
    dtypes = [getattr(torch, name) for name in args.dtypes or ["float32", *["bfloat16"] * (not args.quick)]]
    inductor = args.inductor or ("none" if args.quick else "targets")
    settings = Settings(args.device, args.quick, inductor, loops, workloads, dtypes)

    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"hardware": measure.hardware(args.device)}
    torch.set_grad_enabled(False)
    for name in args.suites or [name for name in SUITES if not (args.quick and name.startswith("shaped"))]:
        for row in SUITES[name](settings):
            print(f"[{name}]", *(f"{v:.3g}" if isinstance(v, float) else v for v in row.values()), file=sys.stderr)
            results.setdefault(name, []).append(row)
            (args.out / "benchmarks.json").write_text(json.dumps(results, indent=1))
            (args.out / "benchmarks.md").write_text(tables.markdown(results))
    print(tables.markdown(results))
    if "steps" in results and not args.no_chart:
        import chart  # needs matplotlib, which a machine with no network may lack

        chart.draw(results["steps"], results["hardware"], args.out / "benchmarks.png")


if __name__ == "__main__":
    main()
