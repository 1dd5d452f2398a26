"""What NVRTC makes of the generated source. It needs no GPU."""

import re
from unittest import mock

import cuda_double
import pytest
import torch
from op_cases import operands, run_chained
from support import adamw, adamw_inputs, tensors
from test_ops import DTYPES, legal_cases
from test_reductions import reduce_all

import foreach_backend as fb
from foreach_backend import signature
from foreach_backend.codegen import cuda
from foreach_backend.errors import BuildError
from foreach_backend.jit.cuda import CudaTarget, run_nvrtc
from foreach_backend.passes import fuse_graph

pytestmark = pytest.mark.skipif(not cuda_double.HAS_NVRTC, reason="only torch's CUDA builds bring NVRTC")
ARCHITECTURES = [75, 80, 90, 120]


def cuda_sources(loop, *inputs):
    """The kernels of a loop, lowered with the rules of ATen's CUDA kernels."""
    found = []

    def backend(module, example_inputs):
        as_cuda = lambda dtype, device, *rest: context(dtype, torch.device("cuda"), *rest)
        with mock.patch.object(signature, "Context", as_cuda):
            guard = fuse_graph(module).guard_0
        found.extend(cuda.source(call.request.body.storing(call.request.stores)[0]) for call in guard.calls)
        return module

    context, backend.__wrapped__ = signature.Context, fb.backend
    torch.compile(loop, backend=backend)(*inputs)
    assert found
    return found


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_compiles_for_every_architecture(dtype):
    sources = cuda_sources(run_chained, list(legal_cases(dtype, "cpu")), [operands(dtype, "cpu", 4)])
    if dtype.is_floating_point:
        sources += cuda_sources(reduce_all, tensors([(4,)], dtype=dtype))
    for architecture in ARCHITECTURES:
        for source in sources:
            assert CudaTarget(architecture, large_tables=False).compile(source)[0].read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_has_no_spills_no_local_table_and_wide_accesses(dtype, architecture):
    (source,) = cuda_sources(adamw, *adamw_inputs([(4,)], dtype=dtype)())
    options, _ = CudaTarget(architecture, large_tables=True).options()
    _, log = run_nvrtc(source, [*options, "--ptxas-options=-v"], "CUBIN")
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(frames) >= 2 and set(frames) == {("0", "0", "0")}, log
    ptx = run_nvrtc(source, options, "PTX")[0].decode()
    assert ".local" not in ptx
    for entry in ptx.split(".entry")[1:]:
        wide = re.findall(r"(ld|st)\.global(?:\.\w+)*?\.(?:v4\.[ubf]32|v2\.[ub]64)", entry)
        assert wide.count("ld") >= 4 and wide.count("st") >= 3


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert CudaTarget(990, large_tables=True).options()[1] == "PTX"


def test_a_compile_error_is_a_build_error():
    with pytest.raises(BuildError, match="undefined"):
        run_nvrtc("__global__ void kernel() { nonsense(); }", [], "PTX")
