"""The commands of `python -m foreach_backend`."""
