"""Memory that another process, NumPy or a second storage can see, and mapped files that nothing else can."""

import multiprocessing

import pytest
import safetensors
import safetensors.torch
import torch
from support import assert_same, check, python, tensors

import foreach_backend as fb


def halve(ps):
    for p in ps:
        p.data.mul_(0.5)


def _answer(shared, connection):
    while connection.recv():
        connection.send(shared[0].item())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["file_descriptor", "file_system", "a shared mapping"])
def test_another_process_sees_each_write(how, tmp_path):
    if how == "a shared mapping":
        shared = list(torch.from_file(str(tmp_path / "file"), shared=True, size=32).view(8, 4))
    else:
        earlier = torch.multiprocessing.get_sharing_strategy()
        torch.multiprocessing.set_sharing_strategy(how)
        shared = [torch.zeros(4).share_memory_() for _ in range(8)]
        torch.multiprocessing.set_sharing_strategy(earlier)
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_answer, args=(shared[0], theirs), daemon=True)
    child.start()
    seen, private = [], tensors()
    with fb.explain() as report, fb.fuse():
        for _ in range(2):
            torch._foreach_add_(shared, 1)
            [x.add_(1) for x in shared + private]
            ours.send(True)
            seen.append(ours.recv())
    ours.send(False), child.join()
    assert seen == [2, 4] and report.fused_ops == 2 * len(private)


def loaded(how, path):
    torch.manual_seed(0)
    named = {f"{at}": x for at, x in enumerate(tensors())}
    if how == "safetensors":
        safetensors.torch.save_file(named, path)
        return safetensors.torch.load_file(path)
    torch.save(named, path)
    return torch.load(path, mmap=how == "mmap")


@pytest.fixture(params=["safetensors", "mmap", "read"])
def load(request, tmp_path):
    paths = (tmp_path / str(number) for number in range(9))
    return lambda: dict(sorted(loaded(request.param, next(paths)).items()))


def test_loaded_weights_fuse(load):
    check("eager", lambda ps, _: halve(ps), lambda: ([*map(torch.nn.Parameter, (named := load()).values())], named))


def test_loaded_weights_that_numpy_sees_are_not_deferred(load):
    ps = list(load().values())
    array, want = ps[0].numpy(), ps[0] / 2
    with fb.explain() as report, fb.fuse():
        halve(ps)
        assert array.tolist() == want.tolist()
    assert report.fused_ops == len(ps) - 1


@pytest.mark.parametrize("freeze", ["", "gc.freeze()"])
def test_an_array_from_before_the_first_block(freeze, tmp_path):
    code = f"""
import gc, sys, torch, foreach_backend as fb
torch.save([torch.ones(2) for _ in range(4)], sys.argv[1])
ps = torch.load(sys.argv[1], mmap=True)
array = ps[0].numpy()
{freeze}
with fb.explain() as report, fb.fuse():
    for p in ps:
        p.mul_(2)
    print(array[0], end=" ")
print(report.fused_ops)
"""
    assert python(code, tmp_path / "file").stdout == "2.0 3\n"


def test_two_tensors_on_the_same_mapped_bytes(tmp_path):
    def run(wrap, path):
        loaded("safetensors", path)
        with safetensors.safe_open(path, "pt") as file:
            ps, twins = ([file.get_tensor(name) for name in file.keys()] for _ in range(2))
        loop = lambda: [(p.mul_(0.5), twin + p, twin.add_(1), p * 2) for p, twin in zip(ps, twins)]
        return wrap(loop)(), wrap(lambda: torch._foreach_add_(ps + twins, 1))()

    assert_same(run(fb.fuse, tmp_path / "fused"), run(lambda loop: loop, tmp_path / "plain"))
