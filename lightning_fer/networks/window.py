"""A small classifier of one second of activations, from statistics of its frames."""

import torch
from torch import Tensor, nn

from lightning_fer.networks.layers import compress_values, create_dense_layer
from lightning_fer.schema import SEQUENCE_LENGTH

_SEGMENT_COUNT = 3  # their means keep the order of the frames
_STATISTIC_COUNT = 4 + _SEGMENT_COUNT
_MAX_SHIFT = SEQUENCE_LENGTH * 3 // 2  # a third of the shifted windows are held throughout
_MIN_STATISTIC_STD = 0.05  # in standard deviations of the feature


def shift_windows(sequences: Tensor, shifts: Tensor) -> Tensor:
    """Advance each of [B, 30, features] by `shifts` frames, in which its last frame is held."""
    indices = (torch.arange(SEQUENCE_LENGTH, device=shifts.device) + shifts[:, None]).clamp(max=SEQUENCE_LENGTH - 1)
    return sequences.gather(1, indices[:, :, None].expand_as(sequences))


class WindowMlp(nn.Module):
    """In training, `hold` is the probability of a shifted window, and both noises are in standard deviations."""

    mean: Tensor
    std: Tensor
    statistic_mean: Tensor
    statistic_std: Tensor

    def __init__(
        self, features: int, classes: int, hidden: int, dropout: float, noise: float, offset_noise: float, hold: float
    ) -> None:
        super().__init__()
        self.width, self.dropout = hidden, dropout
        self.noise, self.offset_noise, self.hold = noise, offset_noise, hold
        self.hidden = create_dense_layer(_STATISTIC_COUNT * features, hidden)
        self.classifier = create_dense_layer(hidden, classes)
        for prefix, size in (("", features), ("statistic_", _STATISTIC_COUNT * features)):
            self.register_buffer(f"{prefix}mean", torch.zeros(size))
            self.register_buffer(f"{prefix}std", torch.ones(size))

    def fit_standardization(self, sequences: Tensor, min_std: float) -> None:
        sequences = compress_values(sequences)
        std, self.mean = torch.std_mean(sequences.flatten(0, 1), 0, correction=0)
        self.std = torch.where(std > 1e-6, std.clamp(min=min_std), 1)
        std, self.statistic_mean = torch.std_mean(
            self._compute_statistics((sequences - self.mean) / self.std), 0, correction=0
        )
        self.statistic_std = std.clamp(min=_MIN_STATISTIC_STD)

    def forward_features(self, sequence: Tensor) -> Tensor:
        """[B, 30, features] → [B, width]."""
        x = (compress_values(sequence) - self.mean) / self.std
        if self.training:
            is_shifted = torch.rand(len(x), device=x.device) < self.hold
            x = shift_windows(x, is_shifted * torch.randint(_MAX_SHIFT, is_shifted.shape, device=x.device))
            x = x + self.offset_noise * torch.randn_like(x[:, :1])  # as between two participants' resting faces
        x = (self._compute_statistics(x) - self.statistic_mean) / self.statistic_std
        if self.training:
            x = x + self.noise * torch.randn_like(x)
        return nn.functional.gelu(self.hidden(x))

    def forward_head(self, x: Tensor) -> Tensor:
        return self.classifier(torch.dropout(x, self.dropout, self.training))

    def forward(self, sequence: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(sequence))

    @staticmethod
    def _compute_statistics(x: Tensor) -> Tensor:
        """The last frame, the mean, the root of the standard deviation, the mean absolute step, and segment means."""
        mean = x.mean(1)
        root_std = ((x - mean[:, None]).square().mean(1) + 1e-4) ** 0.25  # a constant keeps the slope finite at 0
        motion = 3 * (x[:, 1:] - x[:, :-1]).abs().mean(1)  # scaled to about the size of the others
        segments = (segment.mean(1) for segment in x.split(SEQUENCE_LENGTH // _SEGMENT_COUNT, 1))
        return torch.cat([x[:, -1], mean, root_std, motion, *segments], 1)
