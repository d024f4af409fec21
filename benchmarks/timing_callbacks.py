"""Timing callbacks for lightning-fer and for the plain Lightning reference."""

from typing import Any

import torch
from lightning import Callback, Trainer
from timer import Timer


class PhaseTimer(Callback):
    """Times each batch on a CPU. On a GPU it times whole epochs, because synchronizing each step would slow it down."""

    def __init__(self) -> None:
        self.timer = Timer()
        self.item_count = 0
        self.last_validated_phase = 0

    def on_train_epoch_start(self, trainer: Trainer, model: Any) -> None:
        if trainer.current_epoch:
            self.timer.record("between epochs")
        self.timer.restart()

    def on_train_batch_end(self, trainer: Trainer, model: Any, _: Any, batch: Any, batch_idx: int) -> None:
        self._record_batch(f"train {model.phase}", model, batch, batch_idx + 1 == trainer.num_training_batches)

    def on_validation_batch_end(self, trainer: Trainer, model: Any, _: Any, batch: Any, batch_idx: int) -> None:
        # From a phase's second epoch on, the frozen layers' outputs for these images may be cached.
        section = f"validation {model.phase}" if self.last_validated_phase == model.phase else "validation"
        if batch_idx + 1 == trainer.num_val_batches[0]:
            self.last_validated_phase = model.phase
        self._record_batch(section, model, batch, batch_idx + 1 == trainer.num_val_batches[0])

    def on_train_end(self, *_: Any) -> None:
        self.timer.report()

    def _record_batch(self, section: str, model: Any, batch: Any, is_last: bool) -> None:
        self.item_count += len(batch["label"])
        if model.device.type == "cuda" and is_last:
            torch.cuda.synchronize()
        if model.device.type == "cpu" or is_last:
            self.timer.record(section, self.item_count)
            self.item_count = 0


class EpochTimer(Callback):
    """Times one interval, from the start of the second epoch to the end of training."""

    def on_train_epoch_start(self, trainer: Trainer, model: Any) -> None:
        if trainer.current_epoch == 1:
            self.timer = Timer()

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        self.timer.record("epoch", trainer.current_epoch - 1)
        self.timer.report()
