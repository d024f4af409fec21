"""The layer graph of a Keras config, and matching it against an expected architecture, layer by layer."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_fer.errors import UserError
from lightning_fer.keras_import.archive import KerasArchive
from lightning_fer.keras_import.hdf5 import wrap_parsing_errors

_MODEL_CLASSES = ("Functional", "Sequential")
_INFERENCE_IDENTITIES = (
    *("Dropout", "SpatialDropout1D"),
    *("RandomBrightness", "RandomContrast", "RandomFlip", "RandomRotation", "RandomTranslation", "RandomZoom"),
)
# The options that change a layer's output, with Keras's defaults. A layer must have these, unless others are expected.
_DEFAULT_OPTIONS = {
    "activation": "linear",
    "use_bias": True,
    "data_format": "channels_last",
    "strides": [1, 1],
    "dilation_rate": [1, 1],
    "groups": 1,
    "depth_multiplier": 1,
    "keepdims": False,
    "epsilon": 1e-3,
    "center": True,
    "renorm": False,
    "invert": False,
    "mean": None,
    "recurrent_activation": "sigmoid",
    **dict.fromkeys(("return_sequences", "return_state", "go_backwards", "stateful", "time_major"), False),
}


@dataclass(eq=False)
class Layer:
    name: str
    class_name: str
    options: dict[str, Any]
    group: str  # in the HDF5 file
    inputs: tuple["Output", ...]

    @property
    def output(self) -> "Output":
        return Output(self, 0)


class Output(NamedTuple):
    layer: Layer
    port: int  # the index among the layer's outputs


class LayerGraph:
    """Nested models are inlined, and layers that do nothing at inference are dropped. No layer's name matters."""

    def __init__(self, archive: KerasArchive) -> None:
        self.path, self.tensors = archive.path, archive.tensors
        self.inputs: dict[Output, tuple] = {}  # → its shape, without the batch dimension
        self._unmatched: list[Layer] = []  # in the order of the config
        with wrap_parsing_errors(self.path, "config.json"):
            if (class_name := archive.config["class_name"]) not in _MODEL_CLASSES:
                raise self.create_error(f"the model is a {class_name}, expected a Functional model")
            self._outputs = self._add_model(archive.config, "", None)

    def find_consumer(self, *inputs: Output) -> Layer | None:
        """Return the first unmatched layer that reads exactly `inputs`."""
        return next((layer for layer in self._unmatched if layer.inputs == inputs), None)

    def is_followed_by(self, class_name: str, *inputs: Output, **options: Any) -> bool:
        layer = self.find_consumer(*inputs)
        return layer is not None and not _describe_difference(layer, class_name, options)

    def match_layer(self, class_name: str, *inputs: Output, **options: Any) -> Layer:
        """Return the layer that reads `inputs`. Raise UserError unless it has this class and these `options`."""
        layer = self.find_consumer(*inputs)
        if layer is None:
            expected = f"{class_name} on the output of {' and '.join(repr(output.layer.name) for output in inputs)}"
            for other in self._unmatched:
                if set(other.inputs) & set(inputs):
                    raise self.create_layer_error(other, f"expected {expected}")
            raise self.create_layer_error(inputs[0].layer, f"expected it to be followed by {class_name}")
        if difference := _describe_difference(layer, class_name, options):
            raise self.create_layer_error(layer, difference)
        self._unmatched.remove(layer)
        return layer

    def check_complete(self, output: Output) -> None:
        """Check that `output` is the model's only output, and that every layer and tensor has been used."""
        if self._unmatched:
            raise self.create_layer_error(self._unmatched[0], "expected no further layer")
        if self._outputs != [output]:
            raise self.create_layer_error(output.layer, "expected it to be the model's only output")
        self.tensors.check_all_read()

    def create_layer_error(self, layer: Layer, problem: str) -> UserError:
        return self.create_error(f"the layer {layer.name!r} ({layer.class_name}) does not fit: {problem}")

    def create_error(self, problem: str) -> UserError:
        return UserError(f"{self.path}: {problem}. Use one of the models that `lightning-fer import` lists.")

    def _add_model(self, model: dict[str, Any], group: str, arguments: list[Output] | None) -> list[Output]:
        """Add the layers, and return the model's outputs. `arguments` are the inputs of a nested model."""
        config, is_sequential = model["config"], model["class_name"] == "Sequential"
        input_names = [] if is_sequential else [name for name, _ in _iterate_references(config["input_layers"])]
        outputs_by_name: dict[str, list[Output]] = {}
        outputs = arguments or []
        class_counts: Counter[str] = Counter()
        for entry in config["layers"]:
            class_name, options = entry["class_name"], entry["config"]
            name = entry.get("name") or options["name"]
            suffix = f"_{class_counts[class_name]}" if class_counts[class_name] else ""
            class_counts[class_name] += 1
            layer = Layer(name, class_name, dict(options), f"{group}layers/{_to_snake_case(class_name)}{suffix}", ())
            if class_name == "InputLayer":
                if arguments is None:
                    self.inputs[layer.output] = tuple(options.get("batch_shape") or options["batch_input_shape"])[1:]
                outputs = [arguments[0 if is_sequential else input_names.index(name)] if arguments else layer.output]
            else:
                layer.inputs = tuple(outputs if is_sequential else self._resolve_inputs(layer, entry, outputs_by_name))
                outputs = self._add_layer(layer, entry)
            outputs_by_name[name] = outputs
        if is_sequential:
            return outputs
        return [outputs_by_name[name][port] for name, port in _iterate_references(config["output_layers"])]

    def _add_layer(self, layer: Layer, entry: dict[str, Any]) -> list[Output]:
        if layer.class_name in _MODEL_CLASSES:
            return self._add_model(entry, f"{layer.group}/", list(layer.inputs))
        if layer.class_name in _INFERENCE_IDENTITIES:
            return list(layer.inputs)
        self._unmatched.append(layer)
        return [Output(layer, port) for port in range(max(len(layer.inputs), 1))]  # CrossAttention has two outputs

    def _resolve_inputs(self, layer: Layer, entry: dict[str, Any], outputs: dict[str, list[Output]]) -> list[Output]:
        calls = entry["inbound_nodes"]
        if len(calls) != 1:
            raise self.create_layer_error(layer, f"it is called {len(calls)} times, expected once")
        if _forces_training(calls[0]):
            raise self.create_layer_error(layer, "it is called with training=True")
        return [outputs[name][port] for name, port in _iterate_references(calls[0])]


def _describe_difference(layer: Layer, class_name: str, options: dict[str, Any]) -> str | None:
    if layer.class_name != class_name:
        return f"expected {class_name}"
    for name, expected in (_DEFAULT_OPTIONS | options).items():
        actual = layer.options.get(name, _DEFAULT_OPTIONS.get(name))
        if actual not in (expected if isinstance(expected, tuple) else (expected,)):  # a tuple lists alternatives
            return (
                f"its {name} is {str(actual)[:60]}, expected {expected[0] if isinstance(expected, tuple) else expected}"
            )
    return None


def _iterate_references(value: Any) -> Iterator[tuple[str, int]]:
    """Yield the layer name and port of each [name, node, port, ...] list. Keras 2 and 3 nest them differently."""
    if isinstance(value, list) and list(map(type, value[:3])) == [str, int, int]:
        yield value[0], value[2]
        value = value[3:]  # Keras 2's keyword arguments, which can be tensors too
    if isinstance(value, list | dict):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iterate_references(child)


def _forces_training(call: Any) -> bool:
    keyword_arguments = [call["kwargs"]] if isinstance(call, dict) else [item[3] for item in call if len(item) > 3]
    return any(arguments.get("training") for arguments in keyword_arguments)


def _to_snake_case(class_name: str) -> str:
    """As in Keras's HDF5 paths: DepthwiseConv2D → depthwise_conv2d, and LSTM → lstm."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", class_name).lower()
