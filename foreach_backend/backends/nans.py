"""Rounding to bfloat16 on the CPU must keep a NaN's low bits from carrying. Most values cannot have any."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..ir.body import Body
from ..ir.dtypes import is_integral
from ..ir.opcodes import Opcode

_OPAQUE = (Opcode.LOAD, Opcode.BITCAST, Opcode.MATH, Opcode.REDUCE, Opcode.ACCUMULATE)


def drop_needless_checks(body: Body) -> Body:
    """Arithmetic gives one of its operands' NaNs, or the default one, so clear low bits stay clear."""
    clear: list[bool] = []
    instrs = list(body.instrs)
    for index, (opcode, dtype, args, _) in enumerate(instrs):
        operands_clear = all(clear[arg] for arg in args)
        if opcode is Opcode.CAST and dtype == torch.bfloat16 and operands_clear:
            instrs[index] = instrs[index]._replace(detail=True)
        # The runtime passes any NaN among the numbers as the default one.
        computed = opcode not in _OPAQUE and operands_clear and dtype != torch.float16
        clear.append(computed or dtype == torch.bfloat16 or is_integral(dtype))
    return replace(body, instrs=tuple(instrs))
