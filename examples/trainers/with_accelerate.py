"""accelerate: fuse the optimizer before `prepare`, or its wrapper after."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import tiny
import torch
from accelerate import Accelerator

import foreach_backend


def train(
    fuse: Callable[[torch.optim.Optimizer], torch.optim.Optimizer], folder: Path, resume: bool = False
) -> torch.nn.Module:
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model = tiny.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    batches = torch.utils.data.DataLoader(tiny.samples(16), batch_size=2)
    model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, batches, scheduler)
    fuse(optimizer)  # the one line
    if resume:
        accelerator.load_state(str(folder / "0"))
    for epoch in range(resume, 2):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(str(folder / str(epoch)), safe_serialization=False)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, foreach_backend.explain() as report:
        train(foreach_backend.fuse, Path(folder))
    print(report)
