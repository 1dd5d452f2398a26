"""Recognises the unmodified classes of `torch.optim`. Our tests vouch for them, so they need no promise or audit."""

from __future__ import annotations

from typing import Any

import torch

from ...compat import distributed


def is_stock(optimizer: object) -> bool:
    """Looks only at the class. If someone has patched its code, the watcher notices when that code runs."""
    kind = type(optimizer)
    return kind.__module__.split(".")[:2] == ["torch", "optim"] and getattr(torch.optim, kind.__name__, None) is kind


def is_one_call_already(optimizer: Any) -> bool:
    """True for `fused=True` on plain tensors, where a speculation would cost more than the Python that it saves."""
    for group in optimizer.param_groups:
        if not group.get("fused") or distributed.has_dtensor(group["params"]):
            return False
    return True
