"""What NVRTC makes of the generated source. It needs no GPU."""

import re
from unittest import mock

import pytest
import torch
from support import DTYPES, ROOT, adamw, adamw_inputs, cuda_double, run_python, tensors
from support.op_cases import legal_cases, operands, run_chained
from support.reduction_cases import reduce_all

import foreach_backend as fb
from foreach_backend.backends.cuda import codegen, nvrtc
from foreach_backend.backends.cuda.target import CudaTarget
from foreach_backend.errors import BuildError
from foreach_backend.passes import fuse_graph

pytestmark = pytest.mark.skipif(not cuda_double.HAS_NVRTC, reason="only torch's CUDA builds bring NVRTC")
ARCHITECTURES = [75, 80, 90, 120]
# Only the path that a launch takes for aligned columns.
WIDE_ENTRY = """
extern "C" __global__ void wide(const __grid_constant__ fb::Table<64> table, fb::u32* scratch) {
  const fb::Body::Walker<fb::Body::kLanes> walk(table.words, table.words, table.words + 8, blockIdx.x, scratch,
                                                fb::table::Stage(table.words[fb::table::kStage]));
  fb::Body::run(table.words, table.words, table.words, walk.slices.reduced, walk.slices.results, walk);
}
"""


def cuda_sources(loop, *inputs):
    """The kernels of a loop, lowered with the rules of ATen's CUDA kernels."""
    found = []

    def backend(module, example_inputs):
        with cuda_double.rounding_as_on_cuda():
            admission = fuse_graph(module).admission_0
        found.extend(codegen.source(call.request.body.storing(call.request.stores)[0]) for call in admission.calls)
        return module

    backend.__wrapped__ = fb.backend
    torch.compile(loop, backend=backend)(*inputs)
    assert found
    return found


# One dtype of each kind. The tests that use the driver's double compile them all, for sm_90.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool, torch.complex64], ids=str)
def test_every_op_compiles(dtype):
    sources = cuda_sources(run_chained, list(legal_cases(dtype, "cpu")), [operands(dtype, "cpu", 4)])
    if dtype.is_floating_point:
        sources += cuda_sources(reduce_all, tensors([(4,)], dtype=dtype))
    # No op's source depends on the architecture, so they take turns.
    for turn, source in enumerate(sources, DTYPES.index(dtype)):
        target = CudaTarget(ARCHITECTURES[turn % len(ARCHITECTURES)], large_tables=False)
        assert target.compile(source)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_has_no_spills_no_local_table_and_wide_accesses(dtype, architecture):
    (source,) = cuda_sources(adamw, *adamw_inputs([(4,)], dtype=dtype)())
    options, _ = CudaTarget(architecture, large_tables=True).options()
    _, log = nvrtc.run(source, [*options, "--ptxas-options=-v"], "CUBIN")
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(frames) >= 2 and set(frames) == {("0", "0", "0")}, log
    ptx = nvrtc.run(source, options, "PTX")[0].decode()
    assert ".local" not in ptx
    for entry in ptx.split(".entry")[1:]:
        wide = re.findall(r"(ld|st)\.global(?:\.\w+)*?\.(?:v4\.[ubf]32|v2\.[ub]64)", entry)
        # For each of the aligned, the misaligned and the strided path. A misaligned load takes two words.
        assert wide.count("ld") >= 4 * 4 and wide.count("st") >= 3 * 3
    # Three blocks fit a multiprocessor. For sm_120 the compiler spills if it is held to that.
    assert architecture == 120 or max(map(int, re.findall(r"Used (\d+) registers", log))) <= 80


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_has_four_wide_loads_in_flight(dtype):
    (source,) = cuda_sources(lambda xs: [x.norm() for x in xs], tensors([(4,)], dtype=dtype))
    ptx = nvrtc.run(source, CudaTarget(90, large_tables=False).options()[0], "PTX")[0].decode()
    straight_runs = re.split(r"\bbra\b|\$L__BB\w+:", ptx)
    assert max(len(re.findall(r"ld\.global(?:\.\w+)*?\.(?:v4\.[ubf]32|v2\.[ub]64)", run)) for run in straight_runs) >= 4


@pytest.mark.parametrize("dims", [(0,), (0, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_column_reduction_loads_16_bytes_across_columns(dtype, dims):
    (source,) = cuda_sources(lambda x: [x.sum(dim) for dim in dims], *tensors([(8, 8)], dtype=dtype))
    only_wide = source.replace("FB_ENTRY_POINTS(fb::Body)", WIDE_ENTRY)
    ptx = nvrtc.run(only_wide, CudaTarget(90, large_tables=False).options()[0], "PTX")[0].decode()
    loads = re.findall(r"ld\.global(?:\.nc)?\.(v4\.[ubf]32|v2\.[ub]64|[ubf](?:16|32))", ptx)
    assert loads and all(load.startswith("v") for load in loads) and ".local" not in ptx


def test_a_variance_of_floats_uses_no_double():
    for source in cuda_sources(lambda x: (x.var(), x.std(1)), *tensors([(8, 8)])):
        assert not re.search(
            r"\b(add|mul|div|fma|sqrt)[.\w]*\.f64",
            nvrtc.run(source, CudaTarget(90, False).options()[0], "PTX")[0].decode(),
        )


def test_no_kernel_of_a_stock_or_benchmarked_step_spills():
    table = run_python(ROOT / "benchmarks/cuda_kernels.py")
    assert "adamw, 3 roundings" in table.stdout and "torch.optim.Adafactor" in table.stdout


@pytest.mark.parametrize(
    ("gpu", "target"),
    [(90, "sm_90"), (89, "sm_86"), (87, "sm_87"), (103, "sm_100"), (101, "sm_101"), (121, "sm_120")]
    + [(88, "compute_86"), (110, "compute_100"), (990, "compute_120")],
)
def test_the_target_is_one_that_the_gpu_can_load(gpu, target):
    with mock.patch(
        "foreach_backend.backends.cuda.nvrtc.architectures", return_value=[75, 80, 86, 87, 90, 100, 101, 120]
    ):
        options, product = CudaTarget(gpu, large_tables=False).options()
    assert (options[-1], product) == (f"--gpu-architecture={target}", "CUBIN" if "sm" in target else "PTX")


def test_an_empty_log_leaves_python_s_own_bytes_alone():
    _, log = nvrtc.run('extern "C" __global__ void kernel() {}', [], "PTX")
    assert log.strip("\0") == "" and bytes([32])[0] == b" "[0] == 32


def test_a_compile_error_is_a_build_error():
    with pytest.raises(BuildError, match="undefined"):
        nvrtc.run("__global__ void kernel() { nonsense(); }", [], "PTX")
