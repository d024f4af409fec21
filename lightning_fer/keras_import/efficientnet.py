"""Keras's EfficientNetB0, matched against the layers of the equivalent timm model."""

from typing import Any

import timm
import torch
from torch import nn

from lightning_fer.keras_import.graph import Layer, LayerGraph, Output
from lightning_fer.keras_import.tensors import (
    Weights,
    add_prefix,
    list_variables,
    read_batchnorm,
    read_convolution,
    read_normalization,
)

KERAS_BACKBONE = "tf_efficientnet_b0.aa_in1k"
FEATURE_WIDTH = 1280
_CHANNEL_AXIS = ([3], 3, [-1], -1)
_SWISH = ("swish", "silu")


def match_efficientnet(graph: LayerGraph, image: Output) -> tuple[Output, Weights]:
    """Return the pooled features, and the weights of an ImageClassifier without its last layer."""
    x, normalization = _match_preprocessing(graph, image)
    matcher = _BackboneMatcher(graph)
    features = matcher.match_backbone(x)
    return features, normalization | add_prefix("backbone", matcher.weights)


def _match_preprocessing(graph: LayerGraph, x: Output) -> tuple[Output, Weights]:
    """Reduce the Rescaling and Normalization layers to one (image - mean) / std."""
    mean, std = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    while (layer := graph.find_consumer(x)) and layer.class_name in ("Rescaling", "Normalization"):
        if layer.class_name == "Normalization":
            graph.match_layer("Normalization", x, axis=_CHANNEL_AXIS)
            center, divisor = read_normalization(graph.tensors, list_variables(layer.group), 3)
        else:
            graph.match_layer("Rescaling", x)
            scale, offset = (_read_channel_option(graph, layer, name) for name in ("scale", "offset"))
            center, divisor = -offset / scale, 1 / scale
        mean, std, x = mean + center * std, std * divisor, layer.output
        if not (torch.cat([mean, std]).float().isfinite().all() and std.float().all()):
            raise graph.create_layer_error(layer, "expected a finite scale other than 0, and a finite offset")
    return x, {"mean": mean.float().view(1, 3, 1, 1), "std": std.float().view(1, 3, 1, 1)}


def _read_channel_option(graph: LayerGraph, layer: Layer, name: str) -> torch.Tensor:
    try:
        return torch.tensor(layer.options.get(name), dtype=torch.float64).expand(3)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise graph.create_layer_error(layer, f"expected its {name} to be one number or three") from error


class _BackboneMatcher:
    """Each method matches the Keras layers after `x` with timm's modules, and returns the last one's output."""

    def __init__(self, graph: LayerGraph) -> None:
        self.graph = graph
        self.weights: Weights = {}
        with torch.random.fork_rng([]):  # only its structure is used
            self.backbone: Any = timm.create_model(KERAS_BACKBONE, num_classes=0)
        self.module_names = {module: name for name, module in self.backbone.named_modules()}

    def match_backbone(self, x: Output) -> Output:
        backbone = self.backbone
        x = self._match_convolution_unit(x, backbone.conv_stem, backbone.bn1)
        for stage in backbone.blocks:
            for block in stage:
                x = self._match_block(x, block)
        x = self._match_convolution_unit(x, backbone.conv_head, backbone.bn2)
        return self.graph.match_layer("GlobalAveragePooling2D", x).output

    def _match_block(self, shortcut: Output, block: Any) -> Output:
        if hasattr(block, "conv_pwl"):
            x = self._match_convolution_unit(shortcut, block.conv_pw, block.bn1)
            x = self._match_convolution_unit(x, block.conv_dw, block.bn2)
            projection = block.conv_pwl, block.bn3
        else:  # the first block has no expansion
            x = self._match_convolution_unit(shortcut, block.conv_dw, block.bn1)
            projection = block.conv_pw, block.bn2
        x = self._match_convolution_unit(self._match_squeeze_excite(x, block.se), *projection)
        return self.graph.match_layer("Add", x, shortcut).output if block.has_skip else x

    def _match_squeeze_excite(self, x: Output, module: Any) -> Output:
        gate = self.graph.match_layer("GlobalAveragePooling2D", x).output
        gate = self.graph.match_layer("Reshape", gate, target_shape=[1, 1, module.conv_reduce.in_channels]).output
        gate = self._match_convolution(gate, module.conv_reduce, _SWISH)
        gate = self._match_convolution(gate, module.conv_expand, "sigmoid")
        return self.graph.match_layer("Multiply", x, gate).output

    def _match_convolution_unit(self, x: Output, convolution: nn.Conv2d, norm: Any) -> Output:
        """A convolution, its BatchNorm, and the activation that timm has inside the BatchNorm."""
        x = self._match_convolution(x, convolution, "linear")
        layer = self.graph.match_layer("BatchNormalization", x, axis=_CHANNEL_AXIS, scale=True)
        self._add_weights(norm, read_batchnorm(self.graph.tensors, list_variables(layer.group), norm.num_features))
        if isinstance(norm.act, nn.Identity):
            return layer.output
        return self.graph.match_layer("Activation", layer.output, activation=_SWISH).output

    def _match_convolution(self, x: Output, convolution: nn.Conv2d, activation: str | tuple[str, ...]) -> Output:
        is_strided = convolution.stride != (1, 1)
        if is_strided:  # Keras pads explicitly. On these even sizes, that equals "same" padding
            radius = convolution.kernel_size[0] // 2
            x = self.graph.match_layer("ZeroPadding2D", x, padding=[[radius - 1, radius]] * 2).output
        layer = self.graph.match_layer(
            "Conv2D" if convolution.groups == 1 else "DepthwiseConv2D",
            x,
            filters=convolution.out_channels if convolution.groups == 1 else None,
            kernel_size=list(convolution.kernel_size),
            strides=list(convolution.stride),
            padding="valid" if is_strided else "same",
            use_bias=convolution.bias is not None,
            activation=activation,
        )
        self._add_weights(convolution, read_convolution(self.graph.tensors, list_variables(layer.group), convolution))
        return layer.output

    def _add_weights(self, module: nn.Module, weights: Weights) -> None:
        self.weights |= add_prefix(self.module_names[module], weights)
