"""Validation of a model's arguments and data, which would otherwise give a wrong result silently."""

from typing import TYPE_CHECKING

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor

from lightning_fer.data.inputs import INPUTS, SEQUENCE
from lightning_fer.data.loader import Batch
from lightning_fer.data.modules import ExpressionData
from lightning_fer.data.sequences import SEQUENCE_LENGTH
from lightning_fer.errors import UserError
from lightning_fer.runs.history import Mode
from lightning_fer.schema import FEA_NAMES, IMAGE_SIZE
from lightning_fer.training.metrics import infer_mode, list_score_names

if TYPE_CHECKING:
    from lightning_fer.training.classifier import Classifier


def check_trainer(trainer: Trainer) -> None:
    if trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
        raise UserError(
            f"--trainer.precision cannot be {trainer.precision}: weights are kept in fp32. "
            "Choose 32, bf16-mixed or 16-mixed."
        )
    if not isinstance(trainer.strategy, DDPStrategy | SingleDeviceStrategy):
        raise UserError("Several devices run on plain DDP. Leave out --trainer.strategy, or set it to ddp.")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise UserError(f"--model.{name} must be above 0, got {value}.")


def check_non_negative(**values: float) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise UserError(f"--model.{name} must be 0 or more, got {value}.")


def check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < 1:
            raise UserError(f"--model.{name} must be in [0, 1), got {value}.")


def check_monitor(model: "Classifier") -> None:
    """Runs before training. A subclass may log further scores, so its monitor is checked after the first epoch."""
    names = ["lr", "train_loss", "train_accuracy", *list_score_names(model.metrics, model.classes)]
    if type(model).__module__.startswith("lightning_fer.") and model.monitor not in names:
        raise UserError(f"--model.monitor cannot be {model.monitor}. Choose one of: {', '.join(names)}.")


def check_selection_metric(model: "Classifier") -> Mode:
    """Return whether the best epoch minimizes or maximizes it."""
    names = list_score_names(model.metrics, model.classes)
    modes = {name: mode for name in names if (mode := infer_mode(model.metrics, name))}
    if model.selection_metric not in modes:
        raise UserError(
            f"--model.selection_metric cannot be {model.selection_metric}. Choose one of: {', '.join(modes)}."
        )
    return modes[model.selection_metric]


def check_data(model: "Classifier", data: ExpressionData) -> None:
    if model.inputs != data.inputs:
        raise UserError(
            f"The model takes {' and '.join(model.inputs)}, but {type(data).__name__} gives "
            f"{' and '.join(data.inputs) or 'nothing'}. Use the data section of the model's own config."
        )
    features = model.card.features
    if not all(INPUTS[name].is_image for name in model.inputs) and data.features != features:
        raise UserError(
            f"The model takes the features {', '.join(features[:4])}, ... ({len(features)} in all), "
            "and --data.features lists others. Leave that option out."
        )


def check_labels(model: "Classifier", labels: Tensor) -> None:
    """A user-defined DataLoader has no class names, so compare its label indices with the model's classes."""
    actual, expected = set(labels.unique().tolist()), set(range(len(model.classes)))
    if actual - expected or (actual and not model.card.classes and actual != expected):
        raise UserError(
            f"The training labels are {sorted(actual)[:12]}, and the model has the {len(expected)} classes "
            f"{', '.join(model.classes)}. Name the class of each label, from 0 up, as in classes=['frown', 'smile']."
        )


def check_batch(model: "Classifier", batch: Batch) -> None:
    for name in model.inputs:
        if name not in batch:
            raise UserError(f"The model takes batches like {{'{name}': ..., 'label': ...}}, and lacks '{name}'.")
        value, width = batch[name], len(model.card.features or FEA_NAMES)
        if not INPUTS[name].is_image and value.shape[-1] != width:
            raise UserError(f"The model takes {width} features, and got {value.shape[-1]}. Name them: features=[...].")
        if name == SEQUENCE.name and value.shape[1:] != (SEQUENCE_LENGTH, width):
            raise UserError(
                f"The model takes sequences of [{SEQUENCE_LENGTH}, {width}], and got {list(value.shape[1:])}."
            )
        if INPUTS[name].is_image and (
            value.shape[1:] != (3, IMAGE_SIZE, IMAGE_SIZE) or value.min() < 0 or value.max() <= 1
        ):
            raise UserError(
                f"The model takes images of [3, {IMAGE_SIZE}, {IMAGE_SIZE}] with values of 0 to 255, and normalizes "
                f"them by itself. These are {list(value.shape[1:])}, from {value.min():g} to {value.max():g}."
            )
