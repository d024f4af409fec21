"""Recording a model's history, ending on its best epoch, and stopping early."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import Tensor

from lightning_fer.errors import DivergenceError, UserError
from lightning_fer.runs.history import Row

if TYPE_CHECKING:
    from lightning_fer.training.classifier import Classifier
    from lightning_fer.training.plateau import PlateauClassifier


def get_callbacks(trainer: Any, callback_class: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, callback_class)]


class HistoryCallback(Callback):
    """Writes `model.card.history`. Of several validations in one epoch, it keeps the best."""

    def __init__(self) -> None:
        self.snapshots: dict[int, dict[str, Tensor]] = {}  # epoch → weights: the run's and the phase's best
        self._validated_weights: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, model: "Classifier") -> None:
        if not self.snapshots:  # a trained model under a new Trainer begins a new history
            _update_history(model, rows=())
        _step_plateau_schedulers(trainer, model)

    def on_train_batch_end(self, trainer: Trainer, model: "Classifier", *_: object) -> None:
        if model.card.history.weights_epoch is not None:
            _update_history(model, weights_epoch=None)
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate first

    def on_validation_epoch_start(self, trainer: Trainer, model: "Classifier") -> None:
        """A moving average of the weights is loaded now, and no longer when the validation has ended."""
        if trainer.state.fn == "fit":
            self._validated_weights = {key: value.clone() for key, value in model.get_learned_weights().items()}

    def on_validation_end(self, trainer: Trainer, model: "Classifier") -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._record(trainer, model, model.scores)

    def on_train_epoch_end(self, trainer: Trainer, model: "Classifier") -> None:
        """Adds what a subclass has logged. Lightning reduces a training step's values only after the validation."""
        rows = model.card.history.rows
        if not rows or rows[-1]["epoch"] != trainer.current_epoch:
            return
        logged = {name: value.item() for name, value in trainer.callback_metrics.items() if name not in model.scores}
        row = rows[-1] | _replace_non_finite(logged)
        if model.monitor not in row:
            names = ", ".join([*model.scores, *logged])
            raise UserError(f"--model.monitor cannot be {model.monitor}. Choose one of: {names}.")
        _update_history(model, rows=(*rows[:-1], row))
        _step_plateau_schedulers(trainer, model)

    def on_train_end(self, trainer: Trainer, model: "Classifier") -> None:
        """SWA has just loaded its average, which no epoch has scored."""
        is_complete = trainer.current_epoch >= (trainer.max_epochs or 0)
        if get_callbacks(trainer, StochasticWeightAveraging) and is_complete and model.card.history.rows:
            model.eval().on_validation_epoch_start()
            self.on_validation_epoch_start(trainer, model)
            with torch.no_grad():
                for index, batch in enumerate(trainer.val_dataloaders or ()):
                    model.validation_step(trainer.strategy.batch_to_device(batch), index)
            self._record(trainer, model, model.compute_epoch_scores("val") | {"averaged": True})

    def on_fit_end(self, trainer: Trainer, model: "Classifier") -> None:
        if self.snapshots:
            epoch = model.card.history.final_row["epoch"]
            _update_history(model, weights_epoch=epoch)
            model.load_state_dict(self.snapshots[epoch], strict=False)
        model.eval()

    def on_save_checkpoint(self, trainer: Trainer, model: "Classifier", checkpoint: dict[str, Any]) -> None:
        checkpoint["snapshots"] = self.snapshots

    def on_load_checkpoint(self, trainer: Trainer, model: "Classifier", checkpoint: dict[str, Any]) -> None:
        self.snapshots = checkpoint.get("snapshots", {})

    def _record(self, trainer: Trainer, model: "Classifier", scores: dict[str, Any]) -> None:
        epoch, history = trainer.current_epoch, model.card.history
        monitored = model.monitor, model.selection_metric
        scores = {name: scores[name] for name in scores if name in monitored or not name.startswith("val_f1_")}
        row = {"epoch": epoch, "phase": model.phase, **_replace_non_finite(scores)}
        if any(score is None for name, score in row.items() if name.endswith("_loss")):
            if not history.rows or history.rows[0]["phase"] == model.phase:
                raise DivergenceError(
                    f"The loss turned NaN or infinite in epoch {epoch}, and training has stopped. "
                    "Earlier checkpoints are kept. Lower the learning rate, or set --trainer.precision 32."
                )
            row["val_accuracy"] = 0.0  # so that it is never selected, and its phase is rolled back
        earlier_rows = history.rows
        if earlier_rows and earlier_rows[-1]["epoch"] == epoch:
            if history.get_selection_score(row) <= history.get_selection_score(earlier_rows[-1]):
                return
            earlier_rows = earlier_rows[:-1]
        _update_history(model, rows=(*earlier_rows, row), weights_epoch=epoch)
        history = model.card.history
        needed_epochs = {history.final_row["epoch"], history.find_phase_start_row()["epoch"]}
        snapshots = dict(self.snapshots)
        if epoch in needed_epochs:
            snapshots[epoch] = {key: value.cpu() for key, value in self._validated_weights.items()}
        self.snapshots = {needed: snapshots[needed] for needed in needed_epochs}


class HistoryEarlyStopping(Callback):
    """Early stopping from the history. Lightning's would replace the user's own, and train on after a resume."""

    def on_train_epoch_end(self, trainer: Trainer, model: "PlateauClassifier") -> None:
        history = model.card.history
        if model.patience and history.rows and not get_callbacks(trainer, StochasticWeightAveraging):
            epoch_count = history.count_epochs_without_improvement(model.monitor, model.monitor_mode)
            trainer.should_stop |= epoch_count >= model.patience

    on_train_start = on_train_epoch_end


def _update_history(model: "Classifier", **changes: Any) -> None:
    model.update_card(history=replace(model.card.history, **changes))


def _replace_non_finite(scores: Row) -> Row:
    """By None, because JSON has no NaN."""
    return {name: score if math.isfinite(score) else None for name, score in scores.items()}


def _step_plateau_schedulers(trainer: Trainer, model: "Classifier") -> None:
    """Lightning steps such a scheduler only after the checkpoint is written, so a resumed run would miss a step."""
    for config in trainer.lr_scheduler_configs:
        for row in model.card.history.rows[config.scheduler.last_epoch :] if config.reduce_on_plateau else ():
            if config.monitor in row:
                score: Any = math.nan if row[config.monitor] is None else row[config.monitor]
                config.scheduler.step(score)
