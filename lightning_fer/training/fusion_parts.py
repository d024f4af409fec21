"""The trained models inside a fusion."""

import threading
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_fer.data.inputs import INPUTS
from lightning_fer.errors import UserError
from lightning_fer.networks.fusion import Head
from lightning_fer.networks.image import ImageClassifier
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.history import TrainingHistory
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.loading import rebuild_model

_RECORDING_LOCK = threading.RLock()


class CustomForwardAdapter(nn.Module):
    """Offers a model that overrides `forward` as a fusion's part, so that the fusion calls that `forward`.

    For a head that reads probabilities, its features are the model's logits.
    """

    def __init__(self, model: Classifier, reads_features: bool) -> None:
        super().__init__()
        self.adapted_model, self.reads_features = model, reads_features
        self.width = model.network.width if reads_features else len(model.classes)

    def forward(self, value: Tensor) -> Tensor:
        return self.adapted_model(value)

    def forward_head(self, logits: Tensor) -> Tensor:
        return logits

    def forward_features(self, value: Tensor) -> Tensor:
        if not self.reads_features:
            return self(value)
        network, features = self.adapted_model.network, []

        def record_features(*inputs: Tensor) -> Tensor:
            features.append(type(network).forward_features(network, *inputs))
            return features[-1]

        with _RECORDING_LOCK:
            network.forward_features = record_features  # torch has hooks only for `forward`
            try:
                self(value)
            finally:
                del network.forward_features
        if len(features) != 1:
            raise UserError(
                f"The forward of {type(self.adapted_model).__name__} computes its network's features {len(features)} "
                "times, and this head needs them exactly once. Use a late head, which reads the probabilities."
            )
        return features[0]


def create_part_network(name: str, model: Classifier, head: Head, bypasses_forward: bool) -> nn.Module:
    """What the fusion holds of `model`, its part `name`."""
    network: Any = model.network
    if model.card.features_only and head.reads != "features":
        raise UserError(
            f"{type(head).__name__} reads probabilities, but the {name} model inside an imported intermediate fusion "
            f"has no classification layer. Pass --model.{name}_ckpt RUN."
        )
    required = ["forward_features", "width"] if head.reads == "features" else []
    required += ["forward_features", "forward_head", "width"] if INPUTS[name].is_image else []
    if missing := sorted({attribute for attribute in required if not hasattr(network, attribute)}):
        raise UserError(
            f"To be fused by {type(head).__name__}, {type(network).__name__} must offer {' and '.join(missing)}. "
            "forward_features(x) gives [B, width] features, and forward_head(features) the logits."
        )
    if hasattr(network, "freeze_batchnorm"):
        network.freeze_batchnorm()
    if model.has_custom_forward and not bypasses_forward:
        return CustomForwardAdapter(model, head.reads == "features")
    return network


def runs_user_code(network: nn.Module) -> bool:
    return any(isinstance(module, CustomForwardAdapter) for module in network.modules())


def create_part_card(card: ModelCard) -> ModelCard:
    """The provenance of the model that contains the part takes over its training sets."""
    return replace(card, history=TrainingHistory(), provenance=replace(card.provenance, training_sets=()))


def rebuild_part(card: ModelCard, name: str) -> Classifier:
    """The part `name` of the model that `card` describes, without its weights."""
    part = rebuild_model(card.parts[name], f"The {name} model inside {card.name}")
    part.restore(card.parts[name])
    return part


def list_trainable_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Unfreeze all layers of a backbone. Frozen BatchNorm layers, and an LSTM's second bias, stay frozen."""
    for module in network.modules():
        if isinstance(module, ImageClassifier):
            module.train_from("all")
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def extract_part(fusion: Checkpoint, name: str) -> Checkpoint:
    adapter_prefix, prefix = f"network.{name}.adapted_model.", f"network.{name}."
    weights = {
        key.removeprefix(adapter_prefix)
        if key.startswith(adapter_prefix)
        else key.replace(prefix, "network.", 1): value
        for key, value in fusion.weights.items()
        if key.startswith(prefix)
    }
    return Checkpoint(fusion.path, fusion.card.parts[name], weights)
