"""Runs a loop plainly and fused, from equal inputs, and compares all that can be seen."""

import re
import subprocess
import sys
from os import environ
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import foreach_backend as fb
from foreach_backend.diagnostics.report import has_fallen_back

from . import exactness

ROOT = Path(__file__).parents[2]
RAGGED = [(3,), (17, 5), (1,), (4, 3, 3, 3), (9001,), (129,)]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128]

_WIDTH, _HIDDEN = 4096, 11008
_LAYER = [(_WIDTH, _WIDTH)] * 4 + [(_HIDDEN, _WIDTH)] * 2 + [(_WIDTH, _HIDDEN)] + [(_WIDTH,)] * 2
LLAMA_7B = [(32000, _WIDTH), *_LAYER * 32, (_WIDTH,), (32000, _WIDTH)]


def tensors(shapes=RAGGED, device="cpu", dtype=torch.float32):
    return [
        (torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)) * 3).to(device, dtype) for shape in shapes
    ]


def whole_numbers(shapes, device, dtype=torch.float32):
    """Their sums are exact in any order."""
    return [torch.randint(-9, 10, shape).to(device, dtype) for shape in shapes]


def lists(count, *args, **kwargs):
    return lambda: [tensors(*args, **kwargs) for _ in range(count)]


def fused(way, loop, **options):
    return fb.fuse()(loop) if way == "eager" else torch.compile(loop, backend="foreach", **options)


def _is_rounded(leaf):
    if isinstance(leaf, torch.Tensor):
        return leaf.is_floating_point() or leaf.is_complex()
    return isinstance(leaf, (float, complex))


def assert_same(got, want, exact=True):
    """An exact comparison fails if the test has fused inexact work, unless `exact` is a name from exactness.py."""
    got, want = tree_leaves(got), tree_leaves(want)
    if exact and any(map(_is_rounded, want)):
        exactness.assert_promised(exact)
    assert len(got) == len(want)
    for index, (a, b) in enumerate(zip(got, want)):
        if isinstance(b, (torch.Tensor, float)):
            tolerance = {"rtol": 0, "atol": 0} if exact else {}
            torch.testing.assert_close(
                a, b, equal_nan=True, msg=lambda text, at=index: f"leaf {at}: {text}", **tolerance
            )
        else:
            assert a == b
        if isinstance(b, torch.Tensor) and b.layout is torch.strided:
            assert a.stride() == b.stride(), f"leaf {index} of size {b.shape}"


def check(way, loop, make_inputs, *, exact=True, launches=1, unfused=0, **options):
    """`launches` and `unfused` are exact counts; None leaves one unchecked."""
    torch.manual_seed(0)
    expected_inputs = make_inputs()
    expected = loop(*expected_inputs)
    torch.manual_seed(0)
    inputs = make_inputs()
    with fb.explain() as report:
        result = fused(way, loop, **options)(*inputs)
    if exact and not report.launches:
        exact = exactness.SAME_KERNELS
    assert_same((result, inputs), (expected, expected_inputs), exact)
    for a, b in zip(tree_leaves((inputs, result)), tree_leaves((expected_inputs, expected))):
        if isinstance(b, torch.Tensor) and not b.is_inference():
            assert a._version == b._version
    assert launches in (None, report.launches), str(report)
    assert unfused in (None, report.unfused_ops), str(report)
    return report


def adamw(ps, gs, ms, vs, lr=0.01, t=3):
    for p, g, m, v in zip(ps, gs, ms, vs):
        p.mul_(1 - lr * 0.01)
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        denom = (v.sqrt() / (1 - 0.999**t) ** 0.5).add_(1e-8)
        p.addcdiv_(m, denom, value=-lr / (1 - 0.9**t))


def adamw_inputs(*args, **kwargs):
    return lambda: [*lists(3, *args, **kwargs)(), [v.abs() for v in tensors(*args, **kwargs)]]


def python(code, *args, **options):
    return run_python("-c", code, *args, **options)


def run_python(*args, cwd=None, executable=sys.executable, **variables):
    """Runs a fresh interpreter, which must succeed."""
    command = [executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environ | variables, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Each(torch.optim.Optimizer):
    """Calls `begin(self)`, and then `update(self, p)` for each parameter."""

    def __init__(self, ps, update=lambda self, p: p.sub_(p.grad * 0.5), begin=lambda self: None):
        super().__init__(ps, {"lr": 0.5})
        self.update, self.begin = update, begin

    def step(self):
        self.begin(self)
        for group in self.param_groups:
            for p in group["params"]:
                self.update(self, p)


def with_gradients(shapes=((4, 3), (5,)) * 9, device="cpu"):
    torch.manual_seed(0)
    ps = [torch.nn.Parameter(p) for p in tensors(shapes, device)]
    for p, g in zip(ps, tensors(shapes, device)):
        p.grad = g
    return ps


def independent(optimizer):
    return fb.fuse(optimizer, independent=True)


def row_by_row(function, *lists, **shared):
    return [function(*row, **shared) for row in zip(*lists, strict=True)]


def fell_back(report):
    """Whether a step ran on every parameter, a map ran row by row, or a block was switched off."""
    return has_fallen_back(report)


def has_reason(report, reason, *details):
    """Whether the report gives this `Reason`, with each of `details` in what was filled into it or added to it.

    A report's text quotes the test's own source, so words that are found there prove nothing.
    """
    report.unfused_ops  # noqa: B018  # reading a count collects the runtime's events
    findings = report._findings
    given = [
        *(x.reason for x in findings.fallbacks),
        *(found for found, _ in (*findings._found, *findings.notes, *report._notes())),
    ]
    own_words = "(.*)".join(map(re.escape, reason.text.split("{}")))
    pattern = rf"(?:[\w ]+, since )?(?:(`\S+`) cannot be recorded: )?{own_words}(: .*)?"
    matches = (re.fullmatch(pattern, found.text, re.DOTALL) for found in given if found.remedy == reason.remedy)
    return any(match and all(detail in " ".join(match.groups("")) for detail in details) for match in matches)
