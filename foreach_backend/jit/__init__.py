"""Compiles the runtime and the kernels, and keeps them on disk."""
