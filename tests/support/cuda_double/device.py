"""A `cuda:0` on the driver double, so that every `is_cuda` branch runs. It lasts for the process. See device.cpp."""

import ctypes
import json
import os
import types
import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

from foreach_backend.backends import BACKENDS, cuda

from . import HostTarget, driver, python_library

IS_ON = os.environ.get("TYPED_DEVICE") == "1"


def settings():
    return driver().double_settings().contents


class BlasCall(NamedTuple):
    op: str
    thread: int
    size: list[int]  # of its first factor


def take_blas_calls():
    """The calls that would have reached cuBLAS since this was last called."""
    take = python_library("device.cpp").device_take_blas_log
    take.restype = ctypes.py_object
    lines = (line.removeprefix("aten::").split(";") for line in take().splitlines())
    return [BlasCall(op, int(thread), json.loads(size)) for op, thread, size in lines]


def spans_segments(address, size):
    """True if these bytes do not come from one call of `cudaMalloc`."""
    spans = driver().double_spans_segments
    spans.restype = ctypes.c_bool
    return spans(ctypes.c_void_p(address), ctypes.c_size_t(size))


@contextmanager
def _switched(setter, value):
    setter(value)
    try:
        yield
    finally:
        setter(0)


def padded_blocks():
    """No tensor that is allocated meanwhile touches the next one."""
    return _switched(driver().double_pad_blocks, 512)


def without_free_pages():
    """The driver has no memory left, as when torch's cache holds the card."""
    return _switched(driver().double_refuse_pages, 1)


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def install():
    library, native = driver(), python_library("device.cpp").device_install
    library.double_device_allocator.restype, native.restype = ctypes.c_void_p, ctypes.py_object
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        allocator = ctypes.c_void_p(library.double_device_allocator())
        generator = native(library.double_settings(), allocator, library.double_spans_segments)
    properties = types.SimpleNamespace(
        name="the typed device", major=9, minor=0, multi_processor_count=2, max_threads_per_multi_processor=512
    )
    # Only torch's native calls are replaced, and by native ones. So the watcher sees the same Python as on a card.
    vars(torch._C).update(_cuda_getDeviceCount=(1).__int__, _cuda_getDevice=(0).__int__)
    vars(torch._C).setdefault("_cuda_getCurrentRawStream", partial(int))  # Dynamo imports it, and a CPU build has none
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = partial(getattr, settings(), "capturing")
    vars(torch.cuda).update(_initialized=True, default_generators=(generator,), _cached_device_count=1)
    vars(torch.cuda).update(
        _get_device_properties=[properties].__getitem__,
        _exchange_device=partial(int),
        _maybe_exchange_device=partial(int),
    )
    torch.cuda.synchronize = lambda device=None: torch.accelerator.synchronize()
    # A storage that Python makes by itself would come from the real allocator.
    torch.UntypedStorage.clone = lambda self: _bytes_of(self).clone().untyped_storage()
    # The plain run rounds as the CPU does here. cuda_rules.py has CUDA's own rules.
    host_target = HostTarget(90, large_tables=True)
    vars(BACKENDS["cuda"]).update(rules=BACKENDS["cpu"].rules, target=lambda device: host_target)
    mock.patch.object(cuda, "driver_version", lambda: settings().version).start()
