"""A faster leaf update for scikit-learn's gradient boosting, whose own takes most of the time of a deep tree.

It adds the same numbers in the same order, so the fitted trees are identical. scikit-learn has no public hook for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import sklearn
from sklearn.ensemble import _gb

_VERIFIED_VERSIONS = ("1.8.", "1.9.")  # any other runs unchanged
_MIN_HESSIAN = 1e-150  # below which scikit-learn sets a leaf to 0


@contextmanager
def use_fast_leaf_updates(model: Any, labels: np.ndarray) -> Iterator[None]:
    """For a multiclass GradientBoostingClassifier that fits each tree on all rows."""
    is_supported = isinstance(model, _gb.GradientBoostingClassifier) and model.subsample == 1
    if not (is_supported and len(np.unique(labels)) > 2 and sklearn.__version__.startswith(_VERIFIED_VERSIONS)):
        yield
        return
    original = _gb._update_terminal_regions
    _gb._update_terminal_regions = _update_leaves
    try:
        yield
    finally:
        _gb._update_terminal_regions = original


def _update_leaves(
    loss: Any,
    tree: Any,
    features: np.ndarray,
    targets: np.ndarray,
    residuals: np.ndarray,
    raw_predictions: np.ndarray,
    weights: np.ndarray,
    _sample_mask: np.ndarray,
    learning_rate: float,
    k: int,
) -> None:
    """One Newton step for each leaf of the tree of class `k`."""
    row_leaves = tree.apply(features)
    order = row_leaves.argsort(kind="stable")
    leaves, starts = np.unique(row_leaves[order], return_index=True)
    probabilities = targets - residuals
    terms = np.stack([residuals * weights, probabilities * (1 - probabilities) * weights, weights]).take(order, axis=1)
    # `add.reduceat` would be faster, but it rounds differently from `sum`.
    sums = [terms[:, start:end].sum(axis=1) for start, end in pairwise([*starts.tolist(), len(order)])]
    gradient_sums, hessian_sums, weight_sums = np.array(sums).T
    gradients = gradient_sums / weight_sums * ((loss.n_classes - 1) / loss.n_classes)
    hessians = hessian_sums / weight_sums
    values = tree.value[:, 0, 0]
    values[leaves] = np.divide(gradients, hessians, out=np.zeros(len(leaves)), where=abs(hessians) >= _MIN_HESSIAN)
    raw_predictions[:, k] += learning_rate * values.take(row_leaves)
