"""Quick checks that torch behaves as this package assumes. Each raises if it does not. None builds a kernel."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from . import aten


def _require(condition: object, assumption: str) -> None:
    if not condition:
        raise AssertionError(f"it is not so that {assumption}")


def recording(block: AbstractContextManager[None], is_recording: Callable[[], bool]) -> None:
    from torch._inductor.output_code import CompiledFxGraph

    def entering(context: AbstractContextManager[Any]) -> None:
        with context:
            pass

    def inside_compiled_code() -> None:
        _require(not is_recording(), "a compiled function's call is seen")

    leaf = torch.ones((), requires_grad=True)
    loss = leaf * 2
    readers: dict[str, Callable[[torch.Tensor], object]] = {
        "item": torch.Tensor.item,
        "tolist": torch.Tensor.tolist,
        "data_ptr": torch.Tensor.data_ptr,
        "a storage": torch.Tensor.untyped_storage,
        "DLPack": torch.Tensor.__dlpack__,
        "an op that cannot wait": torch.Tensor.nonzero,
        "a backward pass": lambda x: loss.backward(),
        "a dispatch mode": lambda x: entering(aten.DispatchMode()),
        "a compiled function": lambda x: torch._dynamo.run(inside_compiled_code)(),
    }
    for name, read in readers.items():
        x = torch.zeros(1, dtype=torch.float32)
        cell = ctypes.c_float.from_address(x.data_ptr())
        with block:
            entering(torch.inference_mode())
            x.sub_(-1)
            _require(cell.value == 0 and x._version == 1, "an op in a block reaches the recorder, and no other kernel")
            read(x)
            _require(cell.value == 1, f"{name} runs the pending work")
            _require(is_recording() and (leaf * 2).requires_grad, f"recording goes on above autograd after {name}")
    outside = str(torch._C._dispatch_tls_local_include_set())
    with block:
        _require(str(torch._C._dispatch_tls_local_include_set()) == outside, "Python does not see the recorder's key")
    _require(hasattr(CompiledFxGraph.__call__, "__wrapped__"), "Inductor's calls are seen")
    _require(not aten.dynamo_is_watching(), "Dynamo is idle on a new thread")
    _signatures()


def _signatures() -> None:
    with torch.device("meta"), aten.plain_pytorch():
        _require(torch.ones(()).is_cpu, "modes can be turned off")
        operands = [torch.ones(2, dtype=torch.float16), torch.ones((), dtype=torch.float64), 2]
        _require(aten.promoted_dtype(operands) == torch.float16, "type promotion can be asked for")
    _require(aten.schema(torch.ops.aten.add_.Tensor).is_mutable, "operators show their schemas")


def _graph(function: Callable[..., Any], *inputs: Any, like: object = None) -> torch.fx.GraphModule:
    """What Dynamo would give the backend `like`."""
    graphs = []

    def capture(module: torch.fx.GraphModule, _: object) -> Any:
        graphs.append(module)
        return module.forward

    capture.__wrapped__ = like  # type: ignore[attr-defined]
    with aten.plain_pytorch(), torch._C._EnableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        torch.compile(function, backend=capture, dynamic=False)(*inputs)
    _require(len(graphs) == 1, "Dynamo traces a small function whole")
    return graphs[0]


def _ones(count: int) -> list[torch.Tensor]:
    with aten.plain_pytorch(), torch.inference_mode(False):
        return [torch.ones(4, dtype=torch.float32) for _ in range(count)]


def graphs() -> None:
    from . import fx

    def function(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return torch.mul(x.data[1:], other[1:])

    module = _graph(function, *_ones(2))
    values = fx.example_values(module, None)
    x, other = (values[node] for node in module.graph.find_nodes(op="placeholder"))
    nodes = {node.target: node for node in reversed(module.graph.nodes)}
    view = values[nodes[operator.getitem]]
    _require(fx.is_ordinary(x) and fx.symbolic(view.storage_offset()) == 1, "fake tensors give sizes and offsets")
    is_view = aten.storage_key(view) == aten.storage_key(x) != aten.storage_key(other)
    _require(is_view, "fake tensors show which are views")
    _require({fx.GET_DATA, fx.SET_GRAD_ENABLED} <= nodes.keys(), "Dynamo spells `.data` and `no_grad` as it did")
    _require(fx.builtin_name(torch.mul) == fx.builtin_name(torch.ops.aten.mul.Tensor) == "mul", "ops can be named")
    _signatures()


def whole_ops(backend: object) -> None:
    def function(x: torch.Tensor, y: torch.Tensor, rate: Any) -> torch.Tensor:
        x.add_(y, alpha=0.3).addcmul_(y, y, value=0.3).addcdiv_(y, y, value=0.3).sub_(y, alpha=rate)
        torch._foreach_lerp_([x], [y], 0.3)
        return torch.addcdiv(x, y, y, value=0.3)

    x, y, rates = _ones(3)
    module = _graph(function, x, y, rates[0], like=backend)
    calls = [node.target for node in module.graph.nodes if node.op.startswith("call_")]
    wanted = ["add_", "addcmul_", "addcdiv_", "sub_", torch._foreach_lerp_, torch.addcdiv]
    _require(calls == wanted, "Dynamo leaves these ops whole")


def gradients() -> None:
    from . import autograd

    seen = []

    class Watching(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return a + b

        @staticmethod
        def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
            seen.append([autograd.keeps_graph(), *(autograd.wants_gradient(x) for x, _ in context.next_functions)])
            return gradient, gradient

    a, b = _ones(2)
    with aten.plain_pytorch(), torch.inference_mode(False), torch.enable_grad():
        loss = Watching.apply(a.requires_grad_(), b.requires_grad_()).sum()
        torch.autograd.grad(loss, a, retain_graph=True)
        loss.backward()
        _require(seen == [[True, True, False], [False, True, True]], "the engine tells what a backward pass needs")
        with torch.autograd.graph.saved_tensors_hooks(id, abs):
            _require(autograd.saved_tensor_hooks() == (id, abs), "saved-tensor hooks can be read")
