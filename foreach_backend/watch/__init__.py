"""Finds and undoes what a speculation changes in Python's state, or refuses code for which that cannot be done.

The walk over objects and the snapshot are native, in csrc/runtime/watch. These modules tell them what a piece of code
can reach and what an object holds, and turn what they find into changes.
"""
