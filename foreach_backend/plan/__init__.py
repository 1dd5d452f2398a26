"""The planner: from a straight-line program to stages, each one body for one tensor. Every way in uses it."""

from .accumulations import cut_array_accumulations
from .alignment import align_views
from .chains import find_chains
from .dependencies import analyse
from .program import Arrangement, Op, Program, Stage, View
from .spaces import assign_spaces
from .stages import Stages

__all__ = ["Arrangement", "Op", "Program", "Stage", "View", "plan"]


def plan(program: Program) -> list[Stage]:
    """Stages in the order to run them. Stages with equal `time` are independent, unless both are plain."""
    program = assign_spaces(align_views(program))
    links = analyse(program)
    cut_array_accumulations(program, links)
    return Stages(program, links, find_chains(program, links)).build()
