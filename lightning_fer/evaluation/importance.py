"""Permutation importance of activations for each class."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_fer.schema import strip_feature_side


def compute_permutation_importance(
    predict: Callable[[np.ndarray], np.ndarray],
    fea: np.ndarray,
    labels: np.ndarray,
    features: Sequence[str],
    classes: Sequence[str],
    max_rows: int = 4000,
) -> dict[str, dict[str, float]]:
    """Return the recall drop by class and shuffled activation. `predict` and `labels` provide class indices.

    Features are the last axis of `fea`. Left and right activations are shuffled together, because one can substitute
    for the other. At most `max_rows` rows are used: small sets are repeated, and large ones subsampled.
    """
    rng = np.random.default_rng(0)
    rows = np.resize(rng.permutation(len(fea)), min(max_rows, 10 * len(fea)))
    fea, labels = fea[rows], labels[rows]
    support = np.bincount(labels, minlength=len(classes))

    def compute_recall(values: np.ndarray) -> np.ndarray:
        return np.bincount(labels, predict(values) == labels, len(classes)) / support.clip(1)

    groups = np.array([strip_feature_side(name) or name for name in features])
    baseline = compute_recall(fea)
    shuffled = fea[rng.permutation(len(fea))]
    drops = {
        str(name): baseline - compute_recall(np.where(groups == name, shuffled, fea)) for name in dict.fromkeys(groups)
    }
    return {
        name: {group: round(float(values[index]), 4) for group, values in drops.items()}
        for index, name in enumerate(classes)
        if support[index]
    }
