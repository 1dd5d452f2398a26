"""Runs everything that needs a real GPU, with no network, and writes one result file."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
HARD_CASES = ROOT.parent / "shared/card/hard.py"
SANITISED = "odd_layouts or slices_of_one or non_finite or clip_grad_norm or empty_and_zero"
SECONDS = 570


class Check:
    def __init__(self, result: Path, site: str) -> None:
        self.result, self.site, self.failed = result, site, False
        self.deadline = time.monotonic() + SECONDS
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join([site, *sys.path[1:]]), "PYTHONUNBUFFERED": "1"}
        result.parent.mkdir(parents=True, exist_ok=True)
        result.write_text(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n")

    def note(self, title: str, passed: bool, text: str) -> None:
        self.failed |= not passed
        heading = f"{title}: {'passed' if passed else 'FAILED'}"
        print(heading, flush=True)
        with self.result.open("a") as file:
            file.write(f"\n## {heading}\n\n```\n{text[-20000:].strip()}\n```\n")

    def run(self, title: str, *command: str | Path) -> None:
        """The script of hard cases exits with 0 whatever they do, and prints FAILED."""
        limit = ["timeout", "--kill-after=5", str(max(round(self.deadline - time.monotonic()), 1))]
        done = subprocess.run(
            [*limit, *command], cwd=ROOT, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        text = done.stdout.decode(errors="replace")
        self.note(title, done.returncode == 0 and " FAILED " not in text, f"{text}\nexit status {done.returncode}")

    def install(self, wheels: Path) -> bool:
        """Into a folder of its own. Without `wheels`, this Python must have the tools already."""
        pip = (sys.executable, "-m", "pip", "install", "--no-index", "--quiet")
        source = ("--find-links", wheels, "--target", self.site) if wheels.is_dir() else ("--dry-run",)
        self.run("Tools", *pip, *source, "--requirement", ROOT / "tools/gpu_check.txt")
        self.run("Install", *pip, "--no-deps", "--no-build-isolation", "--target", self.site, ROOT)
        return not self.failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "results/gpu-check.md")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="the folder that `make gpu-wheels` filled")
    parser.add_argument("--hard", type=Path, default=HARD_CASES, help="the script of hard cases, run if it exists")
    args = parser.parse_args()
    result = args.out.absolute()
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU that this Python's torch can use")

    python, pytest = sys.executable, (sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda")
    with tempfile.TemporaryDirectory() as site:
        check = Check(result, site)
        if not check.install(args.wheels.absolute()):
            sys.exit(f"installing failed (see {result}); `make gpu-wheels` fetches what this Python lacks")
        check.run("Self-check", python, "-m", "foreach_backend", "check", "--device", "cuda")
        with ThreadPoolExecutor() as pool:
            pool.submit(check.run, "Tests", *pytest, "--numprocesses", "auto", "--maxprocesses", "8")
            if args.hard.exists():
                pool.submit(check.run, "Hard cases", python, args.hard.absolute())
            if sanitizer := shutil.which(
                "compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
            ):
                # Without the caching allocator, every tensor has bounds of its own.
                command = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode", "1", "--tool")
                for tool in ("memcheck", "racecheck"):
                    pool.submit(check.run, tool, *command, tool, *pytest, "-k", f"eager and ({SANITISED})")
            else:
                check.note("compute-sanitizer", False, "It is not on the PATH. It comes with the CUDA toolkit.")
        bench = (
            python,
            "benchmarks/run.py",
            "--device",
            "cuda",
            "--suites",
            "steps",
            "optimizers",
            "--loops",
            "adamw",
            "--no-chart",
        )
        rows = ("--workloads", "small", "gpt2", "--dtypes", "float32", "--out", site)
        check.run("Benchmark", *bench, *rows, "--inductor", "all")
    print(f"wrote {result}")
    return int(check.failed)


if __name__ == "__main__":
    sys.exit(main())
