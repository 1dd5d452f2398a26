"""Runs Python once for each class of rows. The native half is in csrc/runtime/map."""

from .map import foreach_map

__all__ = ["foreach_map"]
