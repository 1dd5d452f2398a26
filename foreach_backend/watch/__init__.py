"""Watches the Python state around a trial. The walk and the snapshot are native, in csrc/runtime/watch."""
