"""The op table. Importing a module of rows registers them."""

from . import arithmetic, copies, draws, elementary, indexing, logic, products, reductions
from .overloads import scalar_overload
from .table import ROWS, Layout, Row, ShapeRule, Variant, lookup

__all__ = [
    "ROWS",
    "Layout",
    "Row",
    "ShapeRule",
    "Variant",
    "arithmetic",
    "copies",
    "draws",
    "elementary",
    "indexing",
    "logic",
    "lookup",
    "products",
    "reductions",
    "scalar_overload",
]
