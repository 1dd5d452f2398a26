"""The op table. Importing a module of definitions registers them."""

from . import arithmetic, copies, elementary, indexing, logic, random, reductions  # noqa: F401
from .overloads import scalar_overload
from .table import OPS, OpDef, ShapeRule, StrideRule, Variant, lookup

__all__ = ["OPS", "OpDef", "ShapeRule", "StrideRule", "Variant", "lookup", "scalar_overload"]
