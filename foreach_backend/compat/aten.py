"""What both ways in need: modes, type promotion and schemas."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DispatchMode = TorchDispatchMode
leaves_of = _pytree.tree_leaves


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Inside, calls make real tensors and no mode, transform or autocast sees them."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._DisablePythonDispatcher(),
        torch.no_grad(),
    ):
        yield


def promoted_dtype(operands: Sequence[Any]) -> torch.dtype:
    """`torch.result_type` for any number of tensors and numbers."""
    from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH)[1]


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def is_dispatched(op: Any) -> bool:
    """False for TorchScript's ops on numbers and lists, which share names with ATen's."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def native_function(name: str, method: bool) -> Any:
    """The C function behind a tensor method or a function of `torch`, if there is one."""
    return vars(torch._C.TensorBase).get(name) if method else getattr(torch._C._VariableFunctions, name, None)


def dynamo_is_watching() -> bool:
    """True in code that a compiled function has called, where any frame may be compiled next."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def dynamo_callback_setter() -> Any:
    return torch._C._dynamo.eval_frame.set_eval_frame


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def tensor_property(name: str) -> Any:
    return vars(torch._C.TensorBase)[name]


def tensor_properties() -> dict[str, Any]:
    """The native properties that tell a proxy from its tensor, and `grad`."""
    names = "grad _grad _base _version _backward_hooks _post_accumulate_grad_hooks grad_dtype _cdata".split()
    return {name: tensor_property(name) for name in names if name in vars(torch._C.TensorBase)}


def operator_types() -> tuple[type, ...]:
    return torch._ops.OperatorBase, torch._ops.OpOverloadPacket


def global_setters() -> list[Any]:
    """The native functions that change one of torch's settings for good, unless a block hooks them anyway."""
    names = "set_num_threads set_anomaly_enabled _set_warnAlways _set_cudnn_enabled _set_cudnn_benchmark"
    names += " _set_cudnn_deterministic _set_cudnn_allow_tf32 _cuda_setStream _cuda_setDevice _accelerator_setStream"
    return [function for name in names.split() if inspect.isbuiltin(function := getattr(torch._C, name, None))]


def has_function_modes() -> bool:
    return torch._C._is_torch_function_mode_enabled()


def dispatch_state(device_types: Iterable[str]) -> object:
    """Compares equal while autocast, inference mode and all other modes stay the same."""
    recorder: Any = torch._C._parse_dispatch_key("TESTING_ONLY_GenericMode")  # a speculation switches it on
    sets = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    keys = (each.remove(recorder) for each in sets)
    casts = map(torch.get_autocast_dtype, device_types)
    return *keys, *casts, torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()


def flatten_trees(tree: Any, rest: Sequence[Any]) -> tuple[list[list[Any]], Callable[[list[Any]], Any]]:
    """The leaves of `tree`, what the other trees have in their places, and what puts new leaves into its structure."""
    leaves, structure = _pytree.tree_flatten(tree)
    return [leaves, *map(structure.flatten_up_to, rest)], structure.unflatten


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for the tensors of one storage, while that lives."""
    return tensor.untyped_storage()._cdata
