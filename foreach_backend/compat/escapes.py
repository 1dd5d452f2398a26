"""The functions of torch, most of them private, that reach memory or streams without the dispatcher."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Iterator
from enum import IntEnum
from operator import attrgetter

import torch
from torch.torch_version import TorchVersion


class Escape(IntEnum):
    """What must run before the function does."""

    TENSOR = 0  # the work on its tensor
    EXPORT = 1  # the same, and that tensor's later ops are not deferred
    EVERYTHING = 2
    COMPILED_CALL = 3  # everything, and nothing is recorded until the compiled function returns
    RESTORES_KEYS = 4  # nothing, but the function may switch the recorder's dispatch key off
    ENTERS_MODE = 5  # everything, unless it is DTensor that enters one
    LISTS_KEYS = 6  # nothing, but the recorder's key is left out: higher-order ops have no kernel for it
    SETS_PRECISION = 7  # nothing, since a recorded product keeps the precision of its call


# Patterns under torch._C. Each must match, so that a renamed function is noticed.
_IN_EVERY_BUILD = {
    Escape.TENSOR: "TensorBase.tolist TensorBase.numpy TensorBase.untyped_storage _data_address _to_dlpack*",
    Escape.EXPORT: "TensorBase.*data_ptr",  # `__cuda_array_interface__` asks for `data_ptr`
    Escape.ENTERS_MODE: "_push_on_torch_dispatch_stack _set_dispatch_mode",
    Escape.COMPILED_CALL: "_dynamo.eval_frame.set_skip_guard_eval_unsafe",
    Escape.SETS_PRECISION: "_set_float32_matmul_precision _set_fp32_precision_setter _set_cublas_allow_tf32",
    Escape.LISTS_KEYS: "_dispatch_tls_local_include_set",
    Escape.RESTORES_KEYS: """
        _dynamo.eval_frame.set_eval_frame _InferenceMode.__exit__ _PreserveDispatchKeyGuard.__exit__
        _ForceDispatchKeyGuard.__enter__ _ForceDispatchKeyGuard.__exit__
    """,
    Escape.EVERYTHING: """
        _ImperativeEngine.run_backward StorageBase.[!_]* StorageBase._[!_]* _unsafe_reset_storage
        TensorBase.apply_ TensorBase.map_ TensorBase.map2_ Generator.set_state Generator.__setstate__
        _set_default_dtype _set_default_tensor_type set_flush_denormal _accelerator_synchronizeDevice
        Stream.synchronize Stream.query Stream.wait_* Stream.record_event Event.record Event.wait
        _aoti.AOTIModel*.*run _aoti.AOTIModel*.*_constant_buffer* _aoti.AOTIModel*.load_constants _aoti.unsafe_alloc_*
        PyTorchFileWriter.write_record _pickle_save _save_* Script[FM]*.*save* ScriptModuleSerializer.serialize
        ScriptClass*.__call__ ScriptObject.__[gs]etitem__ ScriptObject.__[gs]etattr__ ScriptObject.__contains__
        Script[FM]*.__call__ LiteScriptModule.forward LiteScriptModule.run_method StaticModule.__call__
        Graph._export_onnx _set_cublas_allow_[!t]*
        _set_blas_preferred_backend _set_mkldnn_enabled _set_deterministic_algorithms
    """,
}
_WITH_CUDA = """
    _cuda_synchronize _cuda_sleep _CudaStreamBase.synchronize _CudaStreamBase.query _CudaEventBase.record
    _CudaEventBase.wait _CUDAGraph.[!_]* _cuda_*Allocate*ToPool _cuda_jiterator_* _broadcast* _scatter* _gather*
    _StaticCudaLauncher._launch_kernel
"""
# A process group's backend, unlike the group, does not go through the dispatcher.
_IN_C10D = """
    Backend.all* Backend._all* Backend.broadcast Backend.reduce* Backend._reduce* Backend.gather Backend.scatter
    Backend.send Backend.recv* Backend.barrier _SymmetricMemory.barrier _SymmetricMemory.*_signal
    Reducer.__init__ Reducer.*rebuil* Reducer.prepare_for_backward Reducer._delay_all_reduce
    _verify_params_across_processes _broadcast_coalesced
"""


def _escapes() -> Iterator[tuple[Escape, str]]:
    yield from _IN_EVERY_BUILD.items()
    cuda, distributed = torch.backends.cuda.is_built(), torch.distributed.is_available()
    nccl = cuda and distributed and torch.distributed.is_nccl_available()
    release = TorchVersion(".".join(torch.__version__.split(".")[:2]))
    optional = {
        _WITH_CUDA: cuda,
        "_CUDAGreenContext.*_context": cuda and release < "2.14",  # later ones record an event, which has a hook
        "_gds_*_storage": inspect.isbuiltin(getattr(torch._C, "_gds_register_buffer", None)),  # or it is a stub
        "_nccl_all_* _nccl_broadcast _nccl_reduce* _distributed_c10d._hash_tensors": nccl,
        "_acceleratorGraph.[!_]*": hasattr(torch.accelerator, "Graph"),
        " ".join(f"_distributed_c10d.{name}" for name in _IN_C10D.split()): distributed,
        "_distributed_rpc._invoke_*": distributed and hasattr(torch._C, "_rpc_init"),
    }
    yield from ((Escape.EVERYTHING, patterns) for patterns, built in optional.items() if built)


_STORAGE_METADATA = {f"StorageBase.{x}" for x in "nbytes size element_size resizable is_shared _weak_ref".split()}


def hooked_functions() -> Iterator[tuple[object, int]]:
    for kind, patterns in _escapes():
        for pattern in patterns.split():
            if not (paths := list(_matches(torch._C, pattern))):
                raise LookupError(f"torch._C has no {pattern}")
            yield from ((_native(path), kind) for path in paths if path not in _STORAGE_METADATA)


def to_numpy() -> object:
    return _native("TensorBase.numpy")


def dlpack_functions() -> list[object]:
    return [_native(path) for path in _matches(torch._C, "_to_dlpack*")]


def dlpack_tables() -> list[object]:
    """Capsules of the C functions that other libraries export a tensor with."""
    makers = [getattr(torch._C, name) for name in _matches(torch._C, "*_dlpack_exchange_api")]
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__") and not makers:
        raise LookupError("torch._C has no _dlpack_exchange_api")
    return [make() for make in makers]


def code_that_counts_devices() -> object:
    """It calls NVML by ctypes, and under a setting that Lightning makes, each stock optimizer's step runs it."""
    return getattr(getattr(torch.cuda, "_raw_device_count_nvml", None), "__code__", None)


def _matches(owner: object, pattern: str) -> Iterator[str]:
    first, _, rest = pattern.partition(".")
    for name in fnmatch.filter(vars(owner), first):
        value = getattr(owner, name)
        if rest:
            yield from (f"{name}.{path}" for path in _matches(value, rest))
        elif inspect.isroutine(value) and not inspect.isgetsetdescriptor(value):
            yield name


def _native(path: str) -> object:
    """Profilers and test helpers put Python wrappers in place of some of these, and keep the original at hand."""
    function = inspect.unwrap(attrgetter(path)(torch._C))
    if not inspect.isfunction(function):
        return function
    seen = inspect.getclosurevars(function)
    for value in (*seen.nonlocals.values(), *seen.globals.values()):
        if inspect.isroutine(value) and not inspect.isfunction(value) and value.__name__ == path.rpartition(".")[2]:
            return value
    raise LookupError(f"{function.__module__} has replaced torch._C.{path}")
