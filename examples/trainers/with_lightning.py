"""Lightning: fuse the optimizer in `configure_optimizers`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import tiny
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import foreach_backend

Fuse = Callable[[torch.optim.Optimizer], torch.optim.Optimizer]


class Module(lightning.LightningModule):
    def __init__(self, fuse: Fuse) -> None:
        super().__init__()
        self.model, self.fuse = tiny.model().train(), fuse

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        optimizer = self.fuse(torch.optim.AdamW(self.parameters(), lr=0.01))  # the one line
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def train(fuse: Fuse, folder: Path, resume: bool = False) -> torch.nn.Module:
    module = Module(fuse)
    trainer = lightning.Trainer(
        max_epochs=2,
        devices=1,
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
    )
    batches = torch.utils.data.DataLoader(tiny.samples(16), batch_size=2)
    trainer.fit(module, batches, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return module.model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, foreach_backend.explain() as report:
        train(foreach_backend.fuse, Path(folder))
    print(report)
