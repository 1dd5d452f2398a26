"""The package works from outside the checkout, and its self-check tells right from wrong."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT, python

from foreach_backend.commands import selfcheck

SHIPPED = ("foreach_backend", "passes", "csrc", "pyproject.toml", "setup.py", "README.md", "LICENSE")
USE = """
import torch, foreach_backend as fb
with fb.explain() as report:
    torch.compile(lambda xs: [x + 1 for x in xs], backend="foreach")([torch.ones(1), torch.ones(2)])
print(fb.__file__, report.launches)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(source, tmp_path):
    run = lambda *command: subprocess.run(command, check=True, cwd=copy, capture_output=True)
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT,
        copy,
        symlinks=True,
        ignore=lambda at, names: set(names) - set(SHIPPED) if Path(at) == ROOT else ["__pycache__"],
    )
    if source == "wheel":
        run(sys.executable, "-m", "build")  # the wheel comes from the sdist
        (target,) = copy.glob("dist/*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Copy")
        target = f"git+file://{copy}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, target)
    shutil.rmtree(copy)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"foreach_backend"}
    assert (site / "foreach_backend/jit/native.pyi").exists()
    assert python(USE, cwd=tmp_path, PYTHONPATH=str(site)).stdout.split() == [
        str(site / "foreach_backend/__init__.py"),
        "1",
    ]


def test_a_wheel_with_the_runtime_builds_none(tmp_path):
    copy, site, cache = tmp_path / "copy", tmp_path / "site", tmp_path / "cache"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=lambda at, names: set(names) - {*SHIPPED, "tools"} if Path(at) == ROOT else []
    )
    subprocess.run([sys.executable, "tools/build_wheel.py"], check=True, cwd=copy)
    (wheel,) = copy.glob("dist/*linux*.whl")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel], check=True)
    code = """
import torch, foreach_backend as fb
optimizer = fb.fuse(torch.optim.AdamW(ps := [torch.ones(3) for _ in range(8)]))
for p in ps:
    p.grad = torch.ones(3)
with fb.explain() as report:
    optimizer.step()
print(report.launches, fb.jit.runtime.load().__file__)
"""
    launches, file = python(
        code, cwd=tmp_path, PYTHONPATH=str(site), FOREACH_BACKEND_CACHE_DIR=str(cache)
    ).stdout.split()
    assert int(launches) > 0 and file.startswith(str(site)) and not list(cache.glob("*/runtime-*"))
    other_torch = (
        "import torch; torch.__version__ += '.1'; import foreach_backend as fb; print(fb.jit.runtime.is_built())"
    )
    assert python(other_torch, cwd=tmp_path, PYTHONPATH=str(site)).stdout.strip() == "False"


def test_the_self_check_fails_on_a_mismatch(capsys):
    def differs_when_fused(ps, gs, vs):
        return [p + next(offsets) for p in ps]

    offsets = iter(range(100))
    with mock.patch.object(selfcheck, "_CASES", [selfcheck._Case(differs_when_fused, torch.float32, True)]):
        assert not selfcheck.check(torch.device("cpu"))
    assert "checks FAILED" in capsys.readouterr().out


def test_the_self_check_names_an_absent_device():
    done = subprocess.run(
        [sys.executable, "-m", "foreach_backend", "check", "--device", "cuda:99"], capture_output=True, text=True
    )
    assert done.returncode == 2 and "no device 'cuda:99'" in done.stderr
