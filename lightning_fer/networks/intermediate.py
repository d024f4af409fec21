"""The paper's intermediate fusions. Each head reads the two classifiers' features."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from lightning_fer.networks.fusion import Head, Sizes
from lightning_fer.networks.layers import GlobalBatchNorm, create_dense_layer


class _Intermediate(Head):
    """Projects both feature vectors to `width`, fuses them into `fused_width` values, and classifies those."""

    reads = "features"
    recipe: ClassVar = {"lr": 5e-5, "plateau": 6, "patience": 16}

    def __init__(self, sizes: Sizes, width: int, fused_width: int, dropout: float) -> None:
        super().__init__(sizes)
        self.image = nn.Sequential(
            nn.Dropout(0.2), create_dense_layer(sizes.image, width), nn.ReLU(), GlobalBatchNorm(width)
        )
        self.fea = nn.Sequential(
            nn.Dropout(0.1), create_dense_layer(sizes.fea, width), nn.ReLU(), GlobalBatchNorm(width)
        )
        self.classifier = nn.Sequential(nn.Dropout(dropout), create_dense_layer(fused_width, sizes.classes))

    def fuse_features(self, image: Tensor, fea: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, image: Tensor, fea: Tensor) -> Tensor:
        return self.classifier(self.fuse_features(self.image(image), self.fea(fea)))


class Concatenation(_Intermediate):
    """A hidden layer on both projections.

    Args:
        width: Width of each projection.
        hidden: Width of the hidden layer.
        dropout: Dropout probability before the last layer.
    """

    def __init__(self, sizes: Sizes, width: int = 512, hidden: int = 256, dropout: float = 0.4) -> None:
        super().__init__(sizes, width, hidden, dropout)
        self.hidden = create_dense_layer(2 * width, hidden)

    def fuse_features(self, image: Tensor, fea: Tensor) -> Tensor:
        return self.hidden(torch.cat([image, fea], 1)).relu()


class Bilinear(_Intermediate):
    """The outer product of the projections.

    Args:
        width: Width of each projection.
        dropout: Dropout probability before the last layer.
    """

    def __init__(self, sizes: Sizes, width: int = 128, dropout: float = 0.4) -> None:
        super().__init__(sizes, width, width**2, dropout)

    def fuse_features(self, image: Tensor, fea: Tensor) -> Tensor:
        return (image[:, :, None] * fea[:, None, :]).flatten(1)


class CrossAttention(_Intermediate):
    """Each projection gates the other.

    Args:
        width: Width of each projection.
        dropout: Dropout probability before the last layer.
    """

    def __init__(self, sizes: Sizes, width: int = 512, dropout: float = 0.4) -> None:
        super().__init__(sizes, width, 2 * width, dropout)
        self.gate_image = create_dense_layer(width, width)
        self.gate_fea = create_dense_layer(width, width)

    def fuse_features(self, image: Tensor, fea: Tensor) -> Tensor:
        return torch.cat([self.gate_image(fea).sigmoid() * image, self.gate_fea(image).sigmoid() * fea], 1)
