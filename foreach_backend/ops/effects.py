"""How an ATen op that runs as plain PyTorch touches its tensors. Every way in asks here."""

from __future__ import annotations

import functools
import re
from enum import IntEnum
from typing import Any

import torch

from ..compat import aten
from .opaque import FALLIBLE_SOLVERS, PRODUCTS, SOLVERS, SORTS


class Access(IntEnum):
    VIEW = 0  # touches no data, except through other ops
    METADATA = 1
    READ = 2
    READ_WRITE = 3
    EVERYTHING = 4


_VIEWS = frozenset(
    """_unsafe_view type_as view_as reshape_as expand_as t_ transpose_ squeeze_ unsqueeze_ as_strided_ detach_
    requires_grad_ retain_grad data set_data size stride numel dim is_complex is_floating_point is_signed is_conj
    is_neg is_leaf is_same_size is_set_to is_pinned is_contiguous is_nonzero item result_type promote_types output_nr
    _version _has_compatible_shallow_copy_type broadcast_tensors view_as_real view_as_complex
    linalg_norm frobenius_norm matmul linalg_matmul tensordot outer cosine_similarity""".split()
)
ALLOCATIONS = frozenset(
    """empty empty_like empty_strided empty_permuted new_empty new_empty_strided scalar_tensor zeros ones full
    new_zeros new_ones new_full""".split()
)
_RANDOM_LIKE = frozenset(("rand_like", "randn_like", "randint_like"))
HOST_READS = frozenset(("_local_scalar_dense", "equal", "allclose"))
BOOKKEEPING = frozenset(("set_", "resize_", "resize_as_", "record_stream"))
_NOT_COUNTED = ALLOCATIONS | HOST_READS | BOOKKEEPING | {"item", "tensor", "lift_fresh_copy", "shallow_copy_data_"}
SIZE_QUERIES = frozenset(("size", "shape", "numel", "nelement", "dim", "ndim", "sym_size", "sym_numel"))
STRIDE_QUERIES = frozenset(("stride", "sym_stride", "storage_offset", "sym_storage_offset", "is_contiguous"))
# After one of these, a tensor has other sizes, strides or flags than before.
RESHAPING = BOOKKEEPING - {"record_stream"} | frozenset(
    """t_ transpose_ squeeze_ unsqueeze_ swapdims_ swapaxes_ as_strided as_strided_ requires_grad_ detach_
    resize_storage_bytes_ set_data shallow_copy_data_""".split()
)
# Whether these return their operand or a copy depends on its strides.
COPY_BY_STRIDES = frozenset(("contiguous", "reshape", "reshape_as", "flatten", "ravel"))
# They raise by the values that they find, and programs count on that coming before the writes that follow.
CHECKS_VALUES = re.compile(r"_?assert|_linalg_check|cholesky|inverse|linalg_(?!.*norm)")
# They wait for the stream in some uses: a copy between devices, or a mask for an index.
_SOMETIMES_WAIT = re.compile(r"_to_copy|(_foreach_)?copy_|_?index_put.*|where|nonzero.*|argwhere|_?unique.*")
_REACHES_PAST_ITS_VIEW = re.compile(r"as_strided|_reshape_alias|_scatter$|^_unsafe|^unsafe|^_nested|^_sparse")
# Their schemas do not mark what they write.
_QUIET_WRITERS = ("batch_norm", "instance_norm", "rrelu", "fused_moving_avg")


def access_of(name: str, overload: Any) -> Access:
    schema = aten.schema(overload)
    # As Dynamo spells `p.data = new`.
    if name == "shallow_copy_data_" or (name, schema.overload_name) == ("set_", "source_Tensor"):
        return Access.METADATA
    if name in BOOKKEEPING:
        return Access.READ_WRITE
    if name in _VIEWS or is_view(schema):
        return Access.VIEW
    if name == "_backward":
        return Access.EVERYTHING
    if schema.is_mutable or hides_a_write(name) or _REACHES_PAST_ITS_VIEW.search(name):
        return Access.READ_WRITE
    only_shape = name in _RANDOM_LIKE and "Tensor" not in schema.overload_name
    return Access.METADATA if name in ALLOCATIONS or only_shape else Access.READ


class Role(IntEnum):
    """What the recorder must know of a few ops beyond their access."""

    OTHER = 0
    LEAVES_EMPTY = 1  # its result holds nothing in particular
    REBINDS = 2  # it is asked on the way to `tensor.data = other`
    LIFTS = 3  # it announces the result of `torch.tensor`
    DETACHES = 4
    ADDS_IN_PLACE = 5
    FILLS_AT_RANDOM = 6  # it allocates a tensor, and fills it by a random op in place
    DRAWS_IN_PLACE = 7  # it is such an op, and takes only numbers besides
    MULTIPLIES = 8
    STACKS = 9
    SUMS = 10
    AVERAGES = 11
    CONCATENATES = 12
    READS_NUMBER = 13
    READS_TRUTH = 14
    COMPARES_ALL = 15
    STEPS_LISTS = 16  # the step of a `fused=True` optimizer, which bumps no version
    ALL_REDUCES = 17
    ALL_GATHERS = 18
    REDUCE_SCATTERS = 19
    WAITS = 20  # for a functional collective, now or at the result's first use
    MAKES_NEW_ZEROS = 21
    RESHAPES = 22  # of a contiguous tensor, it is a view whatever the sizes are
    PERMUTES = 23  # it is a view that only moves, adds or drops dimensions
    ADDS_NOISE = 24  # it draws around a tensor of means, with one number for the deviation
    SOLVES = 25
    SOLVES_OR_RAISES = 26
    SORTS = 27
    ALL_TO_ALLS = 28  # DTensor's, which moves a shard to another dimension


_ROLES = {
    **{name: Role.LEAVES_EMPTY for name in ALLOCATIONS if "empty" in name},
    **dict.fromkeys((*_RANDOM_LIKE, "rand", "randn", "randint"), Role.FILLS_AT_RANDOM),
    "_has_compatible_shallow_copy_type": Role.REBINDS,
    **dict.fromkeys(("view_as", "reshape", "reshape_as", "flatten", "ravel"), Role.RESHAPES),
    **dict.fromkeys("t transpose permute numpy_T mT unsqueeze squeeze alias".split(), Role.PERMUTES),
    "new_zeros": Role.MAKES_NEW_ZEROS,
    "lift_fresh": Role.LIFTS,
    "detach": Role.DETACHES,
    "add_": Role.ADDS_IN_PLACE,
    **dict.fromkeys(
        "uniform_ normal_ random_ exponential_ cauchy_ log_normal_ geometric_".split(), Role.DRAWS_IN_PLACE
    ),
    **{name + suffix: Role.MULTIPLIES for name in PRODUCTS for suffix in ("", "_")},
    **dict.fromkeys(SOLVERS, Role.SOLVES),
    **dict.fromkeys(FALLIBLE_SOLVERS, Role.SOLVES_OR_RAISES),
    **dict.fromkeys(SORTS, Role.SORTS),
    "stack": Role.STACKS,
    "cat": Role.CONCATENATES,
    "item": Role.READS_NUMBER,
    "_local_scalar_dense": Role.READS_NUMBER,
    "is_nonzero": Role.READS_TRUTH,
    **dict.fromkeys(("equal", "allclose"), Role.COMPARES_ALL),
    "sum": Role.SUMS,
    "mean": Role.AVERAGES,
    **dict.fromkeys(("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"), Role.STEPS_LISTS),
    "all_reduce": Role.ALL_REDUCES,
    "all_gather_into_tensor": Role.ALL_GATHERS,
    "reduce_scatter_tensor": Role.REDUCE_SCATTERS,
    "shard_dim_alltoall": Role.ALL_TO_ALLS,
    **dict.fromkeys(("wait_tensor", "_wrap_tensor_autograd"), Role.WAITS),
}
_ROLES_OF_OVERLOADS = {
    ("view", ""): Role.RESHAPES,
    ("bernoulli", "p"): Role.FILLS_AT_RANDOM,
    ("normal", "Tensor_float"): Role.ADDS_NOISE,
    ("normal", "float_float"): Role.FILLS_AT_RANDOM,
    ("bernoulli_", "float"): Role.DRAWS_IN_PLACE,
}


def role_of(name: str, overload: Any) -> Role:
    schema = aten.schema(overload)
    role = _ROLES_OF_OVERLOADS.get((name, schema.overload_name)) or _ROLES.get(name, Role.OTHER)
    gives_new_tensors = role in (Role.FILLS_AT_RANDOM, Role.SOLVES, Role.SOLVES_OR_RAISES, Role.SORTS)
    return Role.OTHER if gives_new_tensors and schema.is_mutable else role


def is_view(schema: torch.FunctionSchema) -> bool:
    """Also true of ops such as `reshape` and `to`, which copy where they must."""
    tensors = [argument for argument in schema.arguments if "Tensor" in str(argument.type)]
    aliases = len(tensors) == 1 or schema.name == "aten::to"
    return aliases and tensors[0].alias_info is not None and not schema.is_mutable


@functools.cache
def hides_a_write(name: str) -> bool:
    """TorchScript's ops on lists, such as its `sort`, share names with ATen's and do not count."""
    arguments = (argument for overload in overloads(name) for argument in aten.schema(overload).arguments)
    written = (argument for argument in arguments if argument.is_write and not argument.is_out)
    return any(word in name for word in _QUIET_WRITERS) or any(not isinstance(x.type, torch.ListType) for x in written)


def is_computation(name: str | None) -> bool:
    """Reports do not count allocations, bookkeeping and reads by the host."""
    return name not in _NOT_COUNTED


def is_random(overload: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in overload.tags


def may_read_to_host(overload: Any) -> bool:
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(overload.tags)


def may_wait(name: str, overload: Any) -> bool:
    """It may make the host wait for a device's stream."""
    return bool(may_read_to_host(overload) or CHECKS_VALUES.match(name) or _SOMETIMES_WAIT.fullmatch(name))


@functools.cache
def overloads(name: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []
