"""Runs the PTX of a few lines of CUDA on the driver double, which must be installed."""

import ctypes

from foreach_backend.backends.cuda import nvrtc

from . import build_ptx, driver

_MOST_TENSORS = 4


def ptx_of(statements):
    """The kernel finds its tensors' addresses in `tensors.at`."""
    source = f"""
        struct Tensors {{ void* at[{_MOST_TENSORS}]; }};
        extern "C" __global__ void kernel(const Tensors tensors) {{ {statements} }}
    """
    # For a real architecture NVRTC also runs ptxas, which checks any inline assembly.
    return nvrtc.run(source, ["--fmad=false", "--gpu-architecture=sm_90"], "PTX")[0].rstrip(b"\0").decode()


def launch(ptx, *tensors, blocks=1, threads=1):
    """Gives the driver's status, which is 0 on success."""
    library, (context, module, function) = driver(), (ctypes.c_void_p() for _ in range(3))
    addresses = (ctypes.c_void_p * _MOST_TENSORS)(*(x.data_ptr() for x in tensors))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(addresses))
    library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    library.cuCtxPushCurrent_v2(context)
    try:
        assert library.cuModuleLoadData(ctypes.byref(module), bytes(build_ptx(ptx)[0])) == 0
        assert library.cuModuleGetFunction(ctypes.byref(function), module, b"kernel") == 0
        return library.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, None, parameters, None)
    finally:
        library.cuCtxPopCurrent_v2(ctypes.byref(context))
