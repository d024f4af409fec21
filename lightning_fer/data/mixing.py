"""torchvision's MixUp and CutMix on a batch, which may have several inputs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import CutMix, MixUp

from lightning_fer.data.inputs import INPUTS, has_image_input
from lightning_fer.errors import UserError


def split_mixing_transforms(transforms: Any) -> tuple[list[Any], list[Any]]:
    """Return those of one or several `transforms` that work on a whole batch, and the others."""
    listed = list(transforms) if isinstance(transforms, list | tuple) else [] if transforms is None else [transforms]
    mixing = [transform for transform in listed if isinstance(transform, MixUp | CutMix)]
    return mixing, [transform for transform in listed if transform not in mixing]


def gather_targets(targets: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """Return the batch's rows of [training examples, width] `targets`, interpolated as its inputs were."""
    targets = targets[batch["row"]]
    if "mixing_weight" not in batch:
        return targets
    return torch.lerp(targets[batch["mixing_index"]], targets, batch["mixing_weight"][:, None])


@dataclass(frozen=True)
class BatchMixer:
    """Applies one of `transforms`, at random, to each batch.

    A batch keeps its `label`. It gains `mixing_index`, the position of the example that each one is mixed with, and
    `mixing_weight`, the share of the example itself. FEAs are interpolated with that share.
    """

    transforms: Sequence[MixUp | CutMix]
    inputs: Sequence[str]

    def __post_init__(self) -> None:
        if not has_image_input(self.inputs) and any(isinstance(transform, CutMix) for transform in self.transforms):
            raise UserError("--data.mixing: CutMix needs images. For FEAs, use MixUp.")

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        labels = batch["label"]
        if len(labels) < 2:
            return batch
        # With each example as its own class, the mixed labels say which examples the transform has combined.
        transform = copy.copy(self.transforms[int(torch.randint(len(self.transforms), ()))])
        transform.num_classes = len(labels)
        names = [name for name in self.inputs if INPUTS[name].is_image]
        # As channels of one tensor, all views get the same patch.
        images = torch.cat([batch[name].float() for name in names], 1) if names else torch.zeros(len(labels), 1, 1, 1)
        images, shares = transform(images, torch.arange(len(labels), device=labels.device))
        mixed = dict(zip(names, images.split(3, 1), strict=False))
        mixed |= {name: torch.tensordot(shares, batch[name], 1) for name in self.inputs if name not in names}
        weight = shares.diagonal()
        return batch | mixed | {"mixing_weight": weight, "mixing_index": (shares - weight.diag()).argmax(1)}
