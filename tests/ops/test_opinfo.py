"""The table against torch's own sample and error inputs."""

import copy

import pytest
import torch
from support import assert_same

import foreach_backend as fb
from foreach_backend.ops import lookup

pytest.importorskip("expecttest")
database = pytest.importorskip("torch.testing._internal.common_methods_invocations")
UNFUSED_FORMS = ("round.decimals", "norm.nuc", "max.reduction_with_dim", "min.reduction_with_dim", "stack")
UNFUSED_FORMS += ("scatter", "index_copy", "index_put")  # out of place
FOREACH = ("unary", "binary", "pointwise", "reduce", "other")
INFOS = [info for info in database.op_db if lookup(info.aten_name or info.name.replace(".", "_"))]
INFOS += [info for kind in FOREACH for info in getattr(database, f"foreach_{kind}_op_db") if lookup(info.name)]


def function_of(info):
    name = info.name if hasattr(torch, info.name) else f"{info.name}_"
    return getattr(torch, name) if info.name.startswith("_foreach") else info


def outcome(function, args, kwargs):
    try:
        return function(*args, **kwargs), args
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return type(error), str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_samples_and_errors(info, device):
    dtype = torch.float32 if info.supports_dtype(torch.float32, device) else torch.int64
    sizes = {"num_input_tensors": [2]} if info.name.startswith("_foreach") else {}
    samples = list(info.sample_inputs(device, dtype, **sizes))
    function = function_of(info)
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    want = [outcome(function, *copy.deepcopy(call)) for call in calls for _ in range(2)]
    twice = [copy.deepcopy(call) for call in calls for _ in range(2)]
    with fb.explain() as report, fb.fuse():
        got = [outcome(function, *call) for call in twice]
    assert_same(got, want, exact=False)
    assert report.launches > 0 or info.full_name.startswith(UNFUSED_FORMS)

    for error in info.error_inputs(device) if info.error_inputs_func else ():
        call = (error.sample_input.input, *error.sample_input.args), error.sample_input.kwargs
        with fb.fuse():
            got = outcome(function, *call)
        assert_same(got, outcome(function, *call))
