"""Changes to how Dynamo traces, for this backend alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy

_SPLIT_METHODS = ("add_", "addcmul_", "addcdiv_")


def keep_ops_whole(backend: Callable[..., Any]) -> None:
    """Dynamo splits a few in-place ops into steps that round differently from eager, and breaks the graph where a
    tensor is given for a number. Stop both for `backend`."""

    def is_ours(tx: Any) -> bool:
        compiler = tx.output.compiler_fn
        while compiler is not None and compiler is not backend:
            compiler = getattr(compiler, "compiler_fn", None) or getattr(compiler, "__wrapped__", None)
        return compiler is backend

    def unsplit(handler: Callable[..., Any], target: Any) -> Callable[..., Any]:
        @functools.wraps(handler)
        def handle(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            lerps = target is torch._foreach_lerp_
            scale = args[-1] if lerps and args else _scale(kwargs)
            is_tensor = isinstance(scale, TensorVariable)
            if not is_ours(tx) or (is_tensor and torch.is_grad_enabled() and scale.requires_grad):
                return handler(self, tx, *args, **kwargs)
            if not is_tensor:
                return None
            kind, given = ("call_method", [self, *args]) if isinstance(target, str) else ("call_function", args)
            proxy = tx.output.create_proxy(kind, target, *proxy_args_kwargs(given, kwargs))
            with _reading_numbers(tx):
                return wrap_fx_proxy(tx, proxy)

        return handle

    def unbroken(call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def handle(self: Any, tx: Any, *args: Any, **named: Any) -> Any:
            scale = _scale(named.get("kwargs") or (args[-1] if args and isinstance(args[-1], dict) else {}))
            with _reading_numbers(tx) if isinstance(scale, TensorVariable) and is_ours(tx) else nullcontext():
                return call(self, tx, *args, **named)

        return handle

    for method in _SPLIT_METHODS:
        if entry := getattr(TensorVariable, "tp_methods", {}).get(method):  # where torch 2.14 looks
            TensorVariable.tp_methods[method] = type(entry)(unsplit(entry.handler, method))  # type: ignore[attr-defined]
        elif handler := getattr(TensorVariable, f"method_{method}", None):
            setattr(TensorVariable, f"method_{method}", unsplit(handler, method))
    handlers = TorchInGraphFunctionVariable._get_handlers()
    for function in handlers.keys() & {torch._foreach_lerp_, torch.addcdiv, torch.addcmul}:
        handlers[function] = unsplit(handlers[function], function)
    TensorVariable.call_method = unbroken(TensorVariable.call_method)  # type: ignore[method-assign]
    functions = TorchInGraphFunctionVariable
    functions.call_function = unbroken(functions.call_function)  # type: ignore[method-assign]


def _scale(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("alpha", kwargs.get("value"))


@contextmanager
def _reading_numbers(tx: Any) -> Iterator[None]:
    """Lets an op read a fake tensor as a number. The number stays inside the op, so the graph needs no symbol."""
    mode = tx.fake_mode
    allowed, mode.allow_scalar_outputs = mode.allow_scalar_outputs, True
    try:
        with mode.shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        mode.allow_scalar_outputs = allowed
