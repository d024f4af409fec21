"""Unfreezing a backbone phase by phase, within one `fit`."""

import gc
from bisect import bisect_right
from typing import TYPE_CHECKING

from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_fer.callbacks.history import HistoryCallback, get_callbacks
from lightning_fer.utils.console import print_lines

if TYPE_CHECKING:
    from lightning_fer.training.image import ImageModel

_INITIAL_LOSS_SCALE = 2.0**16  # GradScaler's default
_MIN_LOSS_SCALE = 2.0**6


def get_phase(start_epochs: list[int], epoch: float) -> int:
    """From 1. An epoch past the end, as SWA adds one, belongs to the last phase that has any."""
    return bisect_right(start_epochs, min(epoch, start_epochs[-1] - 1))


class GradualUnfreezing(Callback):
    """Lightning's BaseFinetuning would freeze layers again on a resume, and leave them out of DDP."""

    def on_train_epoch_start(self, trainer: Trainer, model: "ImageModel") -> None:
        model.phase = get_phase(model.start_epochs, trainer.current_epoch)
        if trainer.current_epoch == model.start_epochs[model.phase - 1]:
            if model.card.history.rows:
                snapshots = get_callbacks(trainer, HistoryCallback)[0].snapshots
                model.load_state_dict(snapshots[model.card.history.find_phase_start_row()["epoch"]], strict=False)
            trainer.optimizers[0].state.clear()
            _reset_collapsed_loss_scale(trainer)
        was_trainable = [parameter.requires_grad for parameter in model.parameters()]
        model.network.train_from(model.train_from[model.phase - 1])
        is_trainable = [parameter.requires_grad for parameter in model.parameters()]
        if isinstance(trainer.strategy, DDPStrategy) and is_trainable != was_trainable:
            # DDP reduces what was trainable when it wrapped the model. Its hooks go with the old wrapper.
            trainer.strategy.model = model
            gc.collect()
            trainer.strategy.configure_ddp()

    def on_train_epoch_end(self, trainer: Trainer, model: "ImageModel") -> None:
        history = model.card.history
        is_phase_end = trainer.current_epoch + 1 in model.start_epochs and trainer.is_last_batch
        if is_phase_end and trainer.is_global_zero and history.rows and history.rows[-1]["phase"] == model.phase:
            best, kept = history.find_best_row(model.phase), history.find_phase_start_row()
            collapse = "" if kept is best else f" It collapsed, so epoch {kept['epoch']} is kept instead."
            print_lines(
                f"Phase {model.phase} of {len(model.epochs)}: best validation accuracy "
                f"{best['val_accuracy']:.2%} in epoch {best['epoch']}.{collapse}"
            )


def _reset_collapsed_loss_scale(trainer: Trainer) -> None:
    """Each step with a NaN loss halves fp16's loss scale, and a scale near 0 never recovers."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled() and scaler.get_scale() < _MIN_LOSS_SCALE:
        scaler.load_state_dict(scaler.state_dict() | {"scale": _INITIAL_LOSS_SCALE})
