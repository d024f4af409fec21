"""The image model in plain Lightning: timm, a DataLoader with workers, and fp32.

usage: reference_lightning.py DATA ACCELERATOR EPOCHS_PER_PHASE STEPS
"""

import math
import os
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from lightning import LightningModule, Trainer
from timing_callbacks import PhaseTimer
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

PHASES = ("classifier", "blocks.6", "blocks.5", "blocks.2", "conv_stem")
AUGMENT = [
    v2.RandomHorizontalFlip(),
    v2.RandomAffine(36, (0.05, 0.05), (0.9, 1.1), interpolation=v2.InterpolationMode.BILINEAR),
    v2.ColorJitter(0.1, 0.1),
]
NORMALIZE = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


class Model(LightningModule):
    def __init__(self, epochs_per_phase: int, labels: list[int]) -> None:
        super().__init__()
        self.epochs_per_phase = epochs_per_phase
        self.network = timm.create_model("efficientnet_b0", num_classes=7, drop_rate=0.2, drop_path_rate=0.2)
        inverse = 1 / torch.tensor(labels).bincount()
        self.loss = nn.CrossEntropyLoss(inverse / inverse.sum(), reduction="none")

    def on_train_epoch_start(self) -> None:
        self.phase = 1 + self.current_epoch // self.epochs_per_phase
        is_trainable = False
        for name, module in self.network.named_modules():
            is_trainable |= name == PHASES[self.phase - 1]
            is_norm = isinstance(module, nn.BatchNorm2d)
            module.training = not is_norm
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad = is_trainable and not is_norm

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.loss(self.network(batch["image"]), batch["label"]).mean()

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_accuracy", (self.network(batch["image"]).argmax(1) == batch["label"]).float().mean())

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), 1e-4, eps=1e-7)


def collate(samples: list) -> dict[str, Tensor]:
    return dict(zip(("image", "label"), default_collate(samples), strict=True))


def create_loader(directory: Path, training: bool) -> Any:
    images = ImageFolder(directory, v2.Compose(AUGMENT * training + NORMALIZE))
    workers = min(math.ceil((os.cpu_count() or 1) / 2), 8)
    return DataLoader(
        images,
        32,
        training,
        num_workers=workers,
        collate_fn=collate,
        persistent_workers=True,
        pin_memory=torch.cuda.is_available(),
    )


if __name__ == "__main__":
    root, epochs, steps = Path(sys.argv[1], "emoji-hero-vr-db-si"), int(sys.argv[3]), int(sys.argv[4])
    train, validation = create_loader(root / "training_set", True), create_loader(root / "validation_set", False)
    Trainer(
        accelerator=sys.argv[2],
        devices=1,
        max_epochs=epochs * len(PHASES),
        limit_train_batches=steps,
        limit_val_batches=steps,
        num_sanity_val_steps=0,
        callbacks=[PhaseTimer()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Model(epochs, train.dataset.targets), train, validation)
