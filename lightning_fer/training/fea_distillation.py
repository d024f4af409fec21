"""Soft labels for the image model, from a classifier of the FEAs that were measured with each training image."""

from collections.abc import Sequence

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from lightning_fer.data.examples import Examples
from lightning_fer.data.loader import Batch
from lightning_fer.data.mixing import gather_targets
from lightning_fer.networks.layers import compress_values
from lightning_fer.training.fea_regression import average_sides, standardize_features

# The teacher labels its own training set, so it must be too regularized to memorize the labels.
_INVERSE_REGULARIZATION = 0.03


def compute_soft_labels(examples: Examples, labels: Tensor, features: Sequence[str], class_count: int) -> Tensor:
    """Return [examples, classes] probabilities of a logistic regression. An example without FEAs keeps its label."""
    from sklearn.linear_model import LogisticRegression  # other commands need not wait for it

    soft_labels = functional.one_hot(labels, class_count).float()
    has_fea = torch.tensor(examples.table["has_fea"].to_numpy(bool))
    if len(labels[has_fea].unique()) < 2:
        return soft_labels
    fea = average_sides(torch.from_numpy(examples.fea)[has_fea], features)
    inputs = standardize_features(compress_values(fea.double())).numpy()
    teacher = LogisticRegression(C=_INVERSE_REGULARIZATION, class_weight="balanced", max_iter=500)
    with threadpool_limits(1):  # for equal rounding in every rank and worker
        probabilities = teacher.fit(inputs, labels[has_fea].numpy()).predict_proba(inputs)
    rows, classes = has_fea.nonzero(), torch.from_numpy(teacher.classes_)
    soft_labels[rows, classes] = torch.from_numpy(probabilities).float()
    return soft_labels


def compute_distillation_loss(logits: Tensor, batch: Batch, soft_labels: Tensor) -> Tensor:
    """Return the sum over the examples of the cross-entropy. `soft_labels` may include the class weights."""
    return -(gather_targets(soft_labels, batch) * logits.log_softmax(1)).sum()
