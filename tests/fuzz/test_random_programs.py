"""Hypothesis draws loops, dtypes, layouts and aliasing. The plain loop is the oracle, to the bit."""

import pytest
import torch
from hypothesis import given
from support import assert_same, fused
from support.exactness import WHOLE_NUMBERS
from support.programs import READS, STATEMENTS, build, inputs, interpret, programs, seeded

import foreach_backend as fb


def outcome(run, program, rows, device):
    arguments, kept = build(rows, device), []
    loops = [[((STATEMENTS | READS)[name], *registers) for name, *registers in loop] for loop in program]
    try:
        return run(loops, *arguments, kept), kept, arguments, torch.rand(2)
    except (RuntimeError, IndexError):
        return "raised", kept, arguments, torch.rand(2)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_programs(way, any_device):
    launches = []

    @seeded
    @given(programs(STATEMENTS | READS if way == "eager" else STATEMENTS), inputs())
    def run(program, rows):
        torch.compiler.reset()
        want = outcome(interpret, program, rows, any_device)
        with fb.explain() as report:
            got = outcome(fused(way, interpret), program, rows, any_device)
        launches.append(report.launches)
        if way == "compile" and want[0] == "raised":  # Dynamo raises as it traces, before any op has run
            got, want = got[0], want[0]
        assert_same(got, want, WHOLE_NUMBERS)

    run()
    assert sum(map(bool, launches)) > len(launches) // 4
