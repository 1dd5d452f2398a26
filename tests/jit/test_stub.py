"""The stub that mypy reads describes the module that is built."""

import ast

from support import ROOT

from foreach_backend.jit import runtime


def declared(node):
    """The public names in the body of a module or a class."""
    found = {x.name: x for x in node.body if isinstance(x, (ast.ClassDef, ast.FunctionDef))}
    found |= {x.target.id: x for x in node.body if isinstance(x, ast.AnnAssign)}
    return {name: x for name, x in found.items() if not name.startswith("_")}


def bound(owner):
    return {name for name in vars(owner) if not name.startswith("_")}


def test_the_stub_and_the_runtime_have_the_same_names():
    native, names = runtime.load(), declared(ast.parse((ROOT / "foreach_backend/jit/native.pyi").read_text()))
    names |= declared(names.pop("Runtime"))
    classes = {name: x for name, x in names.items() if isinstance(x, ast.ClassDef)}
    assert set(names) == bound(native)
    assert {name: set(declared(x)) for name, x in classes.items()} == {x: bound(getattr(native, x)) for x in classes}
