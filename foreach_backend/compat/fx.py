"""What the pass needs: fake tensors, symbols, and the nodes that Dynamo writes."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch._refs
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

SET_GRAD_ENABLED = torch._C._set_grad_enabled
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
LOG_USAGE = torch._C._log_api_usage_once  # traced wherever a module is constructed
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
# What Dynamo writes for `float`, `max`, `math.sqrt` and the like of a number that changes between calls.
SYMBOLIC_MATH = (
    *(torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_sum, torch.sym_ite),
    *(function for name, function in vars(torch).items() if name.startswith("_sym_")),
)
_NAMESPACES = (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._fft, torch._C._special)  # type: ignore[attr-defined]


def example_values(module: GraphModule, inputs: Sequence[Any] | None) -> dict[Node, Any]:
    """Each node's value as fake tensors and symbols, where it is known."""
    nodes = list(module.graph.nodes)
    for key in ("example_value", "val"):
        if any(key in node.meta for node in nodes if node.op.startswith("call_")):
            return {node: node.meta[key] for node in nodes if key in node.meta}
    if inputs is None:
        if any(node.op.startswith("call_") for node in nodes):
            raise ValueError("this graph does not record its tensors' types, so fuse_graph needs example_inputs")
        return {}
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)

    def fake(value: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)
        return mode.from_tensor(value) if is_real else value

    class Faking(Interpreter):
        def fetch_attr(self, target: str) -> Any:
            value = super().fetch_attr(target)
            if isinstance(value, torch.nn.Module):
                state = (*value.parameters(), *value.buffers())
                return copy.deepcopy(value, {id(tensor): fake(tensor) for tensor in state})
            return fake(value)

    interpreter = Faking(module, garbage_collect_values=False)
    with mode, torch.set_grad_enabled(torch.is_grad_enabled()):
        interpreter.run(*map(fake, inputs))
    return dict(interpreter.env)


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves = [value] if isinstance(value, torch.Tensor) else tree_leaves(value)
    return [x for x in leaves if isinstance(x, torch.Tensor)]


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Stands for a dense tensor that is no wrapper."""
    dense = type(tensor) is FakeTensor and tensor.layout is torch.strided and not tensor.is_nested
    return dense and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def symbolic(size: Any) -> Hashable:
    """An int, or a symbol that can be compared without adding one of Dynamo's guards."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def hint(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def builtin_name(target: Any) -> str | None:
    """The name of one of torch's native functions, or of an ATen operator."""
    if target is torch._refs.tensor:  # Dynamo's `torch.tensor` of a number that changes
        return "tensor"
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    name = getattr(target, "__name__", "")
    if isinstance(target, torch._ops.OpOverloadPacket):
        return name if target._qualified_op_name.startswith(("aten::", "foreach_backend::")) else None
    return name if any(getattr(space, name, None) is target for space in _NAMESPACES) else None


def is_mutable_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def is_scalar_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.overload_name == "Scalar"


def holds_a_python_number(placeholder: Node) -> bool:
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))
