"""Inductor: as a backend, and as code that reads raw memory and can be called without Dynamo."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULE = "torch._inductor.output_code"
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def compile_graph(module: Any, example_inputs: Any, backend: str = "inductor") -> Any:
    """From inside a Dynamo backend, on the graph that it was given."""
    from torch._dynamo import lookup_backend
    from torch._inductor import config

    # Inductor's own draws move the generator in another way, which would change every later number of a loop.
    with config.patch(fallback_random=True):
        return lookup_backend(backend)(module, example_inputs)


def compile_piece(module: Any, backend: str = "inductor") -> Any:
    """The same for a part of that graph, on the fake tensors and symbols that Dynamo traced it with."""
    from torch._guards import TracingContext

    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    context = TracingContext.get()
    outer = context.fake_mode
    context.fake_mode = next((x.fake_mode for x in examples if hasattr(x, "fake_mode")), outer)
    try:
        return compile_graph(module, examples, backend)
    finally:
        context.fake_mode = outer


def wrap_compiled_calls(decorator: Decorator) -> None:
    """Now if Inductor is loaded, and otherwise as it loads: importing it takes seconds."""
    if module := sys.modules.get(MODULE):
        _wrap(module, decorator)
    else:
        sys.meta_path.insert(0, _OnImport(decorator))


def _wrap(module: ModuleType, decorator: Decorator) -> None:
    for kind in (module.CompiledFxGraph, module.CompiledAOTI):
        kind.__call__ = functools.wraps(kind.__call__)(decorator(kind.__call__))


class _OnImport:
    def __init__(self, decorator: Decorator) -> None:
        self.decorator = decorator

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap(module, self.decorator)

        spec.loader.exec_module = execute_and_wrap
        return spec
