"""Layers that behave as the recipe's Keras layers do."""

from typing import Any

import torch
from torch import Tensor, distributed, nn


def compress_values(values: Tensor) -> Tensor:
    """A signed square root. Activations are mostly near 0, where small differences carry much of the information."""
    return values.sign() * values.abs().sqrt()


def create_dense_layer(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class GlobalBatchNorm(nn.BatchNorm1d):
    """Normalizes over the batch of all ranks together.

    Unlike torch's SyncBatchNorm it runs on CPUs too, and takes a batch of one.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-3, momentum=0.01)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and (is_distributed() or len(x) <= 1):
            return _normalize_across_ranks(self, x)
        return super().forward(x)


class GlobalBatchNorm2d(nn.BatchNorm2d):
    """GlobalBatchNorm for a backbone. It reuses the tensors of `norm`, and the activation that timm puts inside it."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        self.load_state_dict(norm.state_dict(keep_vars=True), assign=True)
        for name, child in norm.named_children():
            self.add_module(name, child)

    def forward(self, x: Tensor) -> Tensor:
        x = _normalize_across_ranks(self, x).to(x.dtype) if self.training and is_distributed() else super().forward(x)
        for child in self.children():
            x = child(x)
        return x


def _normalize_across_ranks(norm: Any, x: Tensor) -> Tensor:
    """BatchNorm's training pass in fp32. A rank's part of the batch may be empty."""
    sum_over_ranks = _SumOverRanks.apply if is_distributed() else torch.clone
    dimensions = [0, *range(2, x.ndim)]
    channel_shape = (-1, *[1] * (x.ndim - 2))
    x = x.float()
    local_total = x.sum(dimensions)
    local_count = torch.full_like(local_total, x.numel() // x.shape[1])
    count, total = sum_over_ranks(torch.stack([local_count, local_total]))
    mean = total / count
    centered = x - mean.view(channel_shape)
    variance = sum_over_ranks(centered.square().sum(dimensions)) / count
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            momentum = norm.momentum or 1 / norm.num_batches_tracked  # None selects the mean over all batches
            norm.running_mean.lerp_(mean, momentum)
            norm.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
    scale = (variance + norm.eps).rsqrt()
    if not norm.affine:
        return centered * scale.view(channel_shape)
    return centered * (scale * norm.weight).view(channel_shape) + norm.bias.view(channel_shape)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverRanks.apply(gradient)
