"""Ops without a kernel are recorded too, and run between launches."""

import copy
import warnings

import pytest
import torch
from support import assert_same, check, fell_back, lists, row_by_row, tensors
from support.exactness import SAME_KERNELS
from torch.utils._pytree import tree_map_only

import foreach_backend as fb
from foreach_backend.ops import effects, opaque

SHAPES = [(6, 4), (5,), (3, 6)] * 4
EACH = pytest.mark.parametrize("each", [fb.fuse()(row_by_row), fb.foreach_map], ids=["block", "map"])
OPS = {
    "two results": lambda x: torch.mul(*x.cummax(-1)),
    "a part of a result": lambda x: x * (x >= x.flatten().topk(2).values[-1]),
    "a composite": lambda x: x - x.quantile(0.25),
    "a view for a result": lambda x: x.quantile(0.5, dim=0) + x,
    "a list of results": lambda x: torch.unbind_copy(x)[1] + x,
    "a list of operands": lambda x: torch.cat([x[..., None], x[..., None] * 2], -1).amax(-1),
    "in place": lambda x: (x * 1).cumsum_(0),
    "into a given tensor": lambda x: torch.cumsum(x, 0, out=x * 2),
    "a form of a table op": lambda x: x.round(decimals=1),
    "a dtype without a kernel": lambda x: torch.complex(x, x).exp().real,
    "strided": lambda x: x.transpose(0, -1).flip(0).transpose(0, -1),
    "one after another": lambda x: x.roll(1, 0).cumsum(0),
}


@EACH
@pytest.mark.parametrize("name", OPS)
def test_the_work_around_one_batches(name, each, any_device):
    step = lambda p, g: p.sub_(OPS[name](g.mul_(0.5).add_(1)).mul(0.5))
    got, want = (tensors(SHAPES, any_device) for _ in range(2))
    got, want = (got, want), (copy.deepcopy(got), copy.deepcopy(want))
    with fb.explain() as report:
        each(step, *got)
    row_by_row(step, *want)
    assert_same(got, want)
    assert 2 <= report.launches <= 6 and len(SHAPES) <= report.unfused_ops <= 2 * len(SHAPES), str(report)
    assert "early" not in str(report) and not fell_back(report), str(report)


@EACH
def test_results_that_are_kept(each, device):
    xs, function = tensors(SHAPES, device), lambda x: (*(x * 2).cummin(0), x.median())
    with fb.explain() as report:
        assert_same(each(function, xs), row_by_row(function, xs))
    assert (report.launches, report.unfused_ops) == (1, 2 * len(xs)), str(report)


def test_a_call_whose_results_are_dropped_does_not_run(device):
    check("eager", lambda xs: [(x.sort().values.flip(0), x * 2)[1] for x in xs], lists(1, SHAPES, device))


def test_a_call_on_every_tensor_of_the_list_does_not_tie_their_chains(device):
    def loop(xs):
        return torch.cat([(x * 2)[:, None] for x in xs], 1).cummax(1).values

    for count in (40, 50):
        check("eager", loop, lists(1, [(3,)] * count, device), unfused=2)


def test_a_float_may_change_from_call_to_call():
    loop = lambda xs: [(x * 2).renorm(2, 0, 0.1 * at) for at, x in enumerate(xs)]
    check("eager", loop, lists(1, [(4, 3)] * 30), unfused=30)
    with fb.fuse():
        assert torch.ones(3).quantile(0.5) == 1
        with pytest.raises(RuntimeError, match="range"):
            torch.ones(3).quantile(1.5)


@EACH
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.topk(9),
        lambda x: x.cumsum(3),
        lambda x: x.quantile(x.amax()),
        lambda x: torch.linalg.cholesky(x.outer(-x)),
        lambda x: x.take(x.long() + 99),
        lambda x: torch.cumsum(x[1:], 0, out=x[:-1]),
        lambda x: x.to(torch.uint8) % x.mul(0).to(torch.uint8),
    ],
)
def test_an_error_is_raised_at_its_line(call, each):
    def function(x):
        try:
            return call(x.abs_().add_(2))
        except (RuntimeError, IndexError):
            return x.neg_()

    xs = tensors([(5,)] * 4)
    assert_same(each(function, copy.deepcopy(xs)), row_by_row(function, xs), SAME_KERNELS)


def test_a_warning_is_given_at_its_line_and_once():
    x = torch.ones(3)
    with fb.fuse(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for count in (1, 2):
            assert torch.cumsum(x, 0, out=torch.empty(5)).shape == (3,) and len(seen) == count


def test_every_listed_name_is_an_op_that_keeps_to_its_operands():
    for name in opaque.LISTED:
        overloads = [x for x in effects.overloads(name) if not x._schema.is_mutable]
        assert overloads and not any(map(effects.is_random, overloads)), name
        assert not any(map(effects.may_read_to_host, overloads)), name


def is_listed(info):
    return (info.aten_name or info.name.removeprefix("nn.functional.").replace(".", "_")) in opaque.LISTED


def listed_infos():
    pytest.importorskip("expecttest")
    return filter(is_listed, pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db)


def with_odd_values(x):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -1, 1e30], device=x.device)
    return odd[torch.randint(6, x.shape)].to(x.dtype) if x.is_floating_point() else x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_listed_ops_on_torchs_samples(dtype, device):
    """An op that was recorded, and then raised because of its values, would do so at the end of the block."""

    def outcome(info, args, kwargs):
        try:
            return info(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            return str(error)

    never_recorded, count = [], 0
    for info in (info for info in listed_infos() if info.supports_dtype(dtype, device)):
        samples = list(info.sample_inputs(device, dtype))
        calls = [((x.input, *x.args), x.kwargs) for x in samples[:: len(samples) // 8 + 1]]
        if "_mean" not in info.name:  # whether torch's mean of infinities is NaN depends on their order
            calls += tree_map_only(torch.Tensor, with_odd_values, calls)
        waited = False
        for call in calls:
            want = outcome(info, *call)
            with fb.explain() as report, fb.fuse():
                got = outcome(info, *call)
                before = report.unfused_ops + report.launches
            waited |= report.unfused_ops + report.launches > before
            assert_same(got, want, exact=False)
        count += 1
        never_recorded += [info.full_name] * (not waited)
    assert count > 100 and len(never_recorded) <= count // 20, never_recorded
