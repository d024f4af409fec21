"""Keras's ImageNet weights of EfficientNetB0: efficientnetb0_notop.h5, or efficientnetb0.h5."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from lightning_fer.errors import InputTooLargeError, UserError
from lightning_fer.keras_import.efficientnet import FEATURE_WIDTH
from lightning_fer.keras_import.hdf5 import MAX_FILE_BYTES, TensorFile, wrap_parsing_errors
from lightning_fer.keras_import.tensors import (
    Weights,
    add_prefix,
    read_batchnorm,
    read_convolution,
    read_dense,
    read_normalization,
)
from lightning_fer.networks.image import ImageClassifier

_IMAGENET_STD = (0.229, 0.224, 0.225)
_IMAGENET_CLASS_COUNT = 1000


def load_imagenet_weights(network: ImageClassifier, path: Path) -> None:
    """Load the backbone and its input normalization, before its BatchNorm layers are folded or replaced.

    The file has no config. As in Keras, its layers are assigned by their order, which is also timm's.
    """
    file = _open_file(path)
    layers = _list_layers(file)
    module_types = nn.Conv2d, nn.BatchNorm2d
    modules = {name: module for name, module in network.backbone.named_modules() if isinstance(module, module_types)}
    layer_count = 1 + len(modules)  # the first is the Normalization
    if len(layers) not in (layer_count, layer_count + 1):
        raise UserError(
            f"{path} has {len(layers)} layers with weights, expected {layer_count}. "
            "Set --model.weights to Keras's efficientnetb0_notop.h5."
        )
    weights: Weights = {}
    with wrap_parsing_errors(path, "the tensors of a layer"):
        mean, divisor = read_normalization(file, layers[0], 3)
        for (name, module), names in zip(modules.items(), layers[1:layer_count], strict=True):
            if isinstance(module, nn.Conv2d):
                weights |= add_prefix(name, read_convolution(file, names, module))
            else:
                weights |= add_prefix(name, read_batchnorm(file, names, module.num_features))
        for names in layers[layer_count:]:  # ImageNet's classifier, which is discarded
            read_dense(file, names, FEATURE_WIDTH, _IMAGENET_CLASS_COUNT)
    file.check_all_read()
    network.backbone.load_state_dict(weights)
    # With weights="imagenet", Keras adds a Rescaling by 1 / sqrt(std) after the Normalization.
    network.mean.copy_(255 * mean.view_as(network.mean))
    network.std.copy_(255 * (divisor * torch.tensor(_IMAGENET_STD).sqrt()).view_as(network.std))


def _open_file(path: Path) -> TensorFile:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --model.weights.") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputTooLargeError(f"{path} exceeds the limit of {MAX_FILE_BYTES:,} bytes. Check --model.weights.")
    return TensorFile(path, content)


def _list_layers(file: TensorFile) -> list[list[str]]:
    """The dataset names of each layer that has weights."""
    with wrap_parsing_errors(file.path, "its list of layers"):
        layers = [
            [f"{layer}/{name}" for name in np.asarray(file.root[layer].attrs["weight_names"]).astype(str)]
            for layer in np.asarray(file.root.attrs["layer_names"]).astype(str)
        ]
    return [names for names in layers if names]
