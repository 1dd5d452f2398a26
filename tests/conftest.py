from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import cuda_double, exactness
from support.cuda_double import device as typed_device
from support.cuda_double import trials

from foreach_backend.diagnostics import report
from foreach_backend.frontends import speculation

if typed_device.IS_ON:
    typed_device.install()
trials.install()

CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


# The typed device has no Triton, and cannot unpickle. The tests of single ops and the longest ones run on the double.
# Its `torch.normal` around a tensor does not draw on ATen's grid, so it is no reference for ours.
NOT_ON_THE_TYPED_DEVICE = """
    test_ops.py test_opinfo.py inductor every_way_to_read two_billion test_random_programs[compile
    test_in_a_map[cuda-around
""".split()


# `make test` leaves these to `make test-slow`. They draw programs, start processes or compile for several GPUs.
SLOW = """
    fuzz/ distributed/ test_nvrtc.py test_ptx_kernels.py test_opinfo.py test_crossing.py test_memory.py
    test_acceptance.py test_cache.py test_install.py test_unknown_torch.py test_inductor_rest.py
""".split()


@pytest.hookimpl(tryfirst=True)  # `-m` must see the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.nodeid.partition("::")[0] for part in SLOW):
            item.add_marker(pytest.mark.slow)
    if cuda_double.RUNS_PTX and not typed_device.IS_ON:
        # The interpreter would take hours over two billion elements.
        items[:] = [item for item in items if cuda_double.is_used_by(item) and "two_billion" not in item.nodeid]
    for item in items if typed_device.IS_ON else ():
        if any(part in item.nodeid for part in NOT_ON_THE_TYPED_DEVICE):
            item.add_marker(pytest.mark.skip(reason="not on the typed device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A step that falls back gives right values too, so comparing them would not show it."""
    with mock.patch.object(report, "note_fallback", wraps=report.note_fallback) as noted:
        result = yield
    reasons = [call.args[1] for call in noted.call_args_list if call.args[0] == "independent=True"]
    if item.get_closest_marker("falls_back"):
        assert reasons, "the test is marked `falls_back`, but no step with independent=True fell back"
    else:
        assert not reasons, str(reasons[0])
    return result


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad(), exactness.watching():
        yield


@pytest.fixture(autouse=True)
def records():
    """Verifies each record that the test makes. If the test sets `texts` to a list, it is given what each prints."""
    seen = SimpleNamespace(texts=None, faults=[])
    examine = speculation.examine

    def verified(recording):
        if record := recording.record:
            try:
                record.verify()
            except RuntimeError as fault:  # the product could take it for a reason to fall back
                seen.faults.append(str(fault))
            if seen.texts is not None:
                seen.texts.append(str(record))
        return examine(recording)

    with mock.patch.object(speculation, "examine", verified):
        yield seen
    assert not seen.faults


@pytest.fixture(params=["compile", "eager"])
def way(request):
    return request.param


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture
def double():
    with cuda_double.installed() as settings:
        yield settings


@pytest.fixture(params=["cpu", "double", CUDA])
def any_device(request):
    """Like `device`, and also CPU tensors that take the CUDA path through the driver's double."""
    if request.param == "double":
        request.getfixturevalue("double")
        return "cpu"
    return request.param
