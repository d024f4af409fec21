"""The Python API for inference."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_fer.data.calibration import check_calibrated_participant
from lightning_fer.data.config import DataConfig
from lightning_fer.data.face_detection import find_face, get_face_detector
from lightning_fer.data.inputs import FEA, INPUTS, SEQUENCE, has_image_input
from lightning_fer.data.labeling import filter_labeled_rows
from lightning_fer.data.readers.columns import DEFAULT_COLUMN_NAMES
from lightning_fer.data.resolver import inherit_options, list_column_sources
from lightning_fer.data.samples import Samples
from lightning_fer.errors import UserError
from lightning_fer.inference.backend import Backend, predict_inputs
from lightning_fer.inference.fea_inputs import FeaReader, SequenceReader, create_header
from lightning_fer.inference.image_inputs import ImageReader
from lightning_fer.inference.inputs import LazyInput
from lightning_fer.inference.stream import StreamBuffer
from lightning_fer.schema import ROUND_COLUMN
from lightning_fer.utils.extras import require_torch
from lightning_fer.utils.files import is_exported
from lightning_fer.utils.text import (
    canonicalize_values,
    format_truncated_list,
    get_class_key,
    map_distinct_values,
    normalize_class_name,
)


class Predictor:
    """Returns probabilities by class name: a dict for one sample, and a data frame for many.

    >>> predictor = Predictor.load("checkpoints/mlp/version_0")
    >>> predictor(weights)  # 63 activations
    {'anger': 0.01, 'disgust': 0.02, ...}

    A sample that gets no prediction, such as a frame with lost tracking, has NaN for every class.
    """

    def __init__(self, backend: Backend, crop: bool | None = None) -> None:
        self._backend = backend
        self.inputs = tuple(backend.inputs)
        card = backend.card
        self.classes, self.features = card.classes, card.features
        self.synthetic = card.synthetic  # whether the training data was synthetic
        self.tolerates_missing = card.tolerates_missing  # whether a subset of `inputs` is enough
        self.crop = True if crop is None and card.crops else crop
        self._source = source = inherit_options(DataConfig(""), card, ("columns", "time_unit"))
        fea_readers = {FEA.name: FeaReader, SEQUENCE.name: SequenceReader}
        self._readers: dict[str, Any] = {
            name: fea_readers[name](card.features, source) if name in fea_readers else ImageReader(name, self.crop)
            for name in self.inputs
        }
        self._stream_buffers: dict[object, StreamBuffer] = {}  # by person, for `stream`
        if self.crop and has_image_input(self.inputs):
            get_face_detector()  # fail early if the face detector is unavailable

    @classmethod
    def load(
        cls, run: str | Path, device: str = "cpu", config: str | Path | None = None, crop: bool | None = None
    ) -> "Predictor":
        """`run` is a run directory, a checkpoint, a baseline, or an exported .onnx file, which needs no torch.

        `config` is a YAML file that names the checkpoint's custom classes, if any. With `crop`, the face is detected
        and cropped in each image. `crop` defaults to true if the model was trained with cropping.
        """
        if is_exported(run):
            from lightning_fer.inference.onnx_backend import OnnxBackend

            return cls(OnnxBackend(Path(run).expanduser(), device), crop)
        require_torch(f"A checkpoint such as {run}")
        from lightning_fer.inference.torch_backend import TorchBackend, load_run

        return cls(TorchBackend(load_run(Path(run), config), device), crop)

    def warm_up(self) -> None:
        """Run the model on dummy input, since the first call is many times slower than later ones."""
        self._backend.compute([INPUTS[name].create_dummy_input(1, self.features) for name in self.inputs], None)
        if self.crop and has_image_input(self.inputs):
            find_face(np.zeros((720, 1280, 3), np.uint8))

    def calibrated(self, fea: Any, labels: Sequence[Any]) -> "Predictor":
        """Return a new predictor adapted to the participant in `fea`. Untracked and unlabeled frames are skipped."""
        if FEA.name not in self.inputs:
            raise UserError("This model cannot be calibrated. Train one with --config fea_plus.")
        frames = self._readers[FEA.name](fea)
        if len(labels) != len(frames.present):
            raise UserError(
                f"There are {len(frames.present)} frames and {len(labels)} labels. Give one for each frame."
            )
        names = map_distinct_values(labels, lambda label: "" if pd.isna(label) else normalize_class_name(label))
        table = pd.DataFrame(
            {
                "label": canonicalize_values(names, get_class_key, self.classes),
                "lost": ~frames.present,
                "split": "train",
            }
        )
        if unknown := sorted(set(table["label"].unique()) - {"", *self.classes}):
            raise UserError(
                f"The model has no class {format_truncated_list(unknown)}. Its classes are {', '.join(self.classes)}."
            )
        samples = Samples.of(table, frames.load(slice(None)), features=tuple(self.features), frames=True)
        samples = filter_labeled_rows(samples, DataConfig(""))
        if not len(samples):
            raise UserError("No frame is both tracked and labeled. Record again.")
        return type(self)(self._backend.calibrated(samples), self.crop)

    def predict(self, *values: Any, **named: Any) -> dict[str, float] | pd.DataFrame:
        """Takes `inputs` in their order or by name, or one data frame with a column for each feature and image."""
        provided = self._bind_arguments(values, named)
        for value in (*values, *named.values()) if self._backend.card.calibrated_participant is not None else ():
            self.check_participants(_list_participants(value, self._source), "the data frame")
        lazy_inputs = {name: self._readers[name](value) for name, value in provided.items()}
        probabilities = self._predict(lazy_inputs)
        if all(lazy_input.is_single for lazy_input in lazy_inputs.values()):
            return dict(zip(self.classes, probabilities[0].tolist(), strict=True))
        pandas_inputs = (value for value in provided.values() if isinstance(value, pd.DataFrame | pd.Series))
        index = next((value.index for value in pandas_inputs if len(value) == len(probabilities)), None)
        return pd.DataFrame(probabilities, index, self.classes)

    __call__ = predict

    def check_participants(self, participants: Sequence[object], location: str) -> None:
        """Raise UserError if the model is calibrated, and `participants` from `location` names another participant."""
        check_calibrated_participant(self._backend.card, participants, location)

    def stream(
        self, frame: Any, time: float, smoothing: float = 0.0, person: object = None, **images: Any
    ) -> dict[str, float]:
        """Predict for one frame of a live stream. The result equals that of `lightning-fer predict` for its row.

        `frame` is the FEAs, or None while tracking is lost. For an image-only model it is the image, and a fusion
        takes its `images` by name. `time` is in seconds; if it decreases, the stream restarts. Probabilities are
        averaged over `smoothing` seconds. Each `person` has a separate buffer.
        """
        if not math.isfinite(time):
            raise UserError(f"time must be a finite number of seconds, got {time}.")
        if not smoothing >= 0:
            raise UserError(f"smoothing must be at least 0 seconds, got {smoothing}.")
        frame_input = next((name for name in self.inputs if not INPUTS[name].is_image), self.inputs[0])
        image_inputs = [name for name in self.inputs if name != frame_input]
        if not images.keys() <= set(image_inputs):
            raise UserError(f"This model is called as stream({', '.join(['frame', 'time', *image_inputs])}).")
        if person is not None and person not in self._stream_buffers:
            self.check_participants([name for name in (*self._stream_buffers, person) if name is not None], "person")
        buffer = self._stream_buffers.get(person) or self._stream_buffers.setdefault(person, StreamBuffer())
        lazy_inputs = {name: self._readers[name]([images.get(name)]) for name in image_inputs}
        if INPUTS[frame_input].is_image:
            lazy_inputs[frame_input] = self._readers[frame_input]([frame])
        else:
            values, is_tracked, signature = self._readers[frame_input].read_frame(frame)
            is_tracked = buffer.add(values, is_tracked, signature, time)
            network_input = buffer.get_sequence() if frame_input == SEQUENCE.name else values
            lazy_inputs[frame_input] = LazyInput(network_input[None].__getitem__, np.array([is_tracked]), True)
        probabilities = buffer.smooth_probabilities(self._predict(lazy_inputs)[0], time, smoothing)
        return dict(zip(self.classes, probabilities.tolist(), strict=True))

    def _bind_arguments(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        provided = dict(zip(self.inputs, values, strict=False)) | named
        if len(values) == len(provided) == 1 and isinstance(values[0], pd.DataFrame):
            if len(self.inputs) > 1 or has_image_input(self.inputs):
                provided = {name: reader.select_columns(values[0]) for name, reader in self._readers.items()}
        elif len(provided) != len(values) + len(named):
            provided = {}
        provided = {name: value for name, value in provided.items() if value is not None}
        lacks_inputs = len(provided) < len(self.inputs) and not self.tolerates_missing
        if not provided or not provided.keys() <= set(self.inputs) or lacks_inputs:
            raise UserError(f"This model is called as predictor({', '.join(f'{name}=...' for name in self.inputs)}).")
        return provided

    def _predict(self, lazy_inputs: dict[str, LazyInput]) -> np.ndarray:
        if len(self.inputs) == 1 and lazy_inputs[self.inputs[0]].is_single:  # fast path for per-frame calls
            lazy_input = lazy_inputs[self.inputs[0]]
            values = lazy_input.load([0])
            if not lazy_input.present[0]:
                return np.full((1, len(self.classes)), np.nan)
            return self._backend.compute([values], None)
        counts = {name: len(lazy_input.present) for name, lazy_input in lazy_inputs.items()}
        count = max(counts.values())
        if min(counts.values()) < count:
            raise UserError(f"The inputs differ in length: {counts}. Give one of each for every sample.")
        inputs = [
            lazy_inputs.get(name) or reader(reader.create_missing(count)) for name, reader in self._readers.items()
        ]
        return predict_inputs(self._backend, inputs)


def _list_participants(value: Any, source: DataConfig) -> list[object]:
    """Return the distinct IDs in the participant column, if `value` is a data frame that has one."""
    if not isinstance(value, pd.DataFrame) or source.columns.participant == ROUND_COLUMN:
        return []
    columns = list_column_sources(create_header(value), source, DEFAULT_COLUMN_NAMES)["participant"]
    return [name for candidate in columns[:1] for name in value.iloc[:, candidate.column or 0].dropna().unique()]
