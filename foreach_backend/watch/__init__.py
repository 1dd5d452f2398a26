"""Watches the Python state around a speculation. The walk and the snapshot are native, in csrc/runtime/watch."""
