"""The rules that keep the source easy to follow."""

import ast
import graphlib
import importlib.util
import re

import pytest
from support import ROOT

MODULES = {
    ".".join([*package, *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
    for folder, package in (("foreach_backend", []), ("passes", ["foreach_backend"]))
    for path in (ROOT / folder).rglob("*.py")
}
RUNTIME = sorted(path for path in (ROOT / "csrc/runtime").rglob("*") if path.suffix in (".h", ".cpp"))


def imports(path, package=None):
    """The modules that it names, also inside functions, and as `from package import module`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base for alias in node.names)


def assert_no_cycle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph) > 50


def test_no_import_cycle():
    package_of = lambda name, path: name if path.stem == "__init__" else name.rpartition(".")[0]
    assert_no_cycle({name: set(imports(path, package_of(name, path))) for name, path in MODULES.items()})


def test_no_python_folder_imports_a_higher_one():
    # From the lowest up. A compiled graph falls back on a block, so the recorder's half lies below the passes.
    layers = """
        config policy reasons errors compat ir ops watch jit diagnostics backends plan
        frontends.eager passes frontends comparison api commands __main__
    """.split()

    def height(name):
        inside = [x for x in layers if f"{name}.".startswith(f"foreach_backend.{x}.")]
        assert inside or name == "foreach_backend", f"{name} is in no layer"
        return layers.index(max(inside, key=len)) if inside else len(layers)

    upward = [
        (name, imported)
        for name, path in MODULES.items()
        for imported in imports(path, name if path.stem == "__init__" else name.rpartition(".")[0])
        if imported.startswith("foreach_backend") and height(imported) > height(name)
    ]
    assert upward == []


def test_no_include_cycle():
    name_of = lambda path: str(path.relative_to(ROOT / "csrc/runtime"))
    assert_no_cycle({name_of(path): re.findall(r'#include "(.*)"', path.read_text()) for path in RUNTIME})


def test_only_a_back_end_knows_cuda():
    asks = re.compile(r"""is_cuda|kCUDA|torch\.cuda|Key::\w*CUDA|driver::|["']cuda["']""")
    # The two tables of back ends, and the names in torch that hooks are put on.
    allowed = ("/cuda/", "backends/__init__.py", "core/backend.h", "compat/escapes.py")
    files = [path for path in (*MODULES.values(), *RUNTIME) if not any(part in str(path) for part in allowed)]
    assert [(path.name, found[0]) for path in files for found in asks.finditer(path.read_text())] == []


def test_tests_import_neither_each_other_nor_benchmarks():
    barred = {path.stem for path in (*ROOT.glob("benchmarks/*.py"), *ROOT.glob("tests/**/test_*.py"))}
    found = {(path.name, name) for path in ROOT.glob("tests/**/*.py") for name in imports(path, "support.cuda_double")}
    assert [(file, name) for file, name in found if name.split(".")[0] in {*barred, "benchmarks"}] == []


@pytest.mark.parametrize("table", ["policy", "reasons"])
def test_each_threshold_and_reason_is_used(table):
    source = "".join(path.read_text() for path in (*MODULES.values(), *RUNTIME))
    names = re.findall(r"^([A-Z_]+) =", MODULES[f"foreach_backend.{table}"].read_text(), re.MULTILINE)
    native = lambda name: f"{table}::k{name.title().replace('_', '')}"
    assert [name for name in names if not re.search(rf"({table}(\.| import .*){name}|{native(name)})\b", source)] == []


def test_the_architecture_page_names_files_that_exist():
    files = [str(path) for path in (*MODULES.values(), *ROOT.glob("csrc/**/*.*"), *ROOT.glob("tests/**/*.*"))]
    named = re.findall(r"`([\w/]+\.(?:py|h|cpp))`", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_no_runtime_folder_includes_a_higher_one():
    layers = """
        core launch graph ops trace schedule record watch intercept
        speculate/rows speculate/ir speculate/passes speculate/audit speculate/run speculate/recorder speculate module
    """.split()
    height = lambda name: max((len(x), layers.index(x)) for x in layers if name.startswith(f"{x}/"))[1]
    upward = [
        (name, included)
        for path in RUNTIME
        for included in re.findall(r'#include "(\w+/.*)"', path.read_text())
        if height(included) > height(name := str(path.relative_to(ROOT / "csrc/runtime")))
    ]
    assert upward == []


@pytest.mark.parametrize("folder", ["speculate", "watch", "frontends"])
def test_each_file_says_what_it_is_for(folder):
    files = [path for path in (*RUNTIME, *MODULES.values()) if folder in path.relative_to(ROOT).parts]
    assert files and [path.name for path in files if not path.read_text().startswith(("// ", '"""'))] == []
