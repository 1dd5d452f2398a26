"""Uses of the private API of Dynamo and AOTAutograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def with_gradients(compiler: Compiler, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Splits the graph into a forward and a backward one, and gives each to `compiler`."""
    return aot_autograd(fw_compiler=lambda *graph: make_boxed_func(compiler(*graph)))(module, inputs)


def keep_ops_whole(backend: Compiler) -> None:
    """Dynamo splits a few in-place ops into steps that round differently from eager. Stop that for `backend` alone."""

    def is_ours(tx: Any) -> bool:
        compiler = tx.output.compiler_fn
        while compiler is not None and compiler is not backend:
            compiler = getattr(compiler, "compiler_fn", None) or getattr(compiler, "__wrapped__", None)
        return compiler is backend

    def wrap(handler: Callable[..., Any], target: Any) -> Callable[..., Any]:
        @functools.wraps(handler)
        def handle(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_ours(tx):
                return handler(self, tx, *args, **kwargs)
            scale = args[-1] if target is torch._foreach_lerp_ else kwargs.get("alpha", kwargs.get("value"))
            if not isinstance(scale, TensorVariable):
                return None
            if torch.is_grad_enabled() and scale.requires_grad:
                return handler(self, tx, *args, **kwargs)
            # PyTorch reads this tensor as a number, for which Dynamo would break the graph.
            kind, given = ("call_method", [self, *args]) if isinstance(target, str) else ("call_function", args)
            proxy = tx.output.create_proxy(kind, target, *proxy_args_kwargs(given, kwargs))
            with tx.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
                return wrap_fx_proxy(tx, proxy)

        return handle

    for method in ("add_", "addcmul_", "addcdiv_"):
        if entry := getattr(TensorVariable, "tp_methods", {}).get(method):  # where torch 2.14 looks
            TensorVariable.tp_methods[method] = type(entry)(wrap(entry.handler, method))  # type: ignore[attr-defined]
        elif handler := getattr(TensorVariable, f"method_{method}", None):
            setattr(TensorVariable, f"method_{method}", wrap(handler, method))
    handlers = TorchInGraphFunctionVariable._get_handlers()
    for function in handlers.keys() & {torch._foreach_lerp_, torch.addcdiv, torch.addcmul}:
        handlers[function] = wrap(handlers[function], function)
