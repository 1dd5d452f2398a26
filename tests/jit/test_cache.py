"""The disk cache, and life without a compiler."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support import python

import foreach_backend as fb
from foreach_backend import config, reasons
from foreach_backend.backends import kernels
from foreach_backend.errors import BuildError
from foreach_backend.jit import cache, runtime, runtime_build, toolchain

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
    for path in (*source.glob(f"{os.path.basename(runtime.load().__file__)}*"), *source.glob("probe-*")):
        shutil.copy(path, own)
    return own


def step(folder, **variables):
    return python(STEP, FOREACH_BACKEND_CACHE_DIR=str(folder.parent), **variables)


def test_several_processes_build_one_kernel_and_a_damaged_entry_is_rebuilt(folder):
    with ThreadPoolExecutor(4) as pool:
        outputs = sorted(pool.map(lambda _: step(folder).stdout.strip(), range(4)))
    assert outputs == ["-3.0 1 0"] * 3 + ["-3.0 1 1"]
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
    assert not list(path.parent.glob("building-*"))


def test_the_least_recently_used_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_MB", "1")
    for age, name in enumerate("abc"):
        os.utime(cache.fetch(name, write("x" * 300_000))[0], (age, age))
    path, _ = cache.fetch("a", write(""))
    cache.fetch("d", write("x" * 300_000))
    assert {file.name[0] for file in path.parent.iterdir()} == set("acd")
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_MB", "much")
    with pytest.raises(ValueError, match="FOREACH_BACKEND_CACHE_MB"):
        cache.fetch("e", write(""))


@pytest.fixture
def image(monkeypatch):
    """A cache that root has filled, and a way to act as another user."""
    if os.getuid():
        pytest.skip("it needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        os.chmod(root, 0o755)
        monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", root)
        yield cache.fetch("entry", write("code"))[0]


@contextmanager
def another_user():
    os.seteuid(4242)
    try:
        with mock.patch("os.getuid", os.geteuid):
            yield
    finally:
        os.seteuid(0)


def test_root_s_cache_serves_a_user_who_cannot_write(image):
    with another_user():
        assert cache.fetch("entry", None) == (image, False)
        assert cache.fetch_bytes("cubin", lambda: b"in memory") == (b"in memory", True)
        with pytest.raises(BuildError, match="cannot be written"):
            cache.fetch("other", write("code"))


@pytest.mark.parametrize("opened", ["file", "folder", "parent", "owner"])
def test_nothing_is_loaded_that_a_third_user_could_have_written(image, opened):
    if opened == "owner":
        os.chown(image, 4343, -1)
    else:
        {"file": image, "folder": image.parent, "parent": image.parent.parent}[opened].chmod(0o777)
    with another_user():
        assert cache.find("entry") is None
        if opened != "parent":  # there this user can build a cache of their own
            with pytest.raises(BuildError, match=f"other users can write to {image.parent}"):
                cache.fetch("entry", write("code"))


def test_a_group_writable_cache_is_named_as_the_cause(image):
    image.parent.parent.chmod(0o775)
    os.chown(image.parent.parent, 0, 4343)
    with another_user(), pytest.raises(BuildError, match=f"other users can write to {image.parent.parent} "):
        cache.fetch("entry", write("code"))


@pytest.mark.parametrize(("name", "value"), [("CXX", "g++ 'unclosed"), ("FOREACH_BACKEND_CACHE_MB", "1.5G")])
def test_a_bad_variable_is_named_as_the_cause(folder, name, value):
    done = step(folder, **{name: value})
    assert done.stdout.strip() == "-3.0 0 0" and name in done.stderr and value in done.stderr
    assert "probe" not in done.stderr


def test_a_filled_cache_needs_no_compiler_and_another_processor_misses(folder):
    assert step(folder).stdout.strip() == "-3.0 1 1"
    bare = {"CXX": "/bin/false", "FOREACH_BACKEND_STRICT": "1"}
    assert step(folder, **bare).stdout.strip() == "-3.0 1 0"
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        done = step(folder, CXX="/bin/false", ATEN_CPU_CAPABILITY="default")
        assert done.stdout.strip() == "-3.0 0 0" and done.stderr.count("falls back") == 1


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_steps_on_made_up_gradients_build_all_that_the_real_sizes_need(name):
    def steps(scale):
        ps = [torch.nn.Parameter(torch.randn(shape) * scale) for shape in [(40_000, 2), (96, 96), (8, 8)] * 2]
        optimizer = fb.fuse(getattr(torch.optim, name)(ps))
        with fb.explain() as report:
            for _ in range(3):
                for p in ps:
                    p.grad = torch.randn_like(p) * scale
                optimizer.step()
        return report.launches, sum(map(len, kernels._kernels.values()))

    launches, known = steps(1)
    assert launches > 0 and steps(1e-3)[1] == known


def test_build_and_info(folder):
    def command(name, **variables):
        code = "import runpy; runpy.run_module('foreach_backend', run_name='__main__')"
        return python(code, name, **{"FOREACH_BACKEND_CACHE_DIR": str(folder.parent), **variables}).stdout

    assert command("build").count(": on") == 5
    shown = command("info", CXX="/bin/false", FOREACH_BACKEND_CACHE_DIR=str(folder / "empty"))
    assert "no working C++ compiler" in shown and "runtime: not built" in shown


def test_the_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path))
    path, _ = cache.fetch("entry", write("code"))
    assert stat.S_IMODE(path.parent.stat().st_mode) == (0o700 if os.getuid() else 0o755)
    path.parent.chmod(0o777)
    with pytest.raises(BuildError, match="other users"):
        cache.fetch("entry", write("code"))


def test_a_cache_path_that_is_a_file_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(BuildError, match="FOREACH_BACKEND_CACHE_DIR"):
        cache.fetch("entry", write("code"))
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(tmp_path, monkeypatch, code):
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(code, "no locks")))
    (live := tmp_path / f"user-{os.getuid()}/building-other~x").mkdir(parents=True, mode=0o700)
    live.parent.chmod(0o700)
    assert [cache.fetch("entry", write("code"))[1] for _ in range(2)] == [True, False] and live.exists()


def test_a_refused_cache_is_named_before_the_missing_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_CACHE_DIR", str(tmp_path))
    (tmp_path / "user-0").mkdir()
    (tmp_path / "user-0").chmod(0o775)
    (tmp_path / "user-0/entry").touch()
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    monkeypatch.setattr(cache, "_own_folder", lambda: tmp_path)
    with pytest.raises(BuildError, match=r"^the filled cache in .* other users can write.*no compiler"):
        cache.fetch("entry", mock.Mock(side_effect=BuildError("no compiler")))


@pytest.mark.parametrize("script", ["kill -9 $$", "echo fatal error: Killed signal terminated program cc1plus; exit 1"])
def test_a_compiler_that_is_killed(tmp_path, script):
    with pytest.raises(BuildError, match=r"was killed.*MAX_JOBS=1"):
        toolchain.run(["sh", "-c", script], tmp_path)


def test_the_runtime_s_build_obeys_max_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    with mock.patch.object(toolchain, "run", side_effect=BuildError) as run, pytest.raises(BuildError):
        runtime_build.build(tmp_path)
    assert "-j1" in run.call_args.args[0]


def test_without_a_compiler_there_is_one_warning_and_right_results(tmp_path):
    compiled = "print(torch.compile(lambda ps: [p + 1 for p in ps], backend='foreach')(ps)[0].tolist())"
    done = python(STEP * 2 + compiled, FOREACH_BACKEND_CACHE_DIR=str(tmp_path), CXX="no-such-compiler")
    assert done.stdout.splitlines() == ["-3.0 0 0", "-3.0 0 0", "[-2.0, -2.0, -2.0]"]
    assert done.stderr.count("install g++ or clang++") == 1


@pytest.mark.parametrize(
    ("edited", "rebuilt"),
    [
        ("speculate/recording.cpp", [True, False]),
        ("schedule/waves.cpp", [False, True]),
        ("core/number.h", [True, True]),
    ],
)
def test_an_edit_rebuilds_only_the_units_that_include_it(tmp_path, edited, rebuilt):
    shutil.copytree(toolchain.SOURCES, tmp_path / "csrc")

    def units(name):
        return [runtime_build._write_unit(tmp_path / f"{name}-{x[0]}", x) for x in runtime_build._UNITS]

    before = units("before")
    with (tmp_path / "csrc/runtime" / edited).open("a") as file:
        file.write("// An edit.\n")
    with mock.patch.object(reasons, "ALONE", reasons.ALONE._replace(text="reworded")):
        assert [old != new for old, new in zip(before, units("after"))] == rebuilt
