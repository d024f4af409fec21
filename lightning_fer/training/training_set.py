"""Statistics of the whole training set that a model needs before the first step."""

import math
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_fer.data.inputs import SEQUENCE
from lightning_fer.errors import UserError
from lightning_fer.training.checks import check_labels
from lightning_fer.utils.text import get_class_key

if TYPE_CHECKING:
    from lightning_fer.training.classifier import Classifier

_MAX_SEQUENCES = 8192


def compute_class_weights(model: "Classifier") -> Tensor:
    """By `model.class_weighting`. Balanced weights are inversely proportional to the classes' shares of an epoch."""
    labels, class_count = _load_column(model, "label"), len(model.classes)
    check_labels(model, labels)
    if model.class_weighting not in ("balanced", "validation"):
        return _convert_class_weights(model.class_weighting or {}, model.classes)
    sampling_weights = model.datamodule.sampling_weights if model.datamodule else None
    counts = labels.bincount(sampling_weights, class_count).float() if len(labels) else torch.ones(class_count)
    target_shares = _compute_validation_shares(model, counts) if model.class_weighting == "validation" else 1
    weights = torch.where(counts > 0, target_shares / counts, 0)
    return weights / (weights.mean() if model.class_weights_average_one else weights.sum())


def _compute_validation_shares(model: "Classifier", training_counts: Tensor) -> Tensor:
    """Return each class's share of the validation set, clamped between its training share and a uniform share.

    The bounds keep a class that the few validation participants happen to lack from being ignored.
    """
    class_count = len(training_counts)
    training_shares, uniform_share = training_counts / training_counts.sum(), 1 / class_count
    labels = _load_column(model, "label", "validation")
    if not len(labels):  # a stream without a length
        return torch.full_like(training_shares, uniform_share)
    shares = labels.bincount(minlength=class_count)[:class_count] / len(labels)
    return shares.clamp(training_shares.clamp(max=uniform_share), training_shares.clamp(min=uniform_share))


def _convert_class_weights(named_weights: Any, classes: list[str]) -> Tensor:
    """A class that is not named has the weight 1."""
    weights = dict.fromkeys(map(get_class_key, classes), 1.0)
    if not isinstance(named_weights, Mapping):
        raise UserError(
            f"--model.class_weights must be balanced, validation, null or weights by class name, got {named_weights}."
        )
    for name, weight in named_weights.items():
        if get_class_key(str(name)) not in weights or not 0 <= weight < math.inf:
            raise UserError(
                f"--model.class_weights has {name}: {weight}. Give weights of 0 or more for {', '.join(classes)}."
            )
        weights[get_class_key(str(name))] = float(weight)
    return torch.tensor([weights[get_class_key(name)] for name in classes])


def load_training_frames(model: "Classifier") -> Tensor:
    """Return all FEA frames on the model's device, for fitting the standardization."""
    frames = _load_column(model, model.inputs[0])
    if not len(frames):
        raise UserError("Standardizing needs a training set with a length. Give the DataLoader a Dataset that has one.")
    return frames.to(model.device)


def sample_training_sequences(model: "Classifier") -> Tensor:
    """Return evenly spaced sequences on the model's device. All of a log's would hold each frame 30 times."""
    if data := model.datamodule:
        examples = data.prepared.examples["train"]
        rows = np.arange(0, len(examples), math.ceil(len(examples) / _MAX_SEQUENCES))
        return torch.from_numpy(SEQUENCE.load(examples, rows)).to(model.device)
    return load_training_frames(model)


def _load_column(model: "Classifier", name: str, split: str = "train") -> Tensor:
    """All labels, or all FEA frames, on the CPU. Empty for a stream without a length."""
    if data := model.datamodule:
        examples = data.prepared.examples[split]
        if name == "label":
            return torch.from_numpy(examples.get_targets(model.classes))
        return torch.from_numpy(examples.get_sequences().frames if name == SEQUENCE.name else examples.fea)
    batches = model.trainer.train_dataloader if split == "train" else model.trainer.val_dataloaders
    if isinstance(batches, DataLoader) and isinstance(batches.dataset, Sized):
        # A separate DataLoader leaves the state of the user's workers, sampler and RNG unchanged.
        batch_size = None if batches.batch_sampler is None else 64
        batches = DataLoader(
            batches.dataset, batch_size, collate_fn=batches.collate_fn, num_workers=batches.num_workers
        )
    elif isinstance(batches, DataLoader) or not isinstance(batches, Sized):
        return torch.zeros(0, dtype=torch.long)
    with torch.random.fork_rng([]):
        return torch.cat([batch[name].cpu() for batch in batches])  # type: ignore[attr-defined]
