"""The paper's late fusions. Each head reads the two classifiers' log-probabilities."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from lightning_fer.networks.fusion import Head, Sizes
from lightning_fer.networks.layers import create_dense_layer


class _Trained(Head):
    recipe: ClassVar = {"plateau": 5, "patience": 12}


class Average(Head):
    """The mean of the two probability vectors."""

    def forward(self, image: Tensor, fea: Tensor) -> Tensor:
        return torch.stack([image, fea]).logsumexp(0) - math.log(2)


class WeightedSum(_Trained):
    """A mean with two learned weights, which stay positive and sum to 1."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.shares = nn.Parameter(torch.zeros(2, 1, 1))

    def forward(self, image: Tensor, fea: Tensor) -> Tensor:
        return (torch.stack([image, fea]) + self.shares.log_softmax(0)).logsumexp(0)


class Concatenation(_Trained):
    """A linear layer on both probability vectors."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.classifier = create_dense_layer(2 * sizes.classes, sizes.classes)

    def forward(self, image: Tensor, fea: Tensor) -> Tensor:
        return self.classifier(torch.cat([image, fea], 1).exp())


class Bilinear(_Trained):
    """A linear layer on the outer product of the probability vectors."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.classifier = create_dense_layer(sizes.classes**2, sizes.classes)

    def forward(self, image: Tensor, fea: Tensor) -> Tensor:
        return self.classifier((image[:, :, None] + fea[:, None, :]).exp().flatten(1))


class CrossAttention(_Trained):
    """Each probability vector weights the other. The logits lie in [0, 2], so this head is never confident."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.attend_image = create_dense_layer(sizes.classes, sizes.classes)
        self.attend_fea = create_dense_layer(sizes.classes, sizes.classes)

    def forward(self, image: Tensor, fea: Tensor) -> Tensor:
        p, q = image.exp(), fea.exp()
        return self.attend_image(q).softmax(1) * p + self.attend_fea(p).softmax(1) * q
