"""The scores that the models log. Their states are counts and sums, and so exact on any number of ranks."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.nn import functional
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassF1Score, MulticlassRecall

from lightning_fer.runs.history import Mode


class BalancedAccuracy(MulticlassRecall):
    """torchmetrics' macro recall would count a class that is predicted but never occurs."""

    def compute(self: Any) -> Tensor:
        return (self.tp / (self.tp + self.fn)).nanmean()


class CrossEntropy(MeanMetric):
    higher_is_better: Any = False

    def update(self, logits: Tensor, labels: Tensor) -> None:  # type: ignore[override]
        super().update(functional.cross_entropy(logits, labels, reduction="none"))


class TrainingScores:
    """Collects an epoch's logits, because a metric in each step would make the host wait for the device."""

    def __init__(self) -> None:
        self.learning_rate: float | None = None  # of the latest optimizer step
        self._batches: list[tuple[Tensor, Tensor]] = []

    def update(self, logits: Tensor, batch: dict[str, Any]) -> None:
        """A mixed example is scored by the label that has the larger share."""
        labels = batch["label"]
        if "mixing_weight" in batch:
            labels = torch.where(batch["mixing_weight"] < 0.5, labels[batch["mixing_index"]], labels)
        self._batches.append((logits.detach(), labels))

    def pop(self, trainer: Trainer) -> dict[str, float]:
        """The scores of all ranks since the previous call. A subclass's own `training_step` yields only `lr`."""
        scores = {} if self.learning_rate is None else {"lr": float(self.learning_rate)}
        if self._batches:
            logits, labels = map(torch.cat, zip(*self._batches, strict=True))
            loss = functional.cross_entropy(logits, labels, reduction="sum")  # unweighted, as the validation loss is
            sums = torch.stack([loss, (logits.argmax(1) == labels).sum(), torch.full_like(loss, len(labels))])
            loss_sum, correct_count, count = trainer.strategy.reduce(sums, reduce_op="sum").tolist()
            scores |= {"train_loss": loss_sum / count, "train_accuracy": correct_count / count}
        self.learning_rate, self._batches = None, []
        return scores


def create_default_metrics(class_count: int) -> MetricCollection:
    options: dict[str, Any] = {"num_classes": class_count, "validate_args": False}
    return MetricCollection(
        {
            "loss": CrossEntropy(nan_strategy="disable"),
            "confusion": MulticlassConfusionMatrix(**options),
            "macro_f1": MulticlassF1Score(**options),
            "balanced_accuracy": BalancedAccuracy(**options),
            "f1": MulticlassF1Score(average=None, **options),
        }
    )


def list_score_names(metrics: MetricCollection, classes: list[str], prefix: str = "val") -> list[str]:
    """Those of the default metrics, and of any further one that has a single value."""
    names = ["accuracy", *(name for name in map(str, metrics) if name not in ("confusion", "f1"))]
    return [f"{prefix}_{name}" for name in (*names, *(f"f1_{name}" for name in classes))]


def infer_mode(metrics: MetricCollection, score_name: str) -> Mode | None:
    """From the metric's `higher_is_better`. Any other score with "loss" in its name is minimized."""
    name = score_name.removeprefix("val_")
    matches = [key for key in map(str, metrics) if name == key or name.startswith(f"{key}_")]
    higher_is_better = metrics[max(matches, key=len)].higher_is_better if matches else None
    if higher_is_better is not None:
        return "max" if higher_is_better else "min"
    if "loss" in name:
        return "min"
    return "max" if name == "accuracy" or score_name == "train_accuracy" else None


def compute_scores(metrics: MetricCollection, classes: list[str], prefix: str, trainer: Trainer) -> dict[str, float]:
    """Of the pass that has ended. A metric with a value for each class gives <name>_<class>."""
    values = metrics.compute()
    confusion = values.pop("confusion").cpu()
    scores = {"loss": values.pop("loss").item(), "accuracy": confusion.trace().item() / confusion.sum().item()}
    for name, value in values.items():
        names = [f"{name}_{class_name}" for class_name in classes] if value.ndim else [name]
        scores |= dict(zip(names, value.reshape(-1).tolist(), strict=True))
    if trainer.is_global_zero and not trainer.sanity_checking:
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                table = _format_confusion(confusion, classes)
                logger.experiment.add_text(f"{prefix}_confusion", table, trainer.global_step)
    return {f"{prefix}_{name}": score for name, score in scores.items()}


def _format_confusion(confusion: Tensor, classes: list[str]) -> str:
    """As Markdown, because a figure would take longer to draw than an epoch of the MLP takes."""
    names = ["".join(char if char.isalnum() else f"&#{ord(char)};" for char in name) for name in classes]
    rows = [["Label ↓, predicted →", *names], ["--:"] * (len(names) + 1)]
    rows += [[name, *map(str, row)] for name, row in zip(names, confusion.tolist(), strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
