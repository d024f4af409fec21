"""Starting from the weights of another run."""

from typing import TYPE_CHECKING

from lightning_fer.data.inputs import INPUTS
from lightning_fer.errors import UserError
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.model_card import ModelCard

if TYPE_CHECKING:
    from lightning_fer.training.classifier import Classifier

TRAINING_ONLY_PREFIX = "fea_regression."
_LAST_LAYER = "network.classifier."


def load_initial_weights(model: "Classifier", card: ModelCard, checkpoint: Checkpoint) -> None:
    """In the last layer, each class that both models have keeps its row."""
    stored_card, weights = checkpoint.card, model.get_learned_weights()
    mismatch = f"--model.init_from: {checkpoint.path} has other"
    if stored_card.features != card.features and not all(INPUTS[name].is_image for name in model.inputs):
        raise UserError(f"{mismatch} features than the data. Leave out --data.features.")
    has_other_classes = stored_card.classes != card.classes
    if stored_card.parts and has_other_classes:
        raise UserError(f"{mismatch} classes than the models to fuse. Train a new head.")
    stored_keys = {key for key in checkpoint.weights if key.startswith("network.")}
    if stored_keys != set(model.network.state_dict(prefix="network.")):
        raise UserError(f"{mismatch} layers than this model. Use the config that it was trained with.")
    for key, value in weights.items():
        stored = checkpoint.weights.get(key, value)  # a subclass may have added tensors outside its network
        if key.startswith(_LAST_LAYER) and stored.shape[1:] == value.shape[1:] and has_other_classes:
            for name in set(stored_card.classes) & set(card.classes):
                value[card.classes.index(name)] = stored[stored_card.classes.index(name)]
        elif stored.shape == value.shape:
            weights[key] = stored
        elif not key.startswith(TRAINING_ONLY_PREFIX):
            raise UserError(f"{mismatch} sizes than this model, in {key}. Use the config that it was trained with.")
    model.load_state_dict(weights, strict=False)
