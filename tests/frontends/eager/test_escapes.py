"""Inside `fuse()`, every way to read or rebind a tensor sees what eager would."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, check, lists, tensors

import foreach_backend as fb
from foreach_backend.compat import escapes


def saved(tensor, **options):
    buffer = io.BytesIO()
    torch.save(tensor, buffer, **options)
    buffer.seek(0)
    return torch.load(buffer)


READERS = {
    "item": lambda t: t[0].item(),
    "bool": lambda t: bool(t[0] > 0),
    "index": lambda t: list(range(99))[t[0].abs().long()],
    "tolist": torch.Tensor.tolist,
    "numpy": lambda t: t.numpy().tolist(),
    "asarray": lambda t: np.asarray(t).tolist(),
    "repr": repr,
    "format": lambda t: f"{t[1]:.4f}",
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "save": saved,
    "old save": lambda t: saved(t, _use_new_zipfile_serialization=False),
    "deepcopy": copy.deepcopy,
    "dlpack": lambda t: np.from_dlpack(t).tolist(),
    "to_dlpack": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)).tolist(),
    "data_ptr": lambda t: ctypes.c_float.from_address(t.data_ptr()).value,
    "storage": lambda t: t.untyped_storage().tolist(),
    "tensor": lambda t: torch.tensor([t[0], t[1]]),
    "view": lambda t: t.view(-1, 1).expand(-1, 2).tolist(),
    "apply_": lambda t: t.apply_(lambda x: x * 2).tolist(),
    "shared": lambda t: t.share_memory_().tolist(),
    "sparse": lambda t: t.to_sparse().to_dense(),
    "conjugate": lambda t: t.to(torch.complex64).conj().resolve_conj(),
    "lazy clone": lambda t: (t._lazy_clone(), t.add_(1))[0],
    "split": lambda t: [part.tolist() for part in torch.arange(9).tensor_split(t.abs().long()[:1])],
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_reads_see_pending_work(read):
    def loop(ps):
        return [read(x) for x in [p.mul_(0.5) for p in ps]], [read(x) for x in [p * 0.5 for p in ps]]

    assert check("eager", loop, lists(1, [(3,), (5,), (4,)]), launches=None, unfused=None).launches > 0


def rebind_data(p, e):
    p.data = e


REBINDERS = {
    "data": rebind_data,
    "set_": lambda p, e: p.set_(e),
    "resize_": lambda p, e: p.resize_(40)[2:].fill_(1),
    "swap": torch.utils.swap_tensors,
    "unsqueeze_": lambda p, e: p.unsqueeze_(0),
    "storage copy": lambda p, e: p.untyped_storage().copy_(e.untyped_storage()),
    "setitem": lambda p, e: p.__setitem__(torch.tensor([0]), 7.0),
}


@pytest.mark.parametrize("rebind", REBINDERS.values(), ids=REBINDERS)
def test_rebinding_between_writes(rebind):
    def loop(ps, es):
        earlier = [p.data.mul_(0.5) for p in ps]
        for p, e in zip(ps, [e * 0.5 for e in es]):
            rebind(p, e)
        return earlier, [p.mul_(0.5) for p in ps]

    assert check("eager", loop, lists(2, [(3,), (5,)]), launches=None, unfused=None).launches > 0


def test_a_storage_taken_earlier_is_current():
    ps = tensors([(3,), (5,)])
    storage, want = ps[0].untyped_storage(), (ps[0] * 0.5).untyped_storage().tolist()
    with fb.fuse():
        for p in ps:
            p.mul_(0.5)
        assert storage.tolist() == want
        for p in ps:
            p.mul_(0.5)
        storage.resize_(0)


@pytest.mark.parametrize("made_by", ["numpy", "from_numpy", "dlpack inside"])
def test_memory_shared_with_numpy(made_by):
    def loop(ps, arrays):
        arrays = arrays or [np.from_dlpack(p) for p in ps]
        seen = []
        for p, array in zip(ps, arrays):
            doubled = p * 2
            p.add_(1)
            seen += [doubled, array.tolist()]
            if array.flags.writeable:
                array[0] = 9
        return seen

    def run(wrap):
        ps = [torch.ones(4), torch.ones(5)]
        arrays = [p.numpy() for p in ps] if made_by != "dlpack inside" else None
        ps = [torch.from_numpy(array) for array in arrays] if made_by == "from_numpy" else ps
        return wrap(loop)(ps, arrays), ps

    assert_same(run(fb.fuse()), run(lambda loop: loop))


def test_a_second_storage_on_the_same_memory():
    def loop(ps, twins):
        return [(p.mul_(0.5), twin.clone(), twin.add_(1))[1] for p, twin in zip(ps, twins)]

    def make():
        ps = tensors()
        return ps, [torch.from_dlpack(p) for p in ps]

    check("eager", loop, make, launches=None, unfused=None)


def test_loaded_tensors_fuse():
    check("eager", lambda ps: [p.mul_(0.5) for p in ps], lambda: [saved(tensors())])


def test_a_loaded_tensor_that_numpy_sees_is_not_deferred():
    ps = saved([torch.ones(2), torch.ones(2)])
    array = ps[0].numpy()
    with fb.fuse():
        ps[0].mul_(2)
        assert array[0] == 2


def test_flush_is_the_remedy_for_raw_access_and_none_crashes():
    ps = [torch.ones(4), torch.ones(4)]
    cell = ctypes.c_float.from_address(ps[0].data_ptr())
    with fb.fuse():
        for p in ps:
            p.mul_(0.5)
        assert cell.value == 1
        fb.flush()
        assert cell.value == 0.5


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_saves_current_weights():
    module, file = torch.jit.script(torch.nn.Linear(2, 1)), io.BytesIO()
    with fb.fuse():
        for p in module.parameters():
            p.fill_(7)
        torch.jit.save(module, file)
    assert torch.jit.load(io.BytesIO(file.getvalue())).weight.tolist() == [[7, 7]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_views_of_nested_tensors():
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(1, 4)])
    with fb.fuse():
        assert [piece.size(-1) for piece in nested.chunk(2, -1)] == [2, 2]


def test_an_address_taken_inside_a_block_stays_current():
    """As CuPy and Numba take one, through `__cuda_array_interface__`."""
    ps = [torch.ones(4) for _ in range(4)]
    with fb.explain() as report, fb.fuse():
        cell = ctypes.c_float.from_address(ps[0].data_ptr())
        for p in ps:
            p.mul_(3)
        assert cell.value == 3
    assert report.fused_ops == 3


@pytest.mark.parametrize(("slot", "owning"), [(3, True), (5, False)])
def test_dlpack_s_c_exchange(slot, owning):
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
        torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"
    )
    table, out = (ctypes.c_void_p * 7).from_address(address), (ctypes.c_void_p * 8)()
    before, ps = list(table), [torch.ones(4), torch.ones(4)]
    with fb.fuse():
        results = [p * 3 for p in ps]
        assert ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(table[slot])(results[0], out) == 0
        cell = ctypes.c_float.from_address((ctypes.c_void_p * 5).from_address(out[0])[4] if owning else out[0])
        assert cell.value == 3
        for x in results:
            x.add_(1)
        assert cell.value == 4 or not owning
    assert list(table) == before


def test_a_torch_function_reads_another_tensor():
    class Peeking(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return ps[0].sum().item()

    ps, peeking = [torch.ones(2), torch.ones(2)], torch.ones(1).as_subclass(Peeking)
    with fb.fuse():
        for p in ps:
            p.mul_(3)
        assert peeking.tolist() == 6


def test_a_process_group_s_backend_called_directly(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)
    ps, gathered = [torch.ones(2), torch.ones(2)], torch.zeros(2)
    with fb.fuse():
        results = [p * 3 for p in ps]
        backend.allgather([[gathered]], results[:1]).wait()
    assert gathered.tolist() == [3, 3]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no CUDA bindings")
def test_cuda_s_bindings_are_hooked():
    names = {function.__name__ for function, _ in escapes.hooked_functions()}
    assert {name for name in dir(torch._C._CUDAGraph) if "capture" in name} <= names
    assert {"_cuda_jiterator_compile_and_launch_kernel", "_nccl_all_reduce", "boxed_run"} <= names
