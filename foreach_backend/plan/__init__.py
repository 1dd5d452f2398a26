"""The planner: from a straight-line program to stages, each one body for one tensor. Both ways in use it."""

from .chains import find_chains
from .dependencies import analyse
from .folds import fuse_folds
from .program import Op, Place, Program, Stage
from .stages import build_stages

__all__ = ["Op", "Place", "Program", "Stage", "plan"]


def plan(program: Program) -> list[Stage]:
    """Stages in the order to run them. Stages with equal `time` are independent, unless both are plain."""
    program = fuse_folds(program)
    links = analyse(program)
    return build_stages(program, links, find_chains(program, links))
