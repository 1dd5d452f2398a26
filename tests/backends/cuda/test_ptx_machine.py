"""The host's interpreter of PTX, against what the PTX manual says where a host would do otherwise."""

import re

import pytest
import torch
from support import assert_same, cuda_double
from support.cuda_double.launch import launch, ptx_of
from support.cuda_double.ptx.parser import UnknownPtx
from support.cuda_double.ptx.translator import translate

needs_nvrtc = pytest.mark.skipif(not cuda_double.HAS_NVRTC, reason="only torch's CUDA builds bring NVRTC")

ONE, MINUS_ONE, TINY, LEAST = "0f3f800000", "0fbf800000", "0f30800000", "0f00000001"  # TINY is 2^-30
INFINITY, NAN, MINUS_ZERO = "0f7f800000", "0fffc00001", "0f80000000"

# Instructions that leave their result in a register of 16, 32 or 64 bits, which is called h, r or d, and its bits.
RESULTS = {
    f"add.rn.f32 r, {ONE}, {TINY}": 0x3F800000,
    f"add.rp.f32 r, {ONE}, {TINY}": 0x3F800001,
    f"sub.rz.f32 r, {ONE}, {TINY}": 0x3F7FFFFF,
    f"sub.rm.f32 r, {MINUS_ONE}, {TINY}": 0xBF800001,
    f"sub.rm.f32 r, {ONE}, {ONE}": 0x80000000,
    f"fma.rp.f32 r, {TINY}, {TINY}, {ONE}": 0x3F800001,
    "fma.rn.f32 r, 0f3f800001, 0f3f800001, 0fbf800002": 0x28800000,
    "mul.rz.f32 r, 0f7f000000, 0f7f000000": 0x7F7FFFFF,
    f"div.rz.f32 r, {ONE}, 0f40400000": 0x3EAAAAAA,
    "sqrt.rp.f32 r, 0f40000000": 0x3FB504F4,
    "rcp.rp.f64 d, 0d4008000000000000": 0x3FD5555555555556,
    f"add.rn.f32 r, {LEAST}, {LEAST}": 2,
    f"add.rn.ftz.f32 r, {LEAST}, 0f00800000": 0x00800000,
    "mul.rn.ftz.f32 r, 0f80800000, 0f3f000000": 0x80000000,
    f"add.rn.sat.f32 r, {ONE}, {ONE}": 0x3F800000,
    f"add.rn.f32 r, {NAN}, {ONE}": 0x7FFFFFFF,
    f"sub.rn.f32 r, {INFINITY}, {INFINITY}": 0x7FFFFFFF,
    f"min.f32 r, {NAN}, {ONE}": 0x3F800000,
    f"max.f32 r, {ONE}, {NAN}": 0x3F800000,
    f"min.f32 r, 0f00000000, {MINUS_ZERO}": 0x80000000,
    f"max.f32 r, {MINUS_ZERO}, 0f00000000": 0,
    f"copysign.f32 r, {MINUS_ZERO}, {ONE}": 0xBF800000,
    f"setp.ne.f32 p, {NAN}, {ONE}; selp.b32 r, 1, 2, p": 2,
    f"setp.ltu.f32 p, {NAN}, {ONE}; selp.b32 r, 1, 2, p": 1,
    f"setp.eq.ftz.f32 p, {LEAST}, {MINUS_ZERO}; selp.b32 r, 1, 2, p": 1,
    "div.approx.f32 r, 0f7f000000, 0f7f000000": 0,
    f"div.approx.f32 r, {INFINITY}, 0f7f000000": 0x7FFFFFFF,
    "div.full.f32 r, 0f7f000000, 0f7f000000": 0x3F800000,
    "ex2.approx.f32 r, 0fc3020000": 0x00080000,
    "ex2.approx.ftz.f32 r, 0fc3020000": 0,
    f"lg2.approx.f32 r, {LEAST}": 0xC3150000,
    f"lg2.approx.ftz.f32 r, {LEAST}": 0xFF800000,
    f"rsqrt.approx.ftz.f32 r, {LEAST}": 0x7F800000,
    "rcp.approx.ftz.f64 d, 0d40080000ffffffff": 0x3FD5555500000000,
    "rsqrt.approx.ftz.f64 d, 0d40100000ffffffff": 0x3FE0000000000000,
    "cvt.rni.s32.f32 r, 0f40200000": 2,
    "cvt.rmi.s32.f32 r, 0fc0200000": -3,
    "cvt.rpi.f32.f32 r, 0fbf000000": 0x80000000,
    f"cvt.rzi.s32.f32 r, {INFINITY}": 0x7FFFFFFF,
    f"cvt.rzi.u32.f32 r, {MINUS_ONE}": 0,
    f"cvt.rzi.u64.f32 d, {INFINITY}": -1,
    f"cvt.rzi.s32.f32 r, {NAN}": 0,
    f"cvt.rzi.s64.f32 d, {NAN}": 1 << 63,
    f"cvt.sat.f32.f32 r, {NAN}": 0,
    "cvt.rn.f32.s64 r, 0x4000004000000001": 0x5E800001,
    "cvt.rz.f32.u32 r, 0xffffffff": 0x4F7FFFFF,
    "cvt.rp.f32.f64 r, 0d3ff0000000000001": 0x3F800001,
    f"cvt.rn.f16.f32 h, {NAN}": 0x7FFF,
    "cvt.rn.f16.f64 h, 0d3ff0020000000001": 0x3C01,
    "mov.b32 r, 0x180; cvt.s32.s8 r, r": -128,
    "mul.hi.s64 d, -1, 1": -1,
    "mul.hi.u64 d, -1, -1": -2,
    "mad.wide.s32 d, -2, 0x7fffffff, 1": -(2**32) + 3,
    "div.s32 r, -7, 2": -3,
    "rem.s32 r, -7, 2": -1,
    "div.s64 d, 0x8000000000000000, -1": 1 << 63,
    "min.u16 h, -1, 1": 1,
    "abs.s16 h, -5": 5,
    "shl.b32 r, 1, 32": 0,
    "shr.s32 r, -8, 99": -1,
    "shr.u64 d, -8, 64": 0,
    "shf.l.wrap.b32 r, 0x80000000, 1, 33": 3,
    "shf.r.wrap.b32 r, 2, 1, 33": 0x80000001,
    "clz.b64 r, 1": 63,
    "bfe.s32 r, 0xf0, 4, 4": -1,
    "bfe.u32 r, 0xf0000000, 30, 8": 3,
    "bfi.b32 r, 0xff, 1, 28, 8": 0xF0000001,
    "prmt.b32 r, 0x33221180, 0x77665544, 0x8071": 0xFF807711,
    "add.cc.u32 r, -1, 1; addc.u32 r, 5, 0": 6,
    "sub.cc.u32 r, 0, 1; subc.u32 r, 5, 0": 4,
    "mad.lo.cc.u32 r, -1, -1, -1; madc.hi.u32 r, -1, -1, 0": -1,
    "mov.b32 r, 0x12345678; mov.b32 {_, h}, r": 0x1234,
    "mov.b16 h, -2; mov.b64 d, {h, h, h, h}": 0xFFFEFFFEFFFEFFFE,
    "setp.eq.s32 p, 0, 0; mov.b32 r, 1; @!p mov.b32 r, 2; @p add.s32 r, r, 4": 5,
}


@needs_nvrtc
def test_results_that_the_manual_fixes(double):
    statements, want = [], {}
    for at, (code, bits) in enumerate(RESULTS.items()):
        register = re.search(r"\b[hrd]\b", code.split(";")[-1])[0]
        width = {"h": 16, "r": 32, "d": 64}[register]
        text = f"{{ .reg .b16 h; .reg .b32 r; .reg .b64 d; .reg .pred p; {code}; st.b{width} [%0], {register}; }}"
        statements.append(f'asm volatile("{text}" :: "l"(static_cast<long long*>(tensors.at[0]) + {at}));')
        want[code] = hex(bits % 2**width)
    results = torch.zeros(len(RESULTS), dtype=torch.int64)
    assert launch(ptx_of("\n".join(statements)), results) == 0
    assert {code: hex(bits % 2**64) for code, bits in zip(RESULTS, results.tolist())} == want


@needs_nvrtc
@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_conversions_at_every_value_and_tie(double, name, dtype):
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = (exact + (exact.roll(-1) - exact) / 2).view(torch.int32)
    values = torch.cat([exact, *((ties + step).view(torch.float32) for step in (-1, 0, 1)), exact * 1.0003])
    narrow, back = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
    ptx = ptx_of(f"""
        const int i = blockIdx.x * 256 + threadIdx.x;
        short& half = static_cast<short*>(tensors.at[1])[i];
        asm("cvt.rn.{name}.f32 %0, %1;" : "=h"(half) : "f"(static_cast<float*>(tensors.at[0])[i]));
        asm("cvt.f32.{name} %0, %1;" : "=f"(static_cast<float*>(tensors.at[2])[i]) : "h"(half));
    """)
    assert launch(ptx, values, narrow, back, blocks=len(values) // 256, threads=256) == 0
    assert_same([narrow, back], [values.to(dtype), values.to(dtype).float()])
    assert_same(back.signbit(), values.signbit() & ~values.isnan())


@needs_nvrtc
def test_threads_meet_in_shuffles_shared_memory_and_atomics(double):
    got, count = torch.zeros(4, 64, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    ptx = ptx_of("""
        __shared__ int shared[64];
        int* const got = static_cast<int*>(tensors.at[0]) + threadIdx.x;
        got[0] = static_cast<volatile int*>(shared)[threadIdx.x];
        got[64] = __shfl_down_sync(~0u, threadIdx.x, 3, 8);
        got[128] = __shfl_xor_sync(~0u, threadIdx.x, 5);
        shared[threadIdx.x] = threadIdx.x;
        __syncthreads();
        got[192] = shared[63 - threadIdx.x];
        atomicAdd(static_cast<int*>(tensors.at[1]), 2);
    """)
    assert launch(ptx, got, count, blocks=3, threads=64) == 0
    down = [at + 3 if at % 8 < 5 else at for at in range(64)]
    assert got.tolist() == [[-1] * 64, down, [at ^ 5 for at in range(64)], [63 - at for at in range(64)]]
    assert count.item() == 2 * 3 * 64


@needs_nvrtc
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_library_code_with_calls_tables_and_local_memory(double, dtype):
    """A large angle is reduced by a long multiplication."""
    x = torch.tensor([0.5, -3, 1e6, 1e22, -3e38], dtype=dtype)
    got, kind = torch.empty_like(x), "float" if dtype == torch.float32 else "double"
    angle, result = (f"static_cast<{kind}*>(tensors.at[{at}])[threadIdx.x]" for at in range(2))
    assert launch(ptx_of(f"{result} = sin({angle});"), x, got, threads=len(x)) == 0
    torch.testing.assert_close(got, x.double().sin().to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=0)


def module_with(code, header=""):
    return f"""{header} .visible .entry kernel(.param .align 8 .b8 table[32]) {{
        .reg .b32 r; .reg .b64 d; .reg .pred p; .shared .align 8 .b8 shared[8]; .local .align 8 .b8 local[8];
        ld.param.u64 d, [table]; {code};
    }}"""


@pytest.mark.parametrize(
    "code",
    [
        "ld.global.u32 r, [d+16]",
        "ld.global.v2.u32 {r, r}, [d+4]",
        "st.shared.u32 [shared+8], r",
        "ld.local.u32 r, [local+2]",
        "ld.param.u64 d, [table+32]",
        "ld.shared.u32 r, [local]",
        "mov.u64 d, shared; ld.u32 r, [d]",
        "st.param.u32 [table], r",
        "bar.warp.sync 0xffff",
        "trap",
    ],
)
def test_a_stray_access_ends_the_launch(double, code):
    memory = torch.zeros(4)
    assert launch(module_with("ld.global.v4.u32 {r, r, r, r}, [d]; st.shared.u32 [shared+4], r"), memory) == 0
    assert launch(module_with(code), memory, threads=32) != 0


@pytest.mark.parametrize(
    ("code", "header", "named"),
    [
        ("brev.b32 r, r", "", "brev.b32"),
        ("add.sat.s32 r, r, r", "", "add.sat.s32"),
        ("add.rn.f16 r, r, r", "", "add.rn.f16"),
        ("add.rn.ftz.f64 d, d, d", "", "add.rn.ftz.f64"),
        ("min.NaN.f32 r, r, r", "", "min.NaN.f32"),
        ("cvt.rz.bf16.f32 r, r", "", "cvt.rz.bf16.f32"),
        ("ld.acquire.gpu.u32 r, [d]", "", "ld.acquire.gpu.u32"),
        ("min.f32 r, r, r, r", "", "the operands of `min.f32"),
        ("ld.global.v4.u32 {r, r}, [d]", "", "the operands of `ld.global.v4.u32"),
        ("setp.eq.s32 p|p, r, r", "", "p|p"),
        ("mov.u32 r, %laneid", "", "%laneid"),
        ("bra nowhere", "", "nowhere"),
        ("call.uni vprintf, (d)", "", "vprintf"),
        (".reg .v2 .b32 pair", "", ".reg .v2"),
        ("ret", ".extern .shared .b8 dynamic[];", "dynamic"),
        ("ret", ".address_size 32 ;", ".address_size 32"),
    ],
)
def test_what_is_not_known_is_refused_even_if_it_never_runs(code, header, named):
    with pytest.raises(UnknownPtx, match=re.escape(named)):
        translate(module_with(f"ret; {code}", header))
