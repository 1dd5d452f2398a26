"""Lowers calls on CPU tensors as for CUDA tensors, and compares what the driver's double gives with cuda_rules.py."""

import re
from unittest import mock

import torch

import foreach_backend as fb
from foreach_backend.backends import BACKENDS
from foreach_backend.ops.context import Context, Kind
from foreach_backend.plan import signature

from . import cuda_double, cuda_rules, tensors
from .cuda_double.launch import launch, ptx_of


def as_on_cuda(function, *inputs, host_scalars):
    """CPU tensors stand for the card's. With `host_scalars`, 0-dim ones stand for the host's."""

    class OnCuda(Context):
        def on_host(self, arg):
            return arg.type.is_number or (host_scalars and arg.type.kind is Kind.SCALAR)

    torch.compiler.reset()
    with mock.patch.object(signature, "Context", OnCuda), cuda_double.rounding_as_on_cuda(), fb.explain() as report:
        return torch.compile(function, backend="foreach", fullgraph=True)(*inputs), report


def evaluate(calls, operands):
    results = {}
    for on_host in (False, True):
        chosen = [call for call in calls if bool(re.search(r"\bh\b", call)) == on_host]
        names = {"torch": torch}
        # The clones link the calls into one kernel.
        lines = "".join(f"    a = a.clone(); results.append({call})\n" for call in chosen)
        exec(f"def function({', '.join(operands)}):\n    results = []\n{lines}    return results", names)
        values, report = as_on_cuda(names["function"], *operands.values(), host_scalars=on_host)
        assert report.launches and not report.unfused_ops, str(report)
        results.update(zip(chosen, values, strict=True))
    return results


def differing(got, want):
    return [call for call, x in got.items() if ((x != want[call]) & ~(x.isnan() & want[call].isnan())).any()]


def power_of_cuda(x, y):
    """The `pow` of CUDA's library, which is the one that a kernel's PTX holds."""
    kind, result = "double" if x.dtype == torch.float64 else "float", torch.empty_like(x)
    first, second, target = (f"static_cast<{kind}*>(tensors.at[{at}])[threadIdx.x]" for at in range(3))
    assert launch(ptx_of(f"{target} = pow({first}, {second});"), x, y, result, threads=len(x)) == 0
    return result


def broken_rules(dtype):
    operands = dict(zip("abc", tensors([(256,)] * 3, dtype=dtype)))
    operands |= {"s": torch.tensor(0.7, dtype=dtype), "h": torch.tensor(0.7)}
    runs_ptx = BACKENDS["cpu"].target(torch.device("cpu")).runs_ptx
    with mock.patch.object(cuda_rules, "power", power_of_cuda if runs_ptx else cuda_rules.power):
        want = {call: rule(**operands).to(dtype) for call, rule in cuda_rules.RULES.items()}
    return differing(evaluate(cuda_rules.RULES, operands), want)
