"""The disk cache, and life without a compiler."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python

from foreach_backend import config
from foreach_backend.errors import BuildError
from foreach_backend.jit import cache, runtime

STEP = """
import torch, foreach_backend as fb
ps = [torch.ones(3), torch.ones(5)]
with fb.explain() as report, fb.fuse():
    for p in ps:
        p.mul_(3).neg_()
print(ps[1][4].item(), report.launches, report.kernels_built)
"""


@pytest.fixture
def folder(tmp_path):
    """A cache that holds the runtime and no kernel, under an awkward name."""
    source = config.cache_dir() / f"user-{os.getuid()}"
    own = tmp_path / "a b;$(c)'d" / source.name
    own.mkdir(parents=True, mode=0o700)
    for path in source.glob(f"{os.path.basename(runtime.load().__file__)}*"):
        shutil.copy(path, own)
    return own


def step(folder, **variables):
    return python(STEP, FOREACH_BACKEND_CACHE_DIR=str(folder.parent), **variables)


def test_eight_processes_build_one_kernel_and_a_damaged_entry_is_rebuilt(folder):
    with ThreadPoolExecutor(8) as pool:
        outputs = sorted(pool.map(lambda _: step(folder).stdout.strip(), range(8)))
    assert outputs == ["-3.0 1 0"] * 7 + ["-3.0 1 1"]
    (kernel,) = folder.glob("cpu-*.so")
    kernel.write_bytes(kernel.read_bytes()[:1000])
    done = step(folder, FOREACH_BACKEND_PRINT_SOURCE="1")
    assert done.stdout.strip() == "-3.0 1 1" and "fb_run" in done.stderr


def write(text):
    return lambda scratch: (path := scratch / "product", path.write_text(text))[0]


def test_a_killed_build_blocks_nobody(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path))
    code = "import os; from foreach_backend.jit import cache; cache.fetch('entry', lambda _: os.kill(os.getpid(), 9))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    path, built = cache.fetch("entry", write("whole"))
    assert (path.read_text(), built) == ("whole", True)


def test_the_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path))
    path, _ = cache.fetch("entry", write("code"))
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    path.parent.chmod(0o777)
    with pytest.raises(BuildError, match="other users"):
        cache.fetch("entry", write("code"))


def test_a_cache_path_that_is_a_file_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(BuildError, match="FOREACH_BACKEND_CACHE_DIR"):
        cache.fetch("entry", write("code"))
    assert (tmp_path / "file").read_text() == "mine"


def test_without_a_compiler_there_is_one_warning_and_right_results(tmp_path):
    compiled = "print(torch.compile(lambda ps: [p + 1 for p in ps], backend='foreach')(ps)[0].tolist())"
    done = python(STEP * 2 + compiled, FOREACH_BACKEND_CACHE_DIR=str(tmp_path), CXX="no-such-compiler")
    assert done.stdout.splitlines() == ["-3.0 0 0", "-3.0 0 0", "[-2.0, -2.0, -2.0]"]
    assert done.stderr.count("install g++ or clang++") == 1
