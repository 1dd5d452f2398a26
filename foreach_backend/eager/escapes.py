"""The functions of torch, most of them private, that reach memory or streams without the dispatcher."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Iterator
from enum import IntEnum
from operator import attrgetter

import torch

from ..errors import BuildError


class Guard(IntEnum):
    """What must run before the function does. Mirrored in csrc/runtime/eager/guards.h."""

    TENSOR = 0  # the work on its tensor
    EXPORT = 1  # the same, and that tensor's later ops are not deferred
    EVERYTHING = 2
    COMPILED_CALL = 3  # everything, and nothing is recorded until the compiled function returns
    RESTORES_KEYS = 4  # nothing, but the function may switch the recorder's dispatch key off
    ENTERS_MODE = 5  # everything, unless it is DTensor that enters one


# Paths under torch._C.
_ALWAYS_THERE = {
    Guard.TENSOR: "TensorBase.tolist TensorBase.numpy TensorBase.data_ptr TensorBase.untyped_storage",
    Guard.EXPORT: "_to_dlpack _to_dlpack_versioned",
    Guard.EVERYTHING: """
        TensorBase.apply_ TensorBase.map_ TensorBase.map2_ Generator.set_state
        _set_default_dtype _set_default_tensor_type set_flush_denormal
        PyTorchFileWriter.write_record ScriptFunction.__call__ ScriptMethod.__call__
        Stream.synchronize Stream.query Stream.wait_event Stream.wait_stream Stream.record_event
        Event.record Event.wait
    """,
    Guard.ENTERS_MODE: "_push_on_torch_dispatch_stack _set_dispatch_mode",
    Guard.COMPILED_CALL: "_dynamo.eval_frame.set_skip_guard_eval_unsafe",
    Guard.RESTORES_KEYS: """
        _dynamo.eval_frame.set_eval_frame _InferenceMode.__exit__ _PreserveDispatchKeyGuard.__exit__
        _ForceDispatchKeyGuard.__enter__ _ForceDispatchKeyGuard.__exit__
    """,
}
# These depend on the version of torch, or on its build.
_MAYBE_THERE = {
    Guard.TENSOR: "TensorBase.const_data_ptr",
    Guard.EVERYTHING: """
        _accelerator_synchronizeDevice _cuda_synchronize _cuda_sleep
        _CudaStreamBase.synchronize _CudaStreamBase.query _CudaEventBase.record _CudaEventBase.wait
        _CUDAGraph.capture_begin _CUDAGraph.capture_end _CUDAGraph.replay
        _acceleratorGraph.capture_begin _acceleratorGraph.capture_end _acceleratorGraph.replay
        _cuda_beginAllocateToPool _cuda_beginAllocateCurrentThreadToPool _cuda_beginAllocateCurrentStreamToPool
        _cuda_endAllocateToPool _pickle_save ScriptFunction.save ScriptFunction.save_to_buffer ScriptModule.save
        ScriptModule.save_to_buffer ScriptModule._save_for_mobile ScriptModule._save_to_buffer_for_mobile
        ScriptModuleSerializer.serialize _distributed_c10d._verify_params_across_processes
        _distributed_c10d._broadcast_coalesced _distributed_c10d.Reducer.__init__
        _distributed_c10d.Reducer._rebuild_buckets _distributed_c10d.Reducer._push_all_rebuilt_params
        _distributed_c10d.Reducer.prepare_for_backward _distributed_c10d.Reducer._delay_all_reduce
    """,
}
_STORAGE_METADATA = ("nbytes", "size", "element_size", "resizable", "is_shared", "_weak_ref")


def guarded_functions() -> Iterator[tuple[object, int]]:
    yield type(torch.autograd.Variable._execution_engine).run_backward, Guard.EVERYTHING
    for guard, paths in _ALWAYS_THERE.items():
        yield from ((_native(path), guard) for path in paths.split())
    for guard, paths in _MAYBE_THERE.items():
        for path in paths.split():
            with contextlib.suppress(AttributeError):
                if not isinstance(attrgetter(path)(torch._C), type):  # a CPU build has dummy classes in their place
                    yield _native(path), guard
    for name, method in vars(torch._C.StorageBase).items():
        if isinstance(method, types.MethodDescriptorType) and name not in _STORAGE_METADATA:
            yield method, Guard.EVERYTHING


def _native(path: str) -> object:
    """Profilers and test helpers put Python wrappers in place of some of these, and keep the original at hand."""
    try:
        function = inspect.unwrap(attrgetter(path)(torch._C))
    except AttributeError:
        raise BuildError(f"fuse() does not support torch {torch.__version__}, which has no torch._C.{path}") from None
    if not inspect.isfunction(function):
        return function
    seen = inspect.getclosurevars(function)
    for value in (*seen.nonlocals.values(), *seen.globals.values()):
        if inspect.isroutine(value) and not inspect.isfunction(value) and value.__name__ == path.rpartition(".")[2]:
            return value
    raise BuildError(f"fuse() cannot guard torch._C.{path}, which {function.__module__} has replaced")
