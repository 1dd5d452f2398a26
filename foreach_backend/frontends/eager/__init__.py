"""Eager mode: the Python side of the recorder in csrc/runtime."""
