"""Fuses a graph that needs gradients, in forward and in backward.

The forward kernels also produce the tensors that eager autograd would save, and nothing else is held. The usual
backward pass is a fused graph over those tensors. An unusual one, such as one of higher order, is run by autograd
itself, on the same saved tensors.
"""

from .function import differentiate
from .halves import split, worth_fusing

__all__ = ["differentiate", "split", "worth_fusing"]
