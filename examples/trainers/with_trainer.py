"""Hugging Face's `Trainer`: hand it a fused optimizer."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import tiny
import torch
from transformers import Trainer, TrainingArguments

import foreach_backend


def train(
    fuse: Callable[[torch.optim.Optimizer], torch.optim.Optimizer], folder: Path, resume: bool = False
) -> torch.nn.Module:
    model = tiny.model()
    optimizer = fuse(torch.optim.AdamW(model.parameters(), lr=0.01))  # the one line
    arguments = TrainingArguments(
        str(folder),
        max_steps=8,
        save_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        lr_scheduler_type="cosine",
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=tiny.samples(), optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-4") if resume else None)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, foreach_backend.explain() as report:
        train(foreach_backend.fuse, Path(folder))
    print(report)
