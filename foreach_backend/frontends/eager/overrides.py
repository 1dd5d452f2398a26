"""Says which calls could reach a kernel that the user has registered over one of ATen's.

A fused kernel would bypass the user's, so PyTorch runs those calls itself.
"""

from __future__ import annotations

import functools
from pathlib import Path

from ... import config, reasons
from ...compat import extensions, registrations
from ...errors import Unfusable
from ...jit import runtime
from ...ops import lookup
from ...reasons import Reason

# ATen's kernels for the ops of our table call these, and otherwise only other forms of their own op.
BUILDING_BLOCKS = """
    empty empty_like empty_strided scalar_tensor resize zeros_like ones_like fill zero
    to _to_copy clone contiguous copy cat resolve_conj resolve_neg result_type item _local_scalar_dense
    as_strided view _reshape_alias reshape expand narrow select slice squeeze unsqueeze unbind real view_as_real
    abs sub mul div pow eq ne clamp_min clamp_max maximum minimum sum mean linalg_vector_norm linalg__powsum
    _softmax _log_softmax _index_put_impl nonzero nonzero_numpy
""".split()


def family_of(name: str) -> str:
    """Gives a name that an op shares with its aliases, and with its in-place and foreach forms."""
    variant = lookup(name)
    return variant.op_def.name if variant else name.removeprefix("_foreach_").removesuffix("_")


def current() -> frozenset[str]:
    """Gives the families that have a kernel of the user's now. It loads the runtime."""
    prepare()
    return _families(runtime.load().registration_changes(False))


def why_plain(name: str, may_call_any: bool) -> Reason | None:
    reached = current() if may_call_any else current() & {*map(family_of, (name, *BUILDING_BLOCKS))}
    return reasons.OVERRIDDEN.format(min(reached)) if reached else None


def require_building_blocks() -> None:
    """Puts a probe off while a building block has a user's kernel. The probe could fail, and nothing fuses anyway."""
    if reason := why_plain(BUILDING_BLOCKS[0], may_call_any=False):
        raise Unfusable(reason)


@functools.lru_cache(1)
def _families(changes: int) -> frozenset[str]:
    """`changes` counts the registrations so far, and is only the key of the cache."""
    return frozenset(map(family_of, registrations.overridden_operators()))


@functools.cache
def prepare() -> None:
    native = runtime.load()
    # A library that links torch is taken for an extension. Ours link it too, so those are exempt.
    own = str(Path(native.__file__).resolve()), str(config.cache_dir().resolve() / "user-")
    native.describe_extensions(extensions.SYMBOLS, [*extensions.folders_of_torch(), *own])
    registrations.watch(before=native.flush, after=functools.partial(native.registration_changes, True))
