"""Rows of different shapes share a record, until the code asks for something that differs among them."""

import warnings

import pytest
import torch
from support import Each, assert_same, fell_back, independent, row_by_row, whole_numbers, with_gradients
from support.exactness import SAME_KERNELS, WHOLE_NUMBERS

import foreach_backend as fb

MATRICES = [(2 + i, 20 + i % 5) for i in range(12)]
ANY = [*MATRICES, (7,), (1,), (3, 1), (1, 3), (4, 4), (2, 1, 3), (2, 3, 1, 1)]


def outcome(each, function, shapes, device="cpu", lists=1):
    torch.manual_seed(0)
    columns = [whole_numbers(shapes, device) for _ in range(lists)]
    return each(function, *columns), columns


def calls_of(capsys, function, shapes, exact=WHOLE_NUMBERS, **options):
    """Checks the map against the plain loop, and gives how often it has called the function."""
    want = outcome(row_by_row, function, shapes, **options)
    with fb.explain() as report:
        got = outcome(fb.foreach_map, lambda *row: print(end=".") or function(*row), shapes, **options)
    assert_same(got, want, exact)
    assert not fell_back(report), str(report)
    return len(capsys.readouterr().out)


SHAPELESS = {
    "elementwise": lambda x, y: x.mul_(2).add_(y * y),
    "a new tensor": lambda x, y: torch.zeros_like(x).add_(y.data) + x.detach().double(),
    "a whole reduction": lambda x, y: (x - x.amax()) * y.sum(),
    "a foreach call": lambda x, y: torch._foreach_add_([x], [y], alpha=2) and None,
    "a number": lambda x, y: (x * y.amax().item(), y.amin().item()),
    "contiguity": lambda x, y: x.contiguous() + y if x.is_contiguous() else None,
}


@pytest.mark.parametrize("name", SHAPELESS)
def test_one_call_serves_all_shapes_and_ranks(capsys, any_device, name):
    assert calls_of(capsys, SHAPELESS[name], ANY, device=any_device, lists=2) == 1


BY_RANK = {
    "a rank": lambda x, y: x * x.dim(),
    "rows": lambda x, y: x - y.sum(1, keepdim=True),
    "rows and columns": lambda x, y: x.sum(1).unsqueeze(1) * y.amax(0),
    "a dot product": lambda x, y: torch.dot(x.flatten(), y.view(-1)),
    "a view that is given": lambda x, y: x.reshape(-1).add_(1).view_as(y),
    "a transpose": lambda x, y: x.t() * 2 + y.T,
}


@pytest.mark.parametrize("name", BY_RANK)
def test_one_more_call_serves_all_matrices(capsys, any_device, name):
    assert calls_of(capsys, BY_RANK[name], MATRICES, device=any_device, lists=2) == 2
    calls_of(capsys, BY_RANK[name], [*MATRICES, (4, 4), (5, 5), (3, 1), (6, 1), (1, 3), (1, 1)], lists=2)


def assign(x):
    x[:5] = 0


def rebind(x):
    total = x.sum()
    total.data = x
    return total.numel()


def catch_an_error(x):
    try:
        return x.view(1)
    except RuntimeError as error:
        return str(error)


THREE = torch.ones(3)
SIZE_READS = {
    "shape": lambda x: x.shape,
    "length": len,
    "of a result": lambda x: (x * 2).size(0),
    "of data": lambda x: x.data.numel(),
    "of a view": lambda x: x.view(-1).stride(),
    "a loop": lambda x: sum(1 for _ in x),
    "a slice that the stand-in fits": assign,
    "a split": lambda x: len(x.split(4)),
    "another tensor's data": rebind,
    "a factory": lambda x: torch.empty_like(x).zero_(),
    "a size as a number": lambda x: x.view(3, -1) if x.numel() % 3 == 0 else x,
    "a comparison": lambda x: x.is_same_size(THREE),
    "an op": lambda x: torch.ops.aten.numel(x),
    "a view with sizes of its own": lambda x: (x * 2).as_strided((3,), (1,)),
    "an error": catch_an_error,
    "a draw": torch.randn_like,
}


@pytest.mark.parametrize("name", SIZE_READS)
def test_each_row_gets_its_own_size(capsys, name):
    calls_of(capsys, SIZE_READS[name], [(3,), (6,), (9,), (4, 2), (3, 5)] * 2)


def test_nothing_that_a_tensor_tells_is_a_stand_in():
    def attempt(name, x):
        found = getattr(x, name)
        return found() if callable(found) else found

    shapes, checked = [(2, 4), (6, 2), (8,), (1, 1)], 0
    for name in (x for x in dir(torch.Tensor) if not x.startswith("_") and "ptr" not in x and "storage" not in x):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                want = [attempt(name, torch.ones(shape)) for shape in shapes]
        except Exception:
            continue
        if isinstance(want[0], (int, tuple, list)) and "tensor" not in repr(want):
            assert fb.foreach_map(lambda x, name=name: attempt(name, x), list(map(torch.ones, shapes))) == want, name
            checked += 1
    assert checked > 30


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.add_(THREE), [(3,), (3,), (4,), (3,)]),
        (lambda x: x.add_(x.amax()), [(3,), (4,), (0,), (5,)]),
        (lambda x: x.add_(1).add_(x.sum(1)), [(2, 2), (3, 3), (2, 3), (4, 4)]),
        (lambda x: x.add_(1).item(), [(1,), (1, 1), (2,), (1,)]),
        (lambda x: x.add_(1).sum(1), [(2, 3), (3, 2), (3,), (4, 2)]),
    ],
    ids=["a shared tensor", "an empty one", "a square", "one element", "a rank"],
)
def test_sizes_that_do_not_fit_raise_at_their_row(function, shapes):
    def run(each):
        xs = list(map(torch.ones, shapes))
        with pytest.raises((RuntimeError, IndexError)):
            each(function, xs)
        return xs

    assert_same(run(fb.foreach_map), run(row_by_row), SAME_KERNELS)


def test_channels_last(capsys):
    def run(each):
        torch.manual_seed(0)
        shapes = [(2 + i, 30 + i, 40, 40) for i in range(6)] + [(2 + i, 20, 1, 1) for i in range(6)]
        xs = [x.to(memory_format=torch.channels_last) for x in whole_numbers(shapes, "cpu")]
        return each(lambda x: print(end=".") or x * 2 + x, xs), len(capsys.readouterr().out)

    (got, calls), (want, _) = run(fb.foreach_map), run(row_by_row)
    assert_same(got, want)
    assert calls == 2


def test_stand_ins_that_multiply_beyond_32_bits():
    xs = [torch.ones(1, 3, 4, 5, 6, 7), torch.ones(1, 4, 3, 5, 6, 7)]
    outer = fb.foreach_map(lambda x: x.flatten().unsqueeze(1) * x.flatten().unsqueeze(0), xs)
    assert [x.untyped_storage().nbytes() for x in outer] == [4 * 2520**2] * 2


def test_rows_of_which_only_some_have_long_slices(capsys):
    calls_of(capsys, lambda x: x - x.amax(1, keepdim=True), [(2, 5), (3, 40_000), (4, 6)])


def test_overlapping_rows_of_different_sizes():
    def run(each):
        flat = torch.zeros(400)
        rows = [flat[20 * i : 20 * i + 4 + i] for i in range(16)] + [flat[312:319]]
        return each(lambda x: x.mul_(2).add_(1) is None, rows), flat

    assert_same(run(fb.foreach_map), run(row_by_row))


def test_temporaries_keep_to_the_allowance_by_their_real_sizes(monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "1")
    function, shapes = lambda x: x.copy_((y := x.double().remainder(7)) - y.amax()), [(20_000 + i,) for i in range(24)]
    with fb.explain() as report:
        got = outcome(fb.foreach_map, function, shapes)
    assert_same(got, outcome(row_by_row, function, shapes))
    assert report.launches and not fell_back(report), str(report)


def test_a_step_that_reads_a_size_only_for_its_state_shares_a_record_afterwards(capsys):
    def update(self, p):
        print(end=".")
        if not self.state[p]:
            self.state[p]["m"] = torch.zeros(p.shape)
        p.sub_(self.state[p]["m"].add_(p.grad))

    def run(wrap):
        optimizer = wrap(Each(ps := with_gradients(ANY * 3), update))
        for _ in range(4):
            capsys.readouterr()
            optimizer.step()
        return ps, len(capsys.readouterr().out)

    (got, calls), (want, _) = run(independent), run(lambda x: x)
    assert_same(got, want)
    assert calls == 2
