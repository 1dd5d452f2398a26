"""What leans on a GPU's driver or libraries beyond a plain launch. Each is on only if this model passes its probe."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from .. import reasons
from ..errors import BuildError, Postponed, fall_back
from ..jit import runtime
from ..reasons import Reason
from . import backend_of, trials

_failures: dict[tuple[str, torch.device], Reason | None] = {}


def verdict(name: str, device: torch.device) -> bool | None:
    """For csrc/runtime/launch/features.cpp. It is None if the probe cannot run now."""
    try:
        return _passes(name, partial(PROBES[name], device), device)
    except Postponed:
        return None
    except BuildError:  # the device can have no kernels either, and their build tells the user why
        return False


def takes_side_streams(check: Callable[[Callable[[torch.Tensor], None]], None], device: torch.device) -> bool:
    """`check` is that of any kernel that has passed on the default stream. Raises Postponed."""
    return _passes("launching on side streams", partial(_side_stream, check, device), device)


def probed_on(device: torch.device) -> dict[str, Reason | None]:
    """The features that this process has asked for, and why each is off."""
    return {name: reason for (name, own), reason in _failures.items() if own == device}


def _passes(name: str, probe: Callable[[], None], device: torch.device) -> bool:
    if (name, device) not in _failures:
        cause, model = trials.why_failed(name, probe, device), backend_of(device).target(device).model
        reason = reasons.FAILED_PROBE.format(f"{name} on {model}", torch.__version__, cause)
        _failures[name, device] = reason if cause else None
    if failure := _failures[name, device]:
        fall_back(failure)
    return failure is None


def _side_stream(check: Callable[[Callable[[torch.Tensor], None]], None], device: torch.device) -> None:
    def overwrite_late(memory: torch.Tensor) -> None:
        """A launch that went to another stream would overtake this copy, and lose its results."""
        saved = memory.clone()
        torch.ones(1 << 15, 2, dtype=torch.float32, device=device).cumsum(0)  # slow, as each column is one thread's
        memory.copy_(saved)

    with torch.Stream(device):
        check(overwrite_late)


def _placeholder_memory(device: torch.device) -> None:
    """ATen must be able to write and read it, also from one page into the next."""
    memory = runtime.load().placeholder_tensor(5 << 20, device)
    if memory is None:
        raise MemoryError
    extremes = torch.stack(memory.fill_(7).aminmax())
    if extremes.tolist() != [7, 7]:
        raise AssertionError("it does not hold what was written")


def _batched_products(device: torch.device) -> None:
    """The matrices hold small whole numbers, so every order of summation gives the same bits in any precision."""
    generator = torch.Generator().manual_seed(0)
    given = torch.randint(-2, 3, (3, 4, 24, 24), generator=generator).float()
    addends, firsts, seconds = given.to(device, non_blocking=True)
    # The addends lie evenly, the first factors must be gathered, and the second ones are transposed.
    calls = zip(addends, [x.clone() for x in firsts], seconds.mT)
    got = runtime.load().ProductCalls("addmm", -1)(tuple(x for call in calls for x in (*call, 2, 3)))
    if not torch.equal(torch.stack(got).cpu(), torch.baddbmm(given[0], given[1], given[2].mT, beta=2, alpha=3)):
        raise AssertionError("a batch gives wrong values")


PROBES = {"placeholder memory": _placeholder_memory, "batching products": _batched_products}
