"""The printer and the verifier of bodies."""

import pytest
import torch

from foreach_backend.errors import BuildError
from foreach_backend.ir.body import Axes, Body, Instr, Map, Operand, Reduction
from foreach_backend.ir.opcodes import Accumulator, Opcode
from foreach_backend.ir.verifier import verify

F = torch.float32


def centring(removes=Axes.REDUCED, last=None, total=None):
    instrs = (
        Instr(Opcode.LOAD, F, detail=0),
        Instr(Opcode.REDUCE, F, (0,), Reduction(Accumulator.SUM, removes)),
        last or Instr(Opcode.SUB, F, (0, 1)),
    )
    return Body((Operand(F, Axes.ALL, result=2), total or Operand(F, Axes.ALL ^ removes, result=1)), instrs)


def test_a_body_prints_with_its_axes():
    verify(centring())
    assert str(centring()).splitlines() == [
        "x0: float32[kept, reduced] strided",
        "x1: float32[kept] strided",
        "v0: float32[kept, reduced] = load x0",
        "v1: float32[kept] = reduce sum over reduced v0",
        "v2: float32[kept, reduced] = sub v0 v1",
        "x0 <- v2",
        "x1 <- v1",
    ]


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (centring(Axes.ALL), "reduction of the whole tensor inside a loop"),
        (centring(last=Instr(Opcode.SUB, F, (0, 2))), "not defined before it"),
        (centring(last=Instr(Opcode.SUB, F, (0,))), "takes 2 arguments"),
        (centring(last=Instr(Opcode.SUB, torch.float64, (0, 1))), "cannot give double"),
        (centring(last=Instr(Opcode.MATH, F, (0,), "system")), "not in MATH_FUNCTIONS"),
        (centring(total=Operand(F, Axes.KEPT, result=2)), "more axes"),
        (centring(total=Operand(F, Axes.ALL, Map.INDEXED)), "has an index only if"),
    ],
)
def test_a_malformed_body_builds_no_kernel(body, fault):
    with pytest.raises(BuildError, match=fault):
        verify(body)
