"""The unmodified classes of `torch.optim`. Our tests vouch for them, so they need no promise and no audit."""

from __future__ import annotations

from typing import Any

import torch

from ...compat import distributed


def is_stock(optimizer: object) -> bool:
    """Whether its code has been patched shows as that runs."""
    kind = type(optimizer)
    return kind.__module__.split(".")[:2] == ["torch", "optim"] and getattr(torch.optim, kind.__name__, None) is kind


def is_one_call_already(optimizer: Any) -> bool:
    """Then a speculation costs more than the Python that it saves, unless that is DTensor's."""
    for group in optimizer.param_groups:
        if not group.get("fused") or any(map(distributed.local_parts, group["params"][:1])):
            return False
    return True
