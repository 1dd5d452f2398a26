"""The CPU's back end."""

import torch

from ... import policy
from ...ops.kernel_rules import KernelRules
from ..backend import Backend
from .target import CpuTarget


class CpuBackend(Backend):
    rules = KernelRules(
        passes_scalars_by_value=False,
        rounds_alpha=True,
        keeps_lone_factor_wide=True,
        scales_last=False,
        powers_are_products=False,
        rounds_backward_steps=False,
        has_multi_tensor_kernels=False,
        variance_is_in_double=True,
        raises_on_zero_divisor=True,
        converts_inputs_first=True,
    )
    max_product_work = policy.MAX_CPU_PRODUCT_WORK
    reads_indices_on_host = has_cached_waves = takes_splats = True

    def devices(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def describe(self, device: torch.device) -> str:
        return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"

    def target(self, device: torch.device) -> CpuTarget:
        return CpuTarget()
