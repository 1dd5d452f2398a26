"""The op table. Importing a module of rows registers them."""

from . import arithmetic, copies, elementary, indexing, logic, products, random, reductions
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
    "elementary",
    "indexing",
    "logic",
    "lookup",
    "products",
    "random",
    "reductions",
    "scalar_overload",
]
