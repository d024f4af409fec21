"""The model of face-tracking activations."""

from typing import Any

from torch import nn

from lightning_fer.errors import UserError
from lightning_fer.networks.mlp import Mlp
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.schema import mirror_feature_name
from lightning_fer.training import checks
from lightning_fer.training.plateau import PlateauClassifier
from lightning_fer.training.training_set import load_training_frames


class FeaModel(PlateauClassifier):
    """An MLP on one frame's activations.

    Args:
        hidden: Widths of the hidden layers.
        dropout: The dropout probability after each hidden layer.
        standardize: Scale each feature by its mean and standard deviation in the training set.
        mirror: Swap left and right in half of the training rows.
        monitor: The logged score for learning rate decay and early stopping. val_accuracy selects the best epoch.
    """

    inputs = ("fea",)

    def __init__(
        self,
        hidden: tuple[int, ...] = (128, 64),
        dropout: float = 0.2,
        standardize: bool = False,
        mirror: bool = False,
        monitor: str = "val_accuracy",
        **options: Any,
    ) -> None:
        super().__init__(monitor=monitor, **options)
        checks.check_positive(hidden=min(hidden, default=0))
        checks.check_fractions(dropout=dropout)
        self.hidden, self.dropout, self.standardize, self.mirror = hidden, dropout, standardize, mirror
        self.beyond_paper = standardize or mirror

    def create_network(self, card: ModelCard) -> nn.Module:
        mirror = _get_mirror_indices(card.features) if self.mirror else None
        network = Mlp(len(card.features), len(card.classes), self.hidden, self.dropout, self.standardize, mirror)
        if card.features_only:
            del network.hidden, network.classifier
        return network

    def on_train_start(self) -> None:
        if self.standardize and not self.has_weights:
            self.network.fit_standardization(load_training_frames(self))
        super().on_train_start()


def _get_mirror_indices(features: list[str]) -> list[int]:
    if all(mirror_feature_name(name) == name for name in features):
        raise UserError("--model.mirror finds no feature named ...L and ...R, or Left and Right. Turn it off.")
    if unpaired := [name for name in features if mirror_feature_name(name) not in features]:
        raise UserError(
            f"--model.mirror needs {mirror_feature_name(unpaired[0])} beside {unpaired[0]}. Add it to --data.features."
        )
    return [features.index(mirror_feature_name(name)) for name in features]
