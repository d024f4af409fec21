"""The training loss: a loss module, weighted by class, with smoothed or mixed labels."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_fer.data.loader import Batch
from lightning_fer.errors import UserError


class FocalLoss(nn.Module):
    """Cross-entropy that weights each example by (1 - p)^gamma, where p is its label's probability (Lin et al., 2017).

    Args:
        gamma: How strongly easy examples are discounted. 0 gives the cross-entropy.
    """

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        if not gamma >= 0:
            raise UserError(f"--model.loss.gamma must be 0 or more, got {gamma}.")
        self.gamma = gamma

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """`target` is class indices or [B, classes] probabilities. Returns one loss for each example."""
        log_probabilities = logits.log_softmax(1)
        # For a gamma below 1, the gradient at 0 is infinite.
        complements = (-log_probabilities.expm1()).clamp(min=torch.finfo(logits.dtype).tiny)
        losses = -complements.pow(self.gamma) * log_probabilities
        return (losses * target).sum(1) if target.ndim == 2 else losses.gather(1, target[:, None])[:, 0]


def prepare_loss_module(loss: Callable) -> Callable:
    """Return a copy of a torch loss that gives one value for each example, so that each can be weighted."""
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise UserError(
                f"--model.loss {type(loss).__name__} has parameters, which would not be trained. "
                "Add it to a subclass of the model, and override compute_loss."
            )
        if getattr(loss, "reduction", None) in ("mean", "batchmean"):
            loss = copy.deepcopy(loss)
            loss.reduction = "none"  # type: ignore[assignment]
    return loss


def compute_loss_sum(
    logits: Tensor, batch: Batch, loss: Callable | None, class_weights: Tensor | None, label_smoothing: float
) -> Tensor:
    """Sum over the examples. A mixed example counts for both of its labels, each with its share."""
    labels = batch["label"]
    if not (loss or label_smoothing or "mixing_weight" in batch):
        return functional.cross_entropy(logits, labels, class_weights, reduction="sum")
    if not len(labels):  # a rank's part of a batch can be empty
        return logits.sum()
    terms: list[tuple[Tensor, Tensor | float]] = [(labels, 1.0)]
    if "mixing_weight" in batch:
        terms = [(labels, batch["mixing_weight"]), (labels[batch["mixing_index"]], 1 - batch["mixing_weight"])]
    total = logits.new_zeros(())
    for targets, share in terms:
        losses = _compute_example_losses(logits, targets, loss, label_smoothing)
        if class_weights is not None and not losses.ndim:
            raise UserError(
                "--model.loss returns one value for the whole batch, so the classes cannot be weighted. "
                "Return one value for each example, or set --model.class_weights null."
            )
        # torch's own weighting would smooth toward the rare classes.
        weights = torch.ones_like(logits[:, 0]) if class_weights is None else class_weights[targets]
        total = total + (losses * weights * share).sum()
    return total


def _compute_example_losses(logits: Tensor, labels: Tensor, loss: Callable | None, label_smoothing: float) -> Tensor:
    if loss is None:
        return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    class_count, targets = logits.shape[1], labels
    if label_smoothing:
        targets = functional.one_hot(labels, class_count) * (1 - label_smoothing) + label_smoothing / class_count
    try:
        losses = loss(logits, targets)
    except (RuntimeError, ValueError) as error:
        if not type(loss).__module__.startswith("torch."):
            raise
        expected = "probabilities, for --model.label_smoothing" if label_smoothing else "class indices"
        raise UserError(f"--model.loss {type(loss).__name__} must take logits and {expected}: {error}") from error
    return losses.flatten(1).sum(1) if losses.ndim > 1 else losses
