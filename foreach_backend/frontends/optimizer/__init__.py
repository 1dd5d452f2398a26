"""`fuse(optimizer)`, which runs each step of an optimizer in a block or once per shape."""

from .step import fuse_step, is_optimizer

__all__ = ["fuse_step", "is_optimizer"]
