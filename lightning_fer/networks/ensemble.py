"""Several classifiers of the same inputs, as one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Ensemble(nn.Module):
    """The mean of the members' probabilities. Its features, for a fusion, are all of theirs side by side."""

    members: Any

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    @property
    def width(self) -> int:
        return sum(member.width for member in self.members)

    def forward(self, *inputs: Tensor, **mask: Tensor) -> Tensor:
        return _average_probabilities([member(*inputs, **mask) for member in self.members])

    def forward_features(self, value: Tensor) -> Tensor:
        return torch.cat([member.forward_features(value) for member in self.members], 1)

    def forward_head(self, features: Tensor) -> Tensor:
        blocks = features.split([member.width for member in self.members], 1)
        return _average_probabilities([member.forward_head(x) for member, x in zip(self.members, blocks, strict=True)])

    def freeze_batchnorm(self) -> None:
        for member in self.members:
            if hasattr(member, "freeze_batchnorm"):
                member.freeze_batchnorm()


def _average_probabilities(logits: list[Tensor]) -> Tensor:
    """Return the logarithm of the mean."""
    return torch.stack(logits).float().log_softmax(2).logsumexp(0) - math.log(len(logits))
