"""An array that another library has on a tensor's memory is never stale, whenever it was made."""

import io
import pickle

import numpy as np
import pytest
import torch
from support import python

import foreach_backend as fb


def fused_ops(ps, look=lambda: None):
    with fb.explain() as report, fb.fuse():
        for p in ps:
            p.mul_(3)
        look()
    return report.fused_ops


def test_an_array_holds_its_tensor_back_only_while_it_lives():
    ps, seen = [torch.ones(4) for _ in range(4)], []
    arrays = [np.from_dlpack(ps[0][1:])]
    assert fused_ops(ps, lambda: seen.append(arrays[0][0])) == 3 and seen == [3]
    arrays.clear()
    assert fused_ops(ps) == 4


def test_an_array_that_is_dropped_within_the_block():
    ps = [torch.ones(4) for _ in range(4)]
    with fb.fuse():
        assert np.from_dlpack(ps[0].add_(1))[0] == 2
        assert fused_ops(ps) == 4


def test_a_checkpoint_marks_nothing():
    ps = [torch.ones(4) for _ in range(4)]
    torch.save([ps, [p.data_ptr() for p in ps]], io.BytesIO())
    assert fused_ops(ps) == 4


def test_the_function_is_called_and_pickled_as_before():
    ps = [torch.ones(4) for _ in range(4)]
    capsule = torch.to_dlpack(data=ps[0])
    assert capsule and fused_ops(ps) == 3
    assert pickle.loads(pickle.dumps(torch.to_dlpack)) is torch.to_dlpack


def test_errors_are_torch_s_own():
    with pytest.raises(TypeError):
        torch.to_dlpack(3)
    with pytest.raises((BufferError, RuntimeError)):
        torch.to_dlpack(torch.ones(2).to_sparse())
    assert not hasattr(torch.ones(2), "__cuda_array_interface__")


def test_the_cuda_array_interface_marks_for_good(device):
    ps = [torch.ones(4, device=device) for _ in range(4)]
    has_interface = hasattr(ps[0], "__cuda_array_interface__")
    assert has_interface == (device != "cpu") and [fused_ops(ps), fused_ops(ps)] == [4 - has_interface] * 2


EXPORTS = """
import ctypes, numpy, torch
from torch.utils.dlpack import to_dlpack as imported_earlier
import foreach_backend as fb

class OnACard(torch.Tensor):
    is_cuda = True

def by_the_exchange(x):
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(x.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    address = (ctypes.c_void_p * 4).from_address(table)[3]
    export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(address)
    assert export(x, ctypes.byref(ctypes.c_void_p())) == 0

def export():
    ps = [torch.ones(2) for _ in range(7)]
    held = [numpy.from_dlpack(ps[0]), imported_earlier(ps[1]), by_the_exchange(ps[2])]
    ps[3].as_subclass(OnACard).__cuda_array_interface__
    numpy.from_dlpack(ps[4])
    return ps, held, [ctypes.c_float.from_address(p.data_ptr()) for p in ps]

assert not fb.jit.runtime.loaded()
for ps, held, cells in (export() for _ in range(2)):
    with fb.fuse():
        for p in ps:
            p.mul_(3)
        print(*(int(cell.value) for cell in cells))
"""


def test_each_kind_of_export_before_and_after_the_runtime_is_loaded():
    assert python(EXPORTS).stdout == "3 3 3 3 1 1 1\n" * 2
