"""A tiny language model made from a config, and data for it. The recipes beside this file share them."""

from __future__ import annotations

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def model() -> GPT2LMHeadModel:
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 3, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def samples(count: int = 32) -> list[dict[str, torch.Tensor]]:
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]
