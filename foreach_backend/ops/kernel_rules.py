"""ATen's kernels for different devices round differently. Each back end says which of these hold for its device."""

from typing import NamedTuple


class KernelRules(NamedTuple):
    # Numbers and 0-dim CPU tensors reach a kernel by value, in the type that it computes in.
    passes_scalars_by_value: bool
    # `alpha` is rounded to the tensors' dtype.
    rounds_alpha: bool
    # `mul` and `div` do not round a number or a one-element tensor on their right.
    keeps_lone_factor_wide: bool
    # `addcmul` and `addcdiv` scale the product or the quotient, not its first factor.
    scales_last: bool
    # Small whole powers are products, which are rounded step by step.
    powers_are_products: bool
    # Backward ops on half types round each step, and their threshold.
    rounds_backward_steps: bool
    # `_foreach_*` ops have kernels of their own, and do not call the single op for each item.
    has_multi_tensor_kernels: bool
    variance_is_in_double: bool
    raises_on_zero_divisor: bool
    # Inputs are first copied to the common dtype, which closes the gaps in their strides.
    converts_inputs_first: bool
