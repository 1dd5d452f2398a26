"""Every op in the op table against eager, in every dtype."""

import pytest
import torch
from support import DTYPES, check, fused, lists, tensors
from support.op_cases import CASES, legal_cases, operands, run_chained

import foreach_backend as fb
from foreach_backend.ops import OPS, ShapeRule, lookup

COMPLEX_ULPS = 4


def mismatches(case, got, want, inputs):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    wrong = (got != want) & ~(got.isnan() & want.isnan())
    if case.defined:
        wrong &= case.defined(*inputs)
    ulps = COMPLEX_ULPS if inputs[0].is_complex() else case.ulps
    if ulps and (want.is_floating_point() or want.is_complex()):
        wide = torch.promote_types(want.dtype, torch.float64)
        info = torch.finfo(want.dtype)
        scale = want.to(wide).abs()
        if case.scale:
            scale = case.scale(*(x.to(wide) for x in inputs)).abs()
            wrong &= ~(scale > info.max) & ~scale.isnan()  # an FMA does not overflow on the way
        wrong &= ~(
            (got.to(wide) - want.to(wide)).abs() <= ulps * info.eps * scale.clamp_min(info.tiny).nan_to_num(0, 0)
        )
    return [(*(x[at].item() for x in inputs), got[at].item(), want[at].item()) for at in wrong.nonzero()[:3, 0]]


def compare_all(way, dtype, device):
    cases = list(legal_cases(dtype, device))
    members = [operands(dtype, device, count) for count in (512, 263)]
    with fb.explain() as report:
        results = fused(way, run_chained)(cases, members)
    expected = run_chained(cases, members)
    runs = [(case, inputs) for inputs in members for case in cases]
    wrong = [
        (case.name, CASES.index(case), found)
        for (case, inputs), got, want in zip(runs, results, expected, strict=True)
        if (found := mismatches(case, got, want, inputs))
    ]
    assert not wrong, "\n".join(map(str, wrong))
    assert report.fused_ops >= 2 * len(runs) and report.unfused_ops == 0, str(report)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_matches_eager(dtype, device):
    compare_all("eager", dtype, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_every_op_matches_eager_when_compiled(dtype, device):
    compare_all("compile", dtype, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.complex64], ids=str)
def test_every_op_matches_eager_on_the_cuda_path(dtype, double):
    compare_all("eager", dtype, "cpu")


def test_every_elementwise_op_has_a_case():
    assert {
        op_def
        for op_def in OPS.values()
        if op_def.shape is ShapeRule.BROADCAST and not op_def.name.startswith("random_")
    } == {lookup(case.name).op_def for case in CASES}


def test_every_elementwise_foreach_op_is_in_the_table():
    names = {name for name in dir(torch) if name.startswith("_foreach_")} - {"_foreach_mm"}
    assert {name for name in names if lookup(name) is None} == set()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_round_every_float_as_eager_does(dtype, device):
    def make():
        patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
        halfway = (patterns[:-1] + (patterns[1:] - patterns[:-1]) / 2).view(torch.int32)
        return [[(halfway + step).view(torch.float32).to(device) for step in (-1, 0, 1)] + [patterns.to(device)]]

    check("eager", lambda xs: [(x.to(dtype), x.to(dtype).float()) for x in xs], make)


def test_mixed_dtypes_promote_as_eager_does(way, device):
    pairs = [(torch.uint8, torch.int8), (torch.int64, torch.float16), (torch.bfloat16, torch.float16)]
    pairs += [(torch.bool, torch.float32), (torch.bfloat16, torch.float64)]

    def make():
        return [[(*tensors([(37,)], device, a), *tensors([(37,), ()], device, b)) for a, b in pairs for _ in range(2)]]

    check(way, lambda rows: [(a + b, a * s, s + a, a / b, a < s) for a, b, s in rows], make, launches=len(pairs))


def test_stochastic_rounding_through_a_dtype_view(way, any_device):
    def loop(targets, sources, noises):
        for target, source, noise in zip(targets, sources, noises):
            bits = noise + source.mul(0.5).view(torch.int32)
            target.copy_(bits.bitwise_and_(-65536).view(torch.float32))

    def make():
        noises = [torch.randint_like(x, 1 << 16, dtype=torch.int32) for x in tensors(device=any_device)]
        return tensors(device=any_device, dtype=torch.bfloat16), tensors(device=any_device), noises

    check(way, loop, make)


def test_complex_parameters_through_view_as_real(way, device):
    def loop(ps, gs):
        for p, g in zip(ps, gs):
            torch.view_as_real(p).mul_(0.5).add_(torch.view_as_real(g))

    check(way, loop, lists(2, device=device, dtype=torch.complex64))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.int().add_(0.5),
        lambda x: x.bool() - x.bool(),
        lambda x: x.int() // 0,
        lambda x: x.int() % x.int().zero_(),
        lambda x: x.int() ** -1,
        lambda x: x.half().clamp(max=1e10),
        lambda x: x.char().fill_(1000),
        lambda x: x[:1].expand(5).add_(1),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[:1].add_(x),
        lambda x: x[:0].max(),
        lambda x: torch.add(x.int(), x.int(), alpha=0.5),
        lambda x: torch._foreach_add_([x, x], [x]),
    ],
)
def test_what_eager_refuses_still_raises(way, call):
    with pytest.raises(RuntimeError):
        call(torch.ones(5))
    with pytest.raises(RuntimeError):
        fused(way, lambda xs: [call(x) for x in xs])([torch.ones(5), torch.ones(5)])


def test_a_nan_with_every_bit_set_survives_bfloat16(device):
    number = torch.tensor(2**63 - 1).view(torch.float64).item()

    def make():
        nans = [torch.full((40,), 2**31 - 1, dtype=torch.int32, device=device).view(torch.float32) for _ in range(2)]
        return tensors([(40,)] * 2, device, torch.bfloat16), nans

    check(
        "eager",
        lambda xs, nans: [(x * number, (x * nan).bfloat16(), -x.log()) for x, nan in zip(xs, nans)],
        make,
        exact=False,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_"])
def test_each_overload_rounds_its_number_as_eager_does(way, name, dtype):
    foreach, scalar = getattr(torch, f"_foreach_{name}"), getattr(torch.ops.aten, name).Scalar

    def loop(alike, listed, whole, lone, called, plain):
        results = [foreach(alike, 1.1726), foreach(listed, [0.9, 3.3]), foreach(whole, 2051)]
        results += [[scalar(x, 0.9) for x in called], [getattr(x, name)(0.9) for x in plain]]
        return results, foreach(lone, [torch.tensor(0.9), torch.tensor(0.3)])

    check(way, loop, lists(6, [(256,), (512,)], dtype=dtype), launches=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_strided_operand_rounds_as_eager_s_dense_one(way, dtype):
    """ATen's scalar loop, which strided operands take on the CPU, rounds the product as well."""
    ps, gs = lists(2, [(64, 64)] * 2, dtype=dtype)()
    strided = [p.add(g.t(), alpha=0.3) for p, g in zip(ps, gs)]
    dense = [p.add(g.t().contiguous(), alpha=0.3) for p, g in zip(ps, gs)]
    with fb.explain() as report:
        got = fused(way, lambda: [p.add(g.t(), alpha=0.3) for p, g in zip(ps, gs)])()
    assert report.launches == 1 and all(map(torch.equal, got, dense))
    for x, y, p, g in zip(got, strided, ps, gs):
        assert ((x - y).abs() <= 2 * torch.finfo(dtype).eps * torch.maximum(p.abs(), g.t().abs() * 0.3)).all()
