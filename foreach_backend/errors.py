"""The ways fusion can be declined, and how the user hears of a failure."""

import functools
import warnings

from . import config, reasons
from .reasons import Reason


class Unfusable(Exception):
    """A call must run as plain PyTorch."""

    def __init__(self, reason: Reason, refused: bool = False) -> None:
        super().__init__(reason.text)
        self.reason = reason
        self.refused = refused  # PyTorch itself raises


class BuildError(Exception):
    """Native code could not be built or loaded. The message names the remedy."""

    @property
    def reason(self) -> Reason:
        return reasons.BUILD_FAILED.format(self)


class Declined(BuildError):
    """A kernel may not run, for a reason that has a remedy of its own."""

    @property
    def reason(self) -> Reason:
        return self.args[0]  # type: ignore[no-any-return]


class Postponed(Declined):
    """A kernel may not run now, and can be asked for again. It is no failure, so only reports tell of it."""


def fall_back(reason: Reason) -> None:
    """Warns once, or raises each time if the user has asked for that."""
    if config.strict():
        raise RuntimeError(f"foreach_backend: {reason} (an error, since FOREACH_BACKEND_STRICT is set)")
    _warn(reason)


@functools.cache
def _warn(reason: Reason) -> None:
    warnings.warn(f"foreach_backend falls back on plain PyTorch: {reason}", RuntimeWarning, stacklevel=3)
