"""The op table. Importing a module of rows registers them."""

from . import arithmetic, copies, elementary, logic, reductions
from .overloads import scalar_overload
from .table import ROWS, Form, Layout, Row, Shape, lookup

__all__ = [
    "ROWS",
    "Form",
    "Layout",
    "Row",
    "Shape",
    "arithmetic",
    "copies",
    "elementary",
    "logic",
    "lookup",
    "reductions",
    "scalar_overload",
]
