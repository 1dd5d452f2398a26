"""A torch that has changed under us turns a feature off, loudly, and gives right values."""

import re
import shutil
from pathlib import Path

import pytest
from support import python

import foreach_backend as fb
from foreach_backend import config

STEPS = """
import warnings, foreach_backend as fb
ps = [torch.ones(3), torch.ones(5)]
step = lambda: [p.add_(p, alpha=2) for p in ps]
with warnings.catch_warnings(record=True) as caught, fb.explain() as report:
    warnings.simplefilter("always")
    try:
        for _ in range(2):
            WRAP(step)()
    except RuntimeError as error:
        print("raised", str(error).replace(chr(10), " "))
print(ps[1][0].item(), report.launches)
for warning in caught:
    "foreach_backend" in str(warning.message) and print(warning.message)
"""
EAGER, COMPILED = "fb.fuse()", "torch.compile(backend='foreach')"


def run(change, wrap, **variables):
    return python(f"import torch\n{change}\n{STEPS.replace('WRAP', wrap)}", **variables).stdout.splitlines()


@pytest.fixture
def unprobed(tmp_path):
    """A copy of the cache without the results of probes."""
    with fb.fuse():
        pass
    shutil.copytree(config.cache_dir(), tmp_path / "cache", ignore=_not_needed)
    return str(tmp_path / "cache")


def _not_needed(folder, names):
    runtime = Path(fb.jit.runtime.load().__file__).name
    return [name for name in names if not name.startswith(("user-", runtime))]


def test_a_renamed_function_turns_fuse_off():
    values, warning = run("del torch._C._aoti.AOTIModelPackageLoader.load_constants", EAGER)
    assert values == "9.0 0" and "fuse() is off" in warning and "load_constants" in warning


def test_a_function_that_behaves_otherwise_turns_fuse_off(unprobed):
    change = "import torch._dynamo.eval_frame as frames; frames.set_skip_guard_eval_unsafe = lambda value: False"
    values, warning = run(change, EAGER, FOREACH_BACKEND_CACHE_DIR=unprobed)
    assert values == "9.0 0" and "fuse() is off" in warning and "a compiled function" in warning
    assert not list(Path(unprobed).glob("*/probe-*.sum"))


def test_a_patch_that_dynamo_ignores_is_named_and_the_rest_still_fuses(unprobed):
    change = "import foreach_backend.compat.dynamo as patch; patch.keep_ops_whole = lambda backend: None"
    values, warning = run(change, COMPILED, FOREACH_BACKEND_CACHE_DIR=unprobed)
    assert values == "9.0 2" and "keeping Dynamo from splitting ops is off" in warning


def test_a_missing_name_turns_the_pass_off():
    values, warning = run("import torch._dynamo; del torch._C._autograd._get_data_attr", COMPILED)
    assert values == "9.0 0" and "the torch.compile pass is off" in warning


@pytest.mark.parametrize(
    ("change", "variables", "cause"),
    [("del torch._C._pickle_save", {}, "_pickle_save"), ("", {"CXX": "no-such-compiler"}, "C++ compiler")],
)
def test_strict_mode_raises(change, variables, cause, unprobed):
    variables = variables and {**variables, "FOREACH_BACKEND_CACHE_DIR": unprobed + "-empty"}
    error, values = run(change, EAGER, FOREACH_BACKEND_STRICT="1", **variables)
    assert cause in error and "FOREACH_BACKEND_STRICT" in error and values == "1.0 0"


def test_private_api_is_used_in_one_package():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z](?!oreach_)|\._(schema|version|cdata)\b(?<!self\._version)")
    root = Path(fb.__file__).parent
    files = {*root.rglob("*.py"), *(root / "passes").rglob("*.py")} - set((root / "compat").glob("*.py"))
    assert [(file.name, found[0]) for file in files for found in private.finditer(file.read_text())] == []


@pytest.mark.parametrize("name", ["add_.Tensor", "sub_.Tensor"])
def test_a_user_s_kernel_fails_no_probe(name, unprobed):
    change = f"""
import foreach_backend as fb
with torch.library._scoped_library("aten", "IMPL") as library:
    library.impl("{name}", lambda x, y, alpha=1: x, "CPU")
    fb.foreach_map(torch.neg, [torch.ones(2)] * 2)
"""
    assert run(change, EAGER, FOREACH_BACKEND_CACHE_DIR=unprobed, FOREACH_BACKEND_STRICT="1") == ["9.0 2"]
