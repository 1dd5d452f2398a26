"""`fuse(optimizer)`."""

from .step import fuse_step

__all__ = ["fuse_step"]
