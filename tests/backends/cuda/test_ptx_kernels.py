"""NVRTC's PTX for a kernel of each kind, run on the host along each path of a launch. `make test-ptx` runs the rest."""

import math
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import torch
from support import Each, assert_same, check, cuda_double, fused, independent, lists, tensors, whole_numbers
from support.cuda_draws import GRID, Model, drawing_as_on_cuda
from support.cuda_lowering import as_on_cuda, broken_rules
from support.cuda_rules import fma, lerp, number, rounded, wide
from support.exactness import CUDA_RULES, WHOLE_NUMBERS

import foreach_backend as fb
from foreach_backend.backends.cuda.target import CudaTarget
from foreach_backend.ops.random import RandomOp

pytestmark = pytest.mark.skipif(not cuda_double.HAS_NVRTC, reason="only torch's CUDA builds bring NVRTC")
SMALL_TABLE_BYTES = 4096


@pytest.fixture
def gpu():
    """Installs the double for an architecture. For an older driver a kernel has no large table, and builds faster."""
    with ExitStack() as stack:
        yield lambda architecture, version=12000: stack.enter_context(
            cuda_double.installed(version, architecture, runs_ptx=True)
        )


def run_on_cuda(loop, *inputs, launches=1):
    result, report = as_on_cuda(loop, *inputs, host_scalars=False)
    assert (report.launches, report.unfused_ops) == (launches, 0), str(report)
    return result


def check_on_cuda(loop, make_inputs, **options):
    """For a loop that rounds alike on both devices."""
    with cuda_double.rounding_as_on_cuda():
        check("compile", loop, make_inputs, **options)


# The source converts to bfloat16 by an instruction from sm_80 on. For sm_120, NVRTC has another optimiser.
@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [(torch.float32, 90), (torch.float64, 80), (torch.bfloat16, 75), (torch.float16, 120)],
    ids=str,
)
def test_calls_round_as_aten_s_cuda_source_does(gpu, dtype, architecture):
    gpu(architecture)
    assert broken_rules(dtype) == []


def adamw(ps, gs, ms, vs):
    for p, g, m, v in zip(ps, gs, ms, vs):
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        p.mul_(0.99).addcdiv_(m, (v.sqrt() / 0.3).add_(1e-8), value=-0.01)


def adamw_by_the_rules(p, g, m, v):
    m = rounded(lerp(m, g, number(0.1, p)), p)
    v = rounded(fma(number(0.001, p), wide(g) * wide(g), rounded(wide(v) * number(0.999, p), p)), p)
    denominator = rounded(rounded(rounded(v.double().sqrt().float(), p) * number(1 / 0.3, p), p) + number(1e-8, p), p)
    moved = fma(number(-0.01, p), m / denominator, rounded(wide(p) * number(0.99, p), p))
    return [x.to(p.dtype) for x in (moved, g, m, v)]


# The shape of each operand's memory, the part of it that operand k is, and the share of 16-byte accesses.
LAYOUTS = {
    "aligned, in several blocks": ((2059,), lambda x, k: x, (0.99, 1)),
    "misaligned alike": ((603,), lambda x, k: x[3:], (0.95, 1)),
    "shifted": ((1208,), lambda x, k: x[k + 1 : k - 7], (0.75, 0.95)),
    "strided rows": ((9, 48), lambda x, k: x[:, 8:40] if k % 2 else x[:, :32], (1, 1)),
    "strided elements": ((9, 14), lambda x, k: x[:, ::2] if k % 2 else x[:, :7], (0, 0)),
}


@pytest.mark.parametrize(("dtype", "architecture"), [(torch.float32, 120), (torch.bfloat16, 90)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_adamw_on_each_layout(gpu, layout, dtype, architecture):
    driver, (shape, part, (least, most)) = gpu(architecture), LAYOUTS[layout]
    memory = [x.abs() for x in tensors([shape] * 4, dtype=dtype)]
    expected = [x.clone() for x in memory]
    parts, expected_parts = ([part(x, k) for k, x in enumerate(each)] for each in (memory, expected))
    for x, value in zip(expected_parts, adamw_by_the_rules(*(x.flatten() for x in expected_parts))):
        x.copy_(value.view(x.shape))
    run_on_cuda(adamw, *([x] for x in parts))
    assert_same(memory, expected, CUDA_RULES)
    assert least <= driver.wide_bytes / (driver.wide_bytes + driver.narrow_bytes) <= most
    assert driver.last_grid > 1 or "blocks" not in layout


@pytest.mark.parametrize("architecture", [75, 90])
def test_narrow_floats_convert_as_torch_s_do(gpu, architecture):
    gpu(architecture)
    dtypes = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    patterns = torch.arange(-(2**15), 2**15, 7).to(torch.int16)
    values = torch.cat([patterns.view(dtype).float() for dtype in dtypes[:2]])
    ties = values[:-1] + (values[1:] - values[:-1]) / 14  # neighbours lie seven ulps apart
    values = torch.cat([values, ties, torch.tensor([math.inf, -math.inf, 0.0, 65520, 464, 61440])])
    # On a GPU a product that is NaN has all its low bits set, and rounding must not carry them into the sign.
    loop = lambda x: [(y := (x * 1).to(dtype), y.float()) for dtype in dtypes]
    as_floats = lambda pairs: [(y.float(), back) for y, back in pairs]
    assert_same(as_floats(run_on_cuda(loop, values)), as_floats(loop(values)))


def test_whole_reductions_of_one_block_and_of_several(gpu):
    driver, shapes = gpu(90), [(0,), (5,), (1031,), (40_003,)]

    def make():
        xs = whole_numbers(shapes, "cpu")
        return [[*xs, xs[3].clone()[1:], xs[3].clone()[::2]]]

    check_on_cuda(lambda xs: [(x.sum(), (x > 8).any(), x.count_nonzero()) for x in xs], make, exact=WHOLE_NUMBERS)
    assert driver.last_grid > len(shapes) + 2


def test_a_variance_keeps_its_digits_beside_a_large_mean(gpu):
    gpu(80)
    xs = [x + 1e5 for x in tensors([(30, 200), (7, 9001)])]
    loop = lambda xs: [x.var(1) for x in xs]
    want = loop([x.double() for x in xs])
    torch.testing.assert_close(run_on_cuda(loop, xs), want, check_dtype=False, rtol=2e-6, atol=0)


def test_rows_are_reduced_and_used_again(gpu):
    gpu(120)
    loop = lambda xs: [x.sub_(x.amax(1, keepdim=True)) for x in xs]
    check_on_cuda(loop, lists(1, [(96, 32), (7, 5), (3, 2100), (2, 4501)], dtype=torch.float16))


# Only segments can give the last three a second block.
@pytest.mark.parametrize(
    ("dim", "shape", "is_wide", "blocks"),
    [
        (0, (40, 64), True, 2),
        (0, (40, 7), False, 1),
        (0, (4200, 32), True, 2),
        (0, (33_000, 3), False, 2),
        (1, (1, 140_000), True, 2),
    ],
)
def test_columns_and_long_rows(gpu, dim, shape, is_wide, blocks):
    driver = gpu(90)
    check_on_cuda(lambda xs: [x.sum(dim) for x in xs], lambda: [whole_numbers([shape] * 2, "cpu")], exact=WHOLE_NUMBERS)
    assert (driver.widest_access == 16, driver.last_grid) == (is_wide, 2 * blocks)


@pytest.mark.parametrize(("shape", "is_wide"), [((100, 260), True), ((300, 7), False)])
def test_bands(gpu, shape, is_wide):
    driver = gpu(90)
    check_on_cuda(
        lambda xs: [(x.sum(0), x.amax(1)) for x in xs], lambda: [whole_numbers([shape] * 2, "cpu")], exact=WHOLE_NUMBERS
    )
    assert driver.last_grid > 2 and (driver.widest_access == 16) == is_wide


def test_the_large_table_and_an_uploaded_list(gpu):
    """Integers have no rules of rounding, so this takes the way in that is quick for a long list."""
    driver = gpu(90, version=13000)
    check("eager", lambda xs: [x.add_(3) for x in xs], lists(1, [(3,), (9,)] * 100, dtype=torch.int64))
    assert driver.last_parameter_bytes > SMALL_TABLE_BYTES
    driver.launches = 0
    report = check("eager", lambda xs: sum(x * 2 for x in xs), lists(1, [()] * 600, dtype=torch.int64), launches=None)
    assert driver.launches == report.launches + 2  # 601 words take two uploads


def test_indices_and_one_that_is_out_of_range(gpu, capfd):
    driver = gpu(90)

    def loop(ps, gs, targets, sources):
        for p, g, target, source in zip(ps, gs, targets, sources):
            p[target] = g.index_select(0, source) * 2

    def make():
        targets = [torch.tensor([-1, 0, 17, 4, -25, 9, 8, 2]) for _ in range(3)]
        return *lists(2, [(30, 64), (30, 7), (30,)])(), targets, [torch.randint(30, (8,)) for _ in targets]

    check_on_cuda(loop, make)
    assert driver.wide_bytes == 2 * 8 * 64 * 4
    inputs = make()
    driver.spoil_before_launch = inputs[3][0].data_ptr()
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed"):
        run_on_cuda(loop, *inputs)
    assert "`trap`" in capfd.readouterr().err


@pytest.mark.parametrize(("draw", "numbers"), [(RandomOp.UNIFORM, (-0.5, 2)), (RandomOp.NORMAL, (1, 0.25))])
def test_random_numbers(gpu, draw, numbers):
    with drawing_as_on_cuda(gpu(90)) as generator:
        ps, model = [torch.zeros(5), torch.zeros(9 * GRID + 3), torch.zeros(5 * GRID + 1)[1:]], Model()
        run_on_cuda(lambda ps: [draw.fill(p, *numbers, None).mul_(2) for p in ps], ps)
    assert_same(ps, [model.draw(draw, len(p), *numbers) * 2 for p in ps], exact=draw is not RandomOp.NORMAL)
    assert generator.get_offset() == model.offset


def halve(ps):
    return [p.mul_(0.5) for p in ps]


def step_independently(ps):
    independent(Each([torch.nn.Parameter(p) for p in ps], lambda self, p: p.mul_(0.5))).step()


WAYS_IN = {
    "eager": lambda ps: fused("eager", halve)(ps),
    "compile": lambda ps: fused("compile", halve)(ps),
    "map": lambda ps: fb.foreach_map(lambda p: p.mul_(0.5), ps),
    "independent": step_independently,
}


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_an_unknown_instruction_fails_the_test_even_if_the_error_is_caught(way_in):
    ptx = b".visible .entry foreach_small(.param .b64 table) { brkpt; }"
    with (
        pytest.raises(pytest.fail.Exception, match="the instruction `brkpt`"),
        cuda_double.installed(runs_ptx=True),
        mock.patch.object(CudaTarget, "compile", return_value=(ptx, True)),
        suppress(BaseException),
    ):
        WAYS_IN[way_in](tensors([(8,)] * 4))
