"""The classifier of face-tracking activations."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_fer.networks.layers import create_dense_layer

# Limits the z-scores of a feature that is nearly constant in training but varies later.
_MIN_STD = 0.01


class Mlp(nn.Module):
    """`mirror` is the permutation that swaps left and right features. Training applies it with probability 0.5."""

    centre: Tensor | None
    spread: Tensor | None
    mirror: Tensor | None

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: Sequence[int],
        dropout: float,
        standardize: bool = False,
        mirror: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.width = hidden[0]
        self.dropout = dropout
        self.first = create_dense_layer(features, self.width)
        self.hidden = nn.ModuleList(create_dense_layer(*sizes) for sizes in pairwise(hidden))
        self.classifier = create_dense_layer(hidden[-1], classes)
        self.register_buffer("centre", torch.zeros(features) if standardize else None)
        self.register_buffer("spread", torch.ones(features) if standardize else None)
        self.register_buffer("mirror", torch.tensor(mirror) if mirror else None, persistent=False)

    def fit_standardization(self, fea: Tensor) -> None:
        if self.mirror is not None:
            fea = torch.cat([fea, fea[:, self.mirror]])
        self.centre, self.spread = fea.mean(0), fea.std(0, correction=0).clamp(min=_MIN_STD)

    def forward_features(self, fea: Tensor) -> Tensor:
        """[B, features] → [B, width]: the first hidden layer, which intermediate fusion reads."""
        if self.training and self.mirror is not None:
            fea = torch.where(torch.rand_like(fea[:, :1]) < 0.5, fea[:, self.mirror], fea)
        if self.centre is not None and self.spread is not None:
            fea = (fea - self.centre) / self.spread
        return self.first(fea).relu()

    def forward_head(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = layer(torch.dropout(x, self.dropout, self.training)).relu()
        return self.classifier(torch.dropout(x, self.dropout, self.training))

    def forward(self, fea: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(fea))
