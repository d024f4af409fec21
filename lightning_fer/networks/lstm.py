"""The classifier of 30 frames of face-tracking activations."""

import torch
from torch import Tensor, nn

from lightning_fer.networks.layers import create_dense_layer

_MIN_STD = 1e-4  # a feature with a lower std in training is not scaled, or it would dominate once it varies


class Lstm(nn.Module):
    """`channel_dropout` is the probability that a feature is zeroed in all frames of a sequence."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self, features: int, classes: int, units: int, width: int, channel_dropout: float, dropout: float
    ) -> None:
        super().__init__()
        self.width, self.channel_dropout, self.dropout = width, channel_dropout, dropout
        self.lstm = _create_keras_lstm(features, units)
        self.hidden = create_dense_layer(units, width)
        self.classifier = create_dense_layer(width, classes)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def fit_standardization(self, frames: Tensor) -> None:
        std, self.centre = torch.std_mean(frames.flatten(0, -2), 0, correction=0)
        self.spread = torch.where(std < _MIN_STD, 1, std)

    def forward_features(self, sequence: Tensor) -> Tensor:
        """[B, 30, features] → [B, width]."""
        x = (sequence - self.centre) / self.spread
        if self.training:
            x = x * torch.dropout(torch.ones_like(x[:, :1]), self.channel_dropout, True)
        _, (hidden_state, _) = self.lstm(x)
        return self.hidden(torch.dropout(hidden_state[0], self.dropout, self.training)).relu()

    def forward_head(self, x: Tensor) -> Tensor:
        return self.classifier(torch.dropout(x, self.dropout, self.training))

    def forward(self, sequence: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(sequence))


def _create_keras_lstm(features: int, units: int) -> nn.LSTM:
    """Initialize as Keras does. Torch's second bias is frozen at 0, or the effective bias would train twice as fast."""
    lstm = nn.LSTM(features, units, batch_first=True)
    input_weight, recurrent_weight, bias, second_bias = lstm.parameters()
    nn.init.xavier_uniform_(input_weight)
    nn.init.orthogonal_(recurrent_weight)
    nn.init.zeros_(bias)
    nn.init.ones_(bias[units : 2 * units])  # the forget gate's
    nn.init.zeros_(second_bias).requires_grad_(False)
    return lstm
