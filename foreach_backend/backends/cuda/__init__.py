"""The CUDA back end."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ... import policy, reasons
from ...jit import runtime
from ...ops.kernel_rules import KernelRules
from ...reasons import Reason
from ..backend import Backend
from . import nvrtc
from .target import CudaTarget, driver_version


class CudaBackend(Backend):
    rules = KernelRules(
        passes_scalars_by_value=True,
        rounds_alpha=False,
        keeps_lone_factor_wide=False,
        scales_last=True,
        powers_are_products=True,
        rounds_backward_steps=True,
        has_multi_tensor_kernels=True,
        variance_is_in_double=False,
        raises_on_zero_divisor=False,
        converts_inputs_first=False,
    )
    max_product_work = policy.MAX_CUDA_PRODUCT_WORK
    has_cheap_math = has_streams = True

    def devices(self) -> list[torch.device]:
        count = torch.cuda.device_count() if torch.cuda.is_available() and not self.why_unsupported() else 0
        return [torch.device("cuda", index) for index in range(count)]

    def describe(self, device: torch.device) -> str:
        driver = driver_version() if runtime.is_built() else "not asked"
        return f"{torch.cuda.get_device_name(device)}, driver {driver}, NVRTC {nvrtc.version()}"

    def target(self, device: torch.device) -> CudaTarget:
        return CudaTarget.of(device)

    def why_unsupported(self) -> Reason | None:
        return reasons.UNSUPPORTED_DEVICE.format("ROCm") if torch.version.hip else None

    def prepare(self) -> None:
        """Results take their placeholder memory from the driver."""
        driver_version()

    def is_in_use(self) -> bool:
        return torch.cuda.is_initialized()

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    @contextmanager
    def in_a_trial(self, device: torch.device) -> Iterator[None]:
        # A new thread starts on GPU 0, and a return to that from another one would create a context there.
        torch.accelerator.set_device_index(device)
        mode = torch.cuda.get_sync_debug_mode() if torch.backends.cuda.is_built() else 0
        if mode:
            torch.cuda.set_sync_debug_mode(0)
        try:
            yield
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)

    def random_probe(self, device: torch.device) -> tuple[str, list[int]] | None:
        if not self.devices():
            return None
        gpu = torch.cuda.get_device_properties(device)
        # The largest takes more than four passes of ATen's grid.
        return gpu.name, [5, 70_001, 4 * gpu.multi_processor_count * gpu.max_threads_per_multi_processor + 1027]
