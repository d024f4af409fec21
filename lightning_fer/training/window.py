"""A fast model of the last second of activations."""

from typing import Any

from torch import nn

from lightning_fer.networks.window import WindowMlp
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.schema import FEA_NAMES
from lightning_fer.training import checks
from lightning_fer.training.plateau import PlateauClassifier
from lightning_fer.training.training_set import sample_training_sequences

# Of an activation's square root, so that a nearly constant one is not amplified. Other features may have any scale.
_MIN_QUEST_STD = 0.02


class WindowModel(PlateauClassifier):
    """An MLP on the last frame and on statistics of the last second. The lowest validation loss selects the epoch.

    Args:
        hidden: The width of the hidden layer.
        dropout: The dropout probability after the hidden layer.
        noise: The scale of the noise added to the standardized statistics in training.
        offset_noise: The scale of the noise added to a standardized feature in all frames of a training window.
        hold: The probability that a training window is shifted forward, with its last frame held.
    """

    inputs = ("sequence",)
    beyond_paper = has_constant_buffers = class_weights_average_one = True
    selection_metric = "val_loss"

    def __init__(
        self,
        hidden: int = 256,
        dropout: float = 0.3,
        noise: float = 0.5,
        offset_noise: float = 0.35,
        hold: float = 0.25,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        checks.check_positive(hidden=hidden)
        checks.check_non_negative(noise=noise, offset_noise=offset_noise)
        checks.check_fractions(dropout=dropout, hold=hold)
        self.hidden, self.dropout, self.noise, self.offset_noise, self.hold = hidden, dropout, noise, offset_noise, hold

    def create_network(self, card: ModelCard) -> nn.Module:
        sizes = len(card.features), len(card.classes), self.hidden
        return WindowMlp(*sizes, self.dropout, self.noise, self.offset_noise, self.hold)

    def on_train_start(self) -> None:
        if not self.has_weights:
            is_quest = set(self.card.features) <= set(FEA_NAMES)
            self.network.fit_standardization(sample_training_sequences(self), _MIN_QUEST_STD * is_quest)
        super().on_train_start()
