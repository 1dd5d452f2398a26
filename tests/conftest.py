import cuda_double
import pytest
import torch

CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on a real GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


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
