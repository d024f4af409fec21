"""The interface of inference backends, and batched inference."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from lightning_fer.data.examples import Examples
from lightning_fer.data.inputs import INPUTS, find_usable_examples
from lightning_fer.data.samples import Samples
from lightning_fer.inference.inputs import LazyInput
from lightning_fer.runs.model_card import ModelCard


class Backend(Protocol):
    """Runs a model with PyTorch or ONNX Runtime."""

    inputs: tuple[str, ...]
    card: ModelCard

    def compute(self, arrays: list[np.ndarray], present: np.ndarray | None) -> np.ndarray:
        """Return probabilities for one array per input. `present` is a [samples, inputs] mask."""

    def calibrated(self, samples: Samples) -> "Backend": ...


def predict_inputs(backend: Backend, inputs: Sequence[LazyInput]) -> np.ndarray:
    """Return [samples, classes] probabilities, with NaN for a sample that lacks a required input."""

    def get_presence_mask(rows: Any) -> np.ndarray:
        return np.stack([lazy_input.present[rows] for lazy_input in inputs], 1)

    tolerates_missing = backend.card.tolerates_missing
    batch_size = min(INPUTS[name].inference_batch_size for name in backend.inputs)
    probabilities = np.full((len(inputs[0].present), len(backend.card.classes)), np.nan, np.float32)
    usable_rows = np.flatnonzero(find_usable_examples(get_presence_mask(slice(None)), tolerates_missing))
    for start in range(0, len(usable_rows), batch_size):
        rows = usable_rows[start : start + batch_size]
        arrays = [lazy_input.load(rows) for lazy_input in inputs]
        row_mask = find_usable_examples(
            get_presence_mask(rows), tolerates_missing
        )  # `load` clears it if no face is detected
        if not row_mask.all():
            rows, arrays = rows[row_mask], [array[row_mask] for array in arrays]
        if len(rows):
            probabilities[rows] = backend.compute(arrays, get_presence_mask(rows))
    return probabilities


def predict_examples(backend: Backend, examples: Examples) -> np.ndarray:
    specs = [INPUTS[name] for name in backend.inputs]
    inputs = [LazyInput(partial(spec.load, examples), spec.present(examples), False) for spec in specs]
    return predict_inputs(backend, inputs)
