"""The input types of a model: FEA vectors, FEA sequences and images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from lightning_fer.data.images import DECODE_THREAD_COUNT, have_faces, load_images
from lightning_fer.data.sequences import SEQUENCE_LENGTH
from lightning_fer.data.tracking import find_lost_frames, is_out_of_range
from lightning_fer.schema import FEA_NAMES, IMAGE_SIZE, VIEWS

if TYPE_CHECKING:
    from lightning_fer.data.examples import Examples


@dataclass(frozen=True)
class Input:
    name: str  # in a batch, a `Predictor` call and an ONNX file
    title: str  # in messages and tables
    modality: ClassVar[str]  # the data subset that contains it
    part: ClassVar[str]  # the fusion submodel that reads it
    is_image: ClassVar[bool] = False  # decoded from files, augmented, and run through a backbone
    inference_batch_size: ClassVar[int]  # does not affect results. Larger batches exceed the CPU cache
    missing_value: ClassVar[float] = -1  # marks the input as missing for an exported model

    def present(self, examples: "Examples") -> np.ndarray:
        """Mask the examples that have this input."""
        raise NotImplementedError

    def load(self, examples: "Examples", rows: np.ndarray, threads: int = DECODE_THREAD_COUNT) -> np.ndarray:
        """Return the network input for `rows`. Missing values are filled with zeros."""
        raise NotImplementedError

    def is_missing(self, values: Any, features: Sequence[str]) -> Any:
        """Mask the rows of [B, ...] `values` that encode a missing input. An exported model takes no explicit mask."""
        raise NotImplementedError

    def create_dummy_input(self, count: int, features: Sequence[str]) -> np.ndarray:
        """Return plausible float32 values for tracing and verifying an export."""
        raise NotImplementedError


class FeaInput(Input):
    """[features] float32."""

    modality = part = "fea"
    inference_batch_size = 8192

    def present(self, examples: "Examples") -> np.ndarray:
        return examples.table["has_fea"].to_numpy(bool)

    def load(self, examples: "Examples", rows: np.ndarray, threads: int = DECODE_THREAD_COUNT) -> np.ndarray:
        return examples.fea[rows]

    def is_missing(self, values: Any, features: Sequence[str]) -> Any:
        return find_lost_frames(values) | _is_invalid(values, features).any(1)

    def create_dummy_input(self, count: int, features: Sequence[str]) -> np.ndarray:
        return np.random.default_rng(count).random((count, len(features)), np.float32) ** 4


class SequenceInput(Input):
    """[30, features] float32: one second of frames, oldest first."""

    modality = "sequence"
    part = "fea"
    inference_batch_size = 256

    def present(self, examples: "Examples") -> np.ndarray:
        return examples.table["sequence"].to_numpy() >= 0

    def load(self, examples: "Examples", rows: np.ndarray, threads: int = DECODE_THREAD_COUNT) -> np.ndarray:
        if examples.sequences is None:
            return np.zeros((len(rows), SEQUENCE_LENGTH, examples.fea.shape[1]), np.float32)
        return examples.sequences[examples.table["sequence"].to_numpy()[rows]]

    def is_missing(self, values: Any, features: Sequence[str]) -> Any:
        return find_lost_frames(values[:, -1]) | _is_invalid(values, features).flatten(1).any(1)

    def create_dummy_input(self, count: int, features: Sequence[str]) -> np.ndarray:
        return FEA.create_dummy_input(count * SEQUENCE_LENGTH, features).reshape(count, SEQUENCE_LENGTH, -1)


class ImageInput(Input):
    """[3, 224, 224] in [0, 255]."""

    modality = part = "image"
    is_image = True
    inference_batch_size = 16
    missing_value = 0

    def present(self, examples: "Examples") -> np.ndarray:
        paths = examples.table[self.name]
        return have_faces(paths.tolist()) if examples.crop else (paths != "").to_numpy()

    def load(self, examples: "Examples", rows: np.ndarray, threads: int = DECODE_THREAD_COUNT) -> np.ndarray:
        paths = examples.table[self.name].iloc[rows].tolist()
        return load_images(paths, threads, examples.crop).transpose(0, 3, 1, 2)

    def is_missing(self, values: Any, features: Sequence[str]) -> Any:
        return (values.flatten(1) == 0).all(1)

    def create_dummy_input(self, count: int, features: Sequence[str]) -> np.ndarray:
        """Return smooth images, because white noise causes out-of-distribution activations in a backbone."""
        coarse = np.random.default_rng(count).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
        images = [np.asarray(Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE))) for pixels in coarse]
        return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32, order="C")


FEA = FeaInput("fea", "FEA")
IMAGE = ImageInput("image", "image")  # any one view
SEQUENCE = SequenceInput("sequence", "FEA sequence")
INPUTS: dict[str, Input] = {
    input_.name: input_ for input_ in (FEA, SEQUENCE, IMAGE, *(ImageInput(view, view) for view in VIEWS))
}


def _is_invalid(values: Any, features: Sequence[str]) -> Any:
    return is_out_of_range(values) if set(features) <= set(FEA_NAMES) else ~(values.abs() < np.inf)


def resolve_input_names(inputs: Sequence[str], model_inputs: Sequence[str]) -> tuple[str, ...]:
    """Return `inputs`, with "fea" replaced by "sequence" if `model_inputs` includes "sequence"."""
    return tuple(SEQUENCE.name if name == FEA.name and SEQUENCE.name in model_inputs else name for name in inputs)


def get_modalities(inputs: Sequence[str]) -> set[str]:
    return {INPUTS[name].modality for name in inputs}


def has_image_input(inputs: Sequence[str]) -> bool:
    return any(INPUTS[name].is_image for name in inputs)


def find_usable_examples(present: Any, tolerates_missing: bool) -> Any:
    """Mask the examples that can be predicted, from the [examples, inputs] mask `present`."""
    return present.any(1) if tolerates_missing else present.all(1)
