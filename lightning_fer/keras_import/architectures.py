"""The authors' six architectures. Each function matches Keras layers, and returns the state dict of our network."""

from dataclasses import dataclass

import torch

from lightning_fer.data.sequences import SEQUENCE_LENGTH
from lightning_fer.keras_import.archive import KerasArchive
from lightning_fer.keras_import.efficientnet import FEATURE_WIDTH, match_efficientnet
from lightning_fer.keras_import.graph import Layer, LayerGraph, Output
from lightning_fer.keras_import.tensors import (
    Weights,
    add_prefix,
    list_variables,
    read_batchnorm,
    read_dense,
    read_normalization,
)
from lightning_fer.schema import EMOTIONS, FEA_NAMES, IMAGE_SIZE

_STATIC_CLASSES = ("neutral", "happiness", "sadness", "surprise", "fear", "disgust", "anger")  # the LSTM has EMOTIONS
_CLASS_ORDER = [_STATIC_CLASSES.index(name) for name in EMOTIONS]
_CLASS_COUNT, _FEA_COUNT = len(EMOTIONS), len(FEA_NAMES)
_INPUT_NAMES = {(IMAGE_SIZE, IMAGE_SIZE, 3): "image", (_FEA_COUNT,): "fea", (SEQUENCE_LENGTH, _FEA_COUNT): "sequence"}
_MLP_WIDTHS = (128, 64)
_LSTM_WIDTH = 128  # of its state, and of the hidden layer after it
_FUSION_WIDTH = 512


@dataclass(frozen=True)
class ConvertedModel:
    architecture: str  # the name of the packaged config that builds the same network
    weights: Weights


def convert_model(archive: KerasArchive) -> ConvertedModel:
    """Raise UserError at the first layer that fits none of the architectures."""
    graph = LayerGraph(archive)
    inputs = _identify_inputs(graph)
    if len(inputs) == 2:
        architecture, output, weights = _match_fusion(graph, inputs["image"], inputs["fea"])
    elif "sequence" in inputs:
        architecture = "lstm"
        output, weights = _match_lstm(graph, inputs["sequence"])
    elif "fea" in inputs:
        architecture = "mlp"
        output, weights = _match_mlp_head(graph, *_match_mlp_features(graph, inputs["fea"]))
    else:
        architecture = "image"
        output, weights = _match_image_head(graph, *match_efficientnet(graph, inputs["image"]))
    graph.check_complete(output)
    return ConvertedModel(architecture, weights)


def _identify_inputs(graph: LayerGraph) -> dict[str, Output]:
    inputs: dict[str, Output] = {}
    for output, shape in graph.inputs.items():
        name = next((name for known_shape, name in _INPUT_NAMES.items() if shape == known_shape), None)
        if name is None:
            expected = " or ".join(map(str, _INPUT_NAMES))
            raise graph.create_layer_error(output.layer, f"its shape is {shape}, expected {expected}")
        if inputs and (len(inputs) > 1 or {name, *inputs} != {"image", "fea"}):
            raise graph.create_layer_error(output.layer, "expected a fusion to take one image and one FEA vector")
        inputs[name] = output
    if not inputs:
        raise graph.create_error("the model has no InputLayer")
    return inputs


def _match_dense(graph: LayerGraph, x: Output, sizes: tuple[int, int], activation: str) -> tuple[Output, Weights]:
    layer = graph.match_layer("Dense", x, units=sizes[1], activation=activation)
    return layer.output, read_dense(graph.tensors, list_variables(layer.group), *sizes)


def _match_static_classifier(graph: LayerGraph, x: Output, width: int) -> tuple[Output, Weights]:
    x, weights = _match_dense(graph, x, (width, _CLASS_COUNT), "softmax")
    return x, {key: value[_CLASS_ORDER] for key, value in weights.items()}


def _match_image_head(graph: LayerGraph, features: Output, weights: Weights) -> tuple[Output, Weights]:
    x, classifier = _match_static_classifier(graph, features, FEATURE_WIDTH)
    return x, weights | add_prefix("classifier", classifier)


def _match_mlp_features(graph: LayerGraph, fea: Output) -> tuple[Output, Weights]:
    x, first = _match_dense(graph, fea, (_FEA_COUNT, _MLP_WIDTHS[0]), "relu")
    return x, add_prefix("first", first)


def _match_mlp_head(graph: LayerGraph, features: Output, weights: Weights) -> tuple[Output, Weights]:
    x, hidden = _match_dense(graph, features, _MLP_WIDTHS, "relu")
    x, classifier = _match_static_classifier(graph, x, _MLP_WIDTHS[1])
    return x, weights | add_prefix("hidden.0", hidden) | add_prefix("classifier", classifier)


def _match_lstm(graph: LayerGraph, sequence: Output) -> tuple[Output, Weights]:
    normalization = graph.match_layer("Normalization", sequence, axis=([-1], -1, [2], 2))
    mean, divisor = read_normalization(graph.tensors, list_variables(normalization.group), _FEA_COUNT)
    lstm = graph.match_layer("LSTM", normalization.output, units=_LSTM_WIDTH, activation="tanh")
    kernel, recurrent_kernel, bias, _ = list_variables(f"{lstm.group}/cell")
    gate_width = 4 * _LSTM_WIDTH  # Keras and torch have the gates in the same order
    weights = {
        "centre": mean,
        "spread": divisor,
        "lstm.weight_ih_l0": graph.tensors.read_tensor(kernel, (_FEA_COUNT, gate_width)).T,
        "lstm.weight_hh_l0": graph.tensors.read_tensor(recurrent_kernel, (_LSTM_WIDTH, gate_width)).T,
        "lstm.bias_ih_l0": graph.tensors.read_tensor(bias, (gate_width,)),
        "lstm.bias_hh_l0": torch.zeros(gate_width),
    }
    x, hidden = _match_dense(graph, lstm.output, (_LSTM_WIDTH, _LSTM_WIDTH), "relu")
    x, classifier = _match_dense(graph, x, (_LSTM_WIDTH, _CLASS_COUNT), "softmax")
    return x, weights | add_prefix("hidden", hidden) | add_prefix("classifier", classifier)


def _match_fusion(graph: LayerGraph, image: Output, fea: Output) -> tuple[str, Output, Weights]:
    image, image_weights = match_efficientnet(graph, image)
    fea, fea_weights = _match_mlp_features(graph, fea)
    if graph.is_followed_by("Dense", image, activation="softmax"):
        image, image_weights = _match_image_head(graph, image, image_weights)
        fea, fea_weights = _match_mlp_head(graph, fea, fea_weights)
        architecture, output, head = _match_late_head(graph, image, fea)
    else:
        architecture = "intermediate_cross_attention"
        output, head = _match_intermediate_head(graph, image, fea)
    weights = add_prefix("image", image_weights) | add_prefix("fea", fea_weights) | add_prefix("head", head)
    return architecture, output, weights


def _match_late_head(graph: LayerGraph, image: Output, fea: Output) -> tuple[str, Output, Weights]:
    if graph.is_followed_by("Average", image, fea):
        return "late_average", graph.match_layer("Average", image, fea).output, {}
    layer = graph.match_layer("CrossAttention", image, fea, units=_CLASS_COUNT)
    weights: Weights = {}
    for name, gate in _read_gates(graph, layer, _CLASS_COUNT).items():  # both their rows and columns are classes
        weights[f"attend_{name}.weight"] = gate["weight"][_CLASS_ORDER][:, _CLASS_ORDER]
        weights[f"attend_{name}.bias"] = gate["bias"][_CLASS_ORDER]
    return "late_cross_attention", layer.output, weights


def _match_intermediate_head(graph: LayerGraph, image: Output, fea: Output) -> tuple[Output, Weights]:
    weights: Weights = {}
    projections = []
    for name, features, width in (("image", image, FEATURE_WIDTH), ("fea", fea, _MLP_WIDTHS[0])):
        x, dense = _match_dense(graph, features, (width, _FUSION_WIDTH), "relu")
        norm = graph.match_layer("BatchNormalization", x, axis=([1], 1, [-1], -1), scale=True)
        weights |= add_prefix(f"{name}.1", dense)
        weights |= add_prefix(f"{name}.3", read_batchnorm(graph.tensors, list_variables(norm.group), _FUSION_WIDTH))
        projections.append(norm.output)
    layer = graph.match_layer("CrossAttention", *projections, units_v1=_FUSION_WIDTH, units_v2=_FUSION_WIDTH)
    for name, gate in _read_gates(graph, layer, _FUSION_WIDTH).items():
        weights |= add_prefix(f"gate_{name}", gate)
    gated = [graph.match_layer("Flatten", Output(layer, port)).output for port in range(2)]
    x = graph.match_layer("Concatenate", *gated, axis=(-1, 1)).output
    x, classifier = _match_static_classifier(graph, x, 2 * _FUSION_WIDTH)
    return x, weights | add_prefix("classifier.1", classifier)


def _read_gates(graph: LayerGraph, layer: Layer, width: int) -> dict[str, Weights]:
    """The two Dense layers inside a CrossAttention layer, by the input that each one gates."""
    groups = {"image": f"{layer.group}/weight_layer_v1", "fea": f"{layer.group}/weight_layer_v2"}
    return {name: read_dense(graph.tensors, list_variables(group), width, width) for name, group in groups.items()}
