"""The ATen ops that may be recorded without a kernel, and run between launches.

No tag tells them from the rest. Such an op gives new tensors whose sizes do not depend on values, or writes only what
its schema says. It draws no random numbers, reads nothing outside its operands' elements, and follows no setting that
can change in a block. It never raises because of values, on any device. So ops that take an index are missing, and so
are most of `linalg`, `histc`, `cov`, `mvlgamma` and convolutions.
"""

from __future__ import annotations

import torch

from .table import lookup

PRODUCTS = frozenset(("mm", "bmm", "addmm", "baddbmm"))  # they have a batching rule
# So have these, whose matrices may be stacked. None of the first raises because of values, unless it is asked to.
SOLVERS = frozenset(
    """linalg_qr linalg_cholesky_ex linalg_inv_ex linalg_solve_ex linalg_lu_factor_ex linalg_solve_triangular
    cholesky_solve linalg_det linalg_slogdet""".split()
)
# These can, so only a speculation records them, which runs them before it writes anything.
FALLIBLE_SOLVERS = frozenset(
    """linalg_eigh linalg_eigvalsh linalg_eig linalg_eigvals linalg_svd linalg_svdvals svd linalg_cholesky cholesky
    cholesky_inverse linalg_inv inverse linalg_pinv pinverse linalg_solve linalg_lu linalg_lu_factor linalg_lu_solve
    triangular_solve""".split()
)
SORTS = frozenset(("sort", "argsort"))
BATCHED = PRODUCTS | SOLVERS | FALLIBLE_SOLVERS | SORTS

_ELEMENTWISE = """
    angle complex polar conj_physical _conj_physical deg2rad rad2deg digamma polygamma erfinv i0 igamma igammac sinc
    logit logaddexp logaddexp2 xlogy float_power frexp ldexp nextafter fmax fmin gcd lcm heaviside signbit isclose
    isneginf isposinf isreal bucketize isin
    celu elu selu gelu glu hardshrink softshrink hardsigmoid hardswish hardtanh relu6 leaky_relu log_sigmoid mish silu
    threshold _prelu_kernel native_dropout_backward
"""
_SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_i0 modified_bessel_i1 modified_bessel_k0
    modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0 chebyshev_polynomial_t
    chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w shifted_chebyshev_polynomial_t
    shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w hermite_polynomial_h
    hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p digamma psi polygamma entr erf erfc erfcx erfinv
    exp2 expit expm1 gammainc gammaincc gammaln i0 i0e i1 i1e log1p log_ndtr logit logsumexp ndtr ndtri round sinc
    xlog1py xlogy zeta
"""
_ORDER_AND_TOTALS = """
    sort argsort msort topk kthvalue median nanmedian mode quantile nanquantile argmax argmin max min aminmax
    cumsum cumprod cummax cummin logcumsumexp logsumexp prod nansum nanmean std_mean var_mean trace dist renorm
    diff gradient trapezoid trapz cumulative_trapezoid _safe_softmax _softmax_backward_data _log_softmax_backward_data
"""
_COPIES = """
    cat concat concatenate hstack vstack dstack row_stack column_stack block_diag flip fliplr flipud roll rot90 repeat
    tile tril triu diag diag_embed diagflat constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im
    alias_copy diagonal_copy expand_copy narrow_copy permute_copy squeeze_copy t_copy transpose_copy unbind_copy
    unfold_copy unsqueeze_copy view_copy split_with_sizes_copy
"""
_ALGEBRA = """
    mv addmv addr addbmm vdot kron cross linalg_cross linalg_vecdot linalg_vander linalg_householder_product linalg_qr
    geqrf ormqr linalg_solve_triangular det logdet slogdet linalg_det linalg_slogdet _cdist_forward _pdist_forward
    _fft_c2c _fft_c2r _fft_r2c
"""
_FOURIER = "fft fft2 fftn hfft hfft2 hfftn ifft ifft2 ifftn ihfft ihfft2 ihfftn irfft irfft2 irfftn rfft rfft2 rfftn"
_FOURIER += " fftshift ifftshift"
_LAYERS = """
    native_layer_norm native_group_norm avg_pool1d avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy_with_logits
"""

LISTED = PRODUCTS.union(
    " ".join((_ELEMENTWISE, _ORDER_AND_TOTALS, _COPIES, _ALGEBRA, _LAYERS)).split(),
    (f"special_{name}" for name in _SPECIAL.split()),
    (f"fft_{name}" for name in _FOURIER.split()),
)

# Ops of the table are opaque in the forms that no kernel takes, but these check a divisor or a value, or move data.
_NEVER = frozenset(("div", "floor_divide", "remainder", "fmod", "fill", "masked_fill", "copy"))


def is_opaque(name: str, schema: torch.FunctionSchema) -> bool:
    if any(x.name == "q" and "Tensor" in str(x.type) for x in schema.arguments):  # a quantile, whose range is checked
        return False
    if name.removesuffix("_") in LISTED:
        return True
    variant = lookup(name)
    if variant is None or variant.foreach or not schema.name.startswith("aten::"):
        return False
    return not variant.op_def.shape.is_indexed and variant.op_def.name not in _NEVER
