"""Classification metrics of one model, shared by all commands."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torchmetrics.functional import classification as metrics

from lightning_fer.evaluation.clips import aggregate_clips
from lightning_fer.evaluation.intervals import Interval, Statistic, bootstrap_intervals, jackknife_intervals
from lightning_fer.evaluation.predictions import Predictions
from lightning_fer.evaluation.seeds import average_values, compute_seed_statistics
from lightning_fer.utils.text import get_natural_sort_key

ECE_BIN_COUNT = 10
_MIN_PROBABILITY = 1e-15  # keeps the log loss finite
_CLASS_METRICS = {
    "precision": metrics.multiclass_precision,
    "recall": metrics.multiclass_recall,
    "f1": metrics.multiclass_f1_score,
}


def compute_scores(model: Predictions) -> dict[str, Any]:
    """Compute a model's entry in metrics.json. With several seeds, each score is the mean of theirs."""
    clip_runs = [aggregate_clips(run) for run in model.runs]
    run_scores = [
        _compute_run_scores(run) | _compute_clip_scores(clips) for run, clips in zip(model.runs, clip_runs, strict=True)
    ]
    scored_clips = list(filter(None, clip_runs))
    return {
        **average_values(run_scores),
        **_compute_intervals("accuracy", model.runs, create_accuracy_statistic),
        **_compute_intervals("macro_f1", model.runs, _create_macro_f1_statistic),
        **_compute_intervals("clip_accuracy", scored_clips, create_accuracy_statistic),
        "reliability": _compute_reliability(model),
        "seed_statistics": compute_seed_statistics(model, run_scores) if model.members else None,
    }


def create_accuracy_statistic(run: Predictions) -> Statistic:
    return Statistic.from_mean(run.table, run.is_correct)


def _compute_intervals(
    name: str, runs: list[Predictions], create_statistic: Callable[[Predictions], Statistic]
) -> dict[str, Interval]:
    if not runs:
        return dict.fromkeys((f"{name}_ci", f"{name}_ci_participants"))
    frames = bool(runs[0].metadata.frames)
    if len(runs) == 1:
        return bootstrap_intervals(name, create_statistic(runs[0]), frames)
    return jackknife_intervals(name, {run.metadata.seed: create_statistic(run) for run in runs}, frames)


def _compute_clip_scores(clips: Predictions | None) -> dict[str, Any]:
    return {
        "clips": clips and clips.table["sample"].nunique(),
        "clip_accuracy": clips and float(clips.is_correct.mean()),
    }


def _encode_classes(run: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """Return the class indices of the labels, and those of the predictions."""
    classes = pd.Index(run.classes)
    return classes.get_indexer(run.table["label"]), classes.get_indexer(run.table["predicted"])


def _compute_run_scores(predictions: Predictions) -> dict[str, Any]:
    table, classes = predictions.table, predictions.classes
    labels, predicted = _encode_classes(predictions)
    class_count = max(len(classes), 2)  # torchmetrics requires at least two classes
    arguments = torch.from_numpy(predicted), torch.from_numpy(labels), class_count
    confusion = metrics.multiclass_confusion_matrix(*arguments)[: len(classes), : len(classes)].numpy()
    by_class = {
        name: metric(*arguments, average=None)[: len(classes)].numpy() for name, metric in _CLASS_METRICS.items()
    }
    support = confusion.sum(1)
    # As in scikit-learn: macro scores count a class that occurs or is predicted, the others one that occurs.
    occurs = support > 0
    counted = support + confusion.sum(0) > 0
    correct = labels == predicted
    return {
        "n": len(table),
        "samples": table["sample"].nunique(),
        "accuracy": float(confusion.trace() / len(table)),
        "balanced_accuracy": float(by_class["recall"][occurs].mean()),
        **{f"macro_{name}": float(values[counted].mean()) for name, values in by_class.items()},
        "min_f1": float(by_class["f1"][occurs].min()),
        "min_recall": float(by_class["recall"][occurs].min()),
        "classes": classes,
        "per_class": {
            name: {**{key: float(values[index]) for key, values in by_class.items()}, "support": int(support[index])}
            for index, name in enumerate(classes)
        },
        "confusion": confusion.tolist(),  # a row for each label
        "by_view": _compute_group_accuracy(table["view"], correct),
        "by_participant": _compute_group_accuracy(table["participant"], correct),
        **_compute_calibration_metrics(predictions, labels, class_count),
    }


def _compute_group_accuracy(groups: pd.Series, correct: np.ndarray) -> dict[str, dict[str, float]]:
    statistics = pd.Series(correct, groups.index).groupby(groups).agg(["size", "mean"]).drop("", errors="ignore")
    return {
        name: {"n": int(statistics["size"][name]), "accuracy": float(statistics["mean"][name])}
        for name in sorted(statistics.index, key=get_natural_sort_key if groups.name == "participant" else None)
    }


def _create_macro_f1_statistic(run: Predictions) -> Statistic:
    labels, predicted = _encode_classes(run)
    class_count = len(run.classes)
    cells, row_types = np.unique(labels * class_count + predicted, return_inverse=True)
    label_one_hot = np.eye(class_count)[cells // class_count]
    predicted_one_hot = np.eye(class_count)[cells % class_count]

    def compute_macro_f1(sums: np.ndarray) -> np.ndarray:
        true_positives, denominators = sums[:, :class_count], sums[:, class_count:]
        return (2 * true_positives / denominators.clip(1)).sum(1) / (denominators > 0).sum(1).clip(1)

    values = np.hstack([label_one_hot * predicted_one_hot, label_one_hot + predicted_one_hot])
    return Statistic(run.table, row_types, values, compute_macro_f1)


def _compute_calibration_metrics(predictions: Predictions, labels: np.ndarray, class_count: int) -> dict[str, Any]:
    if predictions.probabilities is None:
        return {"calibration_error": None, "log_loss": None}
    values = np.zeros((len(labels), class_count))
    values[:, pd.Index(predictions.classes).get_indexer(predictions.probabilities.columns)] = predictions.probabilities
    loss = -np.log(values[np.arange(len(labels)), labels].clip(_MIN_PROBABILITY)).mean()
    clamped, target = _clamp_probabilities(values), torch.from_numpy(labels)
    return {
        "calibration_error": metrics.multiclass_calibration_error(clamped, target, class_count, ECE_BIN_COUNT).item(),
        "log_loss": float(loss),
    }


def _compute_reliability(model: Predictions) -> list[dict[str, Any]]:
    """Return the bins of a reliability diagram of all seeds' rows. `n` is a bin's row count per seed."""
    if model.probabilities is None:
        return []
    rows = pd.concat(
        pd.DataFrame(
            {
                "confidence": run.probabilities.max(axis=1),
                "accuracy": run.probabilities.idxmax(axis=1) == run.table["label"],
            }
        )
        for run in model.runs
        if run.probabilities is not None
    )
    confidence = _clamp_probabilities(rows["confidence"].to_numpy())
    bins = rows.groupby(torch.bucketize(confidence, torch.linspace(0, 1, ECE_BIN_COUNT + 1), right=True).numpy())
    return bins.mean().assign(n=bins.size() / len(model.members) if model.members else bins.size()).to_dict("records")


def _clamp_probabilities(values: np.ndarray) -> torch.Tensor:
    """torchmetrics would give a confidence of exactly 1 a bin of its own."""
    return torch.tensor(values, dtype=torch.float32).clamp(max=1 - 1e-7)
