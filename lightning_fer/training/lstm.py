"""The model of the last second of face-tracking activations."""

from typing import Any

from torch import nn

from lightning_fer.networks.lstm import Lstm
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.training import checks
from lightning_fer.training.plateau import PlateauClassifier
from lightning_fer.training.training_set import load_training_frames

_DEFAULT_LR = 5e-4


class LstmModel(PlateauClassifier):
    """An LSTM on 30 frames of activations. The best epoch is the one with the lowest validation loss.

    Args:
        units: The size of the LSTM's state.
        width: The width of the hidden layer after the LSTM.
        channel_dropout: The probability that a feature is zeroed in all frames of a sequence.
        input_dropout: The LSTM's input dropout probability. It compounds with channel_dropout.
        dropout: The dropout probability after the LSTM and after the hidden layer.
        lr: The initial learning rate, of any optimizer.
        plateau: Epochs without improvement after which the learning rate is halved.
        patience: Epochs without improvement after which training stops. Null: never.
    """

    inputs = ("sequence",)
    has_constant_buffers = class_weights_average_one = True
    plateau_factor = 0.5
    default_lr = _DEFAULT_LR
    selection_metric = "val_loss"

    def __init__(
        self,
        units: int = 128,
        width: int = 128,
        channel_dropout: float = 0.25,
        input_dropout: float = 0.05,
        dropout: float = 0.2,
        lr: float = _DEFAULT_LR,
        plateau: int = 3,
        patience: int | None = 12,
        **options: Any,
    ) -> None:
        super().__init__(lr=lr, plateau=plateau, patience=patience, **options)
        checks.check_positive(units=units, width=width)
        checks.check_fractions(channel_dropout=channel_dropout, input_dropout=input_dropout, dropout=dropout)
        self.units, self.width, self.dropout = units, width, dropout
        self.channel_dropout = 1 - (1 - channel_dropout) * (1 - input_dropout)  # one mask is equivalent to both

    def create_network(self, card: ModelCard) -> nn.Module:
        return Lstm(len(card.features), len(card.classes), self.units, self.width, self.channel_dropout, self.dropout)

    def on_train_start(self) -> None:
        if not self.has_weights and hasattr(self.network, "fit_standardization"):
            self.network.fit_standardization(load_training_frames(self))
        super().on_train_start()
