"""What fused gradients need to know of autograd's engine, and of tracing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

Hook = Callable[[Any], Any]


def saved_tensor_hooks() -> tuple[Hook, Hook] | None:
    """The pair that autograd would pack and unpack a tensor with now."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def keeps_graph() -> bool:
    """In a backward pass: whether it was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def wants_gradient(node: Any) -> bool:
    """In a backward pass: whether a gradient for this node would be used."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # it refuses a leaf whose gradient `torch.autograd.grad` returns
        return True


def trace(function: Callable[..., Any], examples: Sequence[Any]) -> GraphModule:
    """The ATen calls that `function` makes on a Dynamo graph's fake inputs."""
    with next(x.fake_mode for x in examples if isinstance(x, FakeTensor)), enable_python_dispatcher():
        # A float comes as a tensor that remembers its symbol, which `detach` would lose.
        leaves = [x.detach().requires_grad_() if isinstance(x, FakeTensor) and x.requires_grad else x for x in examples]
        return make_fx(function, _error_on_data_dependent_ops=False)(*leaves)


def without_memory() -> FakeTensorMode:
    """Inside, tensors have sizes, strides and autograd history, but no elements."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def without_autocast() -> AbstractContextManager[None]:
    """For every type of device."""
    return torch._C._DisableAutocast()  # type: ignore[return-value]
