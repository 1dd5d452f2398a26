"""A kernel that the user has registered over one of ATen's runs as it would without us."""

import contextlib

import pytest
import torch
from support import assert_same, check, fell_back, has_reason, lists, op_cases, reduction_cases, with_gradients

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.frontends.eager import overrides
from foreach_backend.ops import lookup

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@contextlib.contextmanager
def registered(name, kernel, key="CPU"):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, key)
        yield


def loop(ps, gs):
    for p, g in zip(ps, gs):
        p.addcmul_(g, g)
    for p, g in zip(ps, gs):
        p.add_(g)
    return [p * 2 for p in ps]


def subtracts(x, y, *, alpha=1):
    return x.sub_(y)


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU", "Autograd"])
def test_it_is_called_and_the_rest_fuses(way, key):
    check(way, loop, lists(2))
    with registered("add_.Tensor", subtracts, key):
        report = check(way, loop, lists(2), launches=2, unfused=6)
    assert has_reason(report, reasons.OVERRIDDEN, "add")
    check(way, loop, lists(2))


def test_a_file_whose_path_is_much_like_torch_s():
    register = compile('Library("aten", "IMPL")', "/src/pytorch/torch/csrc/ops.py", "eval")
    library = eval(register, {"Library": torch.library.Library})
    library.impl("add_.Tensor", subtracts, "CPU")
    try:
        check("eager", loop, lists(2), launches=2, unfused=6)
    finally:
        library._destroy()


def test_a_graph_that_was_compiled_earlier():
    compiled = torch.compile(loop, backend="foreach")
    run = lambda step: step([torch.ones(2), torch.ones(3)], [torch.ones(2), torch.ones(3)])
    before = run(compiled)
    with registered("add_.Tensor", subtracts):
        assert_same(run(compiled), run(loop))
    assert_same(run(compiled), before)


@pytest.mark.parametrize(
    ("name", "kernel", "call"),
    [
        ("add_.Tensor", subtracts, torch._foreach_add_),
        ("pow.Tensor_Scalar", lambda x, exponent: x.neg(), lambda ps, gs: [p.square() for p in ps]),
        ("mm", lambda a, b: a.neg(), lambda ps, gs: [p @ g for p, g in zip(ps, gs)]),
        ("bmm", lambda a, b: a.neg(), lambda ps, gs: [p @ g for p, g in zip(ps, gs)]),
    ],
)
def test_a_call_that_reaches_it_through_another_op(name, kernel, call):
    with registered(name, kernel):
        check("eager", call, lists(2, [(3, 3)] * 6), launches=0, unfused=None)


def test_one_that_is_registered_and_removed_in_the_block():
    def step(ps, gs):
        ps[0].add_(gs[0])
        with registered("add_.Tensor", subtracts):
            loop(ps, gs)
        return loop(ps, gs)

    assert check("eager", step, lists(2), launches=None, unfused=None).launches


@pytest.mark.parametrize(("name", "is_reached"), [("add_.Tensor", True), ("sin", False)])
def test_a_stock_optimizer(name, is_reached):
    def train(wrap):
        wrap(torch.optim.SGD(ps := with_gradients(), lr=0.5)).step()
        return ps

    with registered(name, subtracts), fb.explain() as report:
        assert_same(train(fb.fuse), train(lambda optimizer: optimizer))
    assert has_reason(report, reasons.OVERRIDDEN) == is_reached and report.launches == (not is_reached)


def test_numbers_stay_lazy_beside_an_unrelated_one():
    """Every call then goes through the dispatcher, which wraps what `item` gives."""
    function, xs = lambda x: (x.amax().item(), (x > 0).sum().item() + 1), lists(1, [(5,)] * 4)()[0]
    with registered("sin", torch.clone), fb.explain() as report:
        assert fb.foreach_map(function, xs) == list(map(function, xs))
    assert report.launches and not fell_back(report)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_table_s_ops_call_only_building_blocks():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for dtype in (torch.float32, torch.int32):
            list(op_cases.legal_cases(dtype, "cpu"))
        reduction_cases.reduce_all([torch.ones(4)])
    family = lambda event: overrides.family_of(event.name.removeprefix("aten::"))
    calls = {
        (family(event), family(callee))
        for event in profile.events()
        if lookup(event.name.removeprefix("aten::"))
        for callee in event.cpu_children
    }
    known = set(map(overrides.family_of, overrides.BUILDING_BLOCKS))
    assert len(calls) > 50 and {call for call in calls if call[1] not in (call[0], *known)} == set()
