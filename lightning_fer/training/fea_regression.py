"""An auxiliary loss of the image model: its features also regress the FEAs that were measured with each image."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_fer.data.examples import Examples
from lightning_fer.data.loader import Batch
from lightning_fer.data.mixing import gather_targets
from lightning_fer.networks.layers import create_dense_layer
from lightning_fer.schema import mirror_feature_name

_MIN_RELATIVE_STD = 0.05  # of the largest, so that a nearly constant feature's noise is not amplified


def average_sides(fea: Tensor, features: Sequence[str]) -> Tensor:
    """Average left and right in [rows, features], because augmentation mirrors images."""
    indices = {name: index for index, name in enumerate(features)}
    return (fea + fea[:, [indices.get(mirror_feature_name(name), indices[name]) for name in features]]) / 2


def standardize_features(fea: Tensor) -> Tensor:
    std, mean = torch.std_mean(fea, 0, correction=0)
    return (fea - mean) / std.clamp(min=_MIN_RELATIVE_STD * std.max().item() + 1e-12)


class FeaRegression(nn.Module):
    """A linear output that only training uses."""

    def __init__(self, width: int, features: Sequence[str], dropout: float) -> None:
        super().__init__()
        self.output = nn.Sequential(nn.Dropout(dropout), create_dense_layer(width, len(features)))
        self._features = features
        self._targets: Tensor | None = None  # [training examples, features], standardized
        self._has_target = torch.zeros(0)

    def set_targets(self, examples: Examples | None, device: torch.device) -> None:
        self._targets = None
        if examples is not None and examples.table["has_fea"].any():
            has_target, fea = torch.tensor(examples.table["has_fea"].to_numpy(bool)), torch.from_numpy(examples.fea)
            targets = torch.zeros_like(fea)
            targets[has_target] = standardize_features(average_sides(fea[has_target], self._features))
            self._targets, self._has_target = targets.to(device), has_target.float().to(device)

    def forward(self, features: Tensor, batch: Batch) -> Tensor:
        """Return the sum over the examples of the mean squared error. An example without FEAs adds nothing."""
        predicted = self.output(features).float()
        if self._targets is None:
            return 0 * predicted.sum()  # DDP expects a gradient for every parameter
        targets, has_target = gather_targets(self._targets, batch), self._has_target[batch["row"]]
        if "mixing_weight" in batch:
            has_target = has_target * has_target[batch["mixing_index"]]
        return ((predicted - targets).square().mean(1) * has_target).sum()


class LogitsWithFeatures(nn.Module):
    """[B, classes + width], as one tensor, which is what a CUDA graph or a compiled function passes on."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        features = self.network.forward_features(images)  # type: ignore[operator]
        return torch.cat([self.network.forward_head(features), features], 1)  # type: ignore[operator]
