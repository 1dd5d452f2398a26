"""Rounding to bfloat16 on the CPU must keep a NaN's low bits from carrying. Most values cannot have any."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..dtypes import is_integral
from ..ir import Body, Code

_ROUND = "round_BFloat16({0})"


def drop_needless_checks(body: Body) -> Body:
    """Arithmetic gives one of its operands' NaNs, or the default one, so clear low bits stay clear."""
    clear: list[bool] = []
    instrs = list(body.instrs)
    for index, (code, dtype, args, detail) in enumerate(instrs):
        operands_clear = all(clear[arg] for arg in args)
        if detail == _ROUND and operands_clear:
            instrs[index] = instrs[index]._replace(detail="round_clear_BFloat16({0})")
        computed = code is Code.EXPR and operands_clear and "bit_cast" not in str(detail) and dtype != torch.float16
        # The runtime passes any NaN among the numbers as the default one.
        clear.append(computed or code is Code.NUMBER or dtype == torch.bfloat16 or is_integral(dtype))
    return replace(body, instrs=tuple(instrs))
