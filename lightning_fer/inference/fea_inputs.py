"""Converts FEAs from arrays, mappings and data frames to frames or sequences, with a mask of the tracked ones."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_fer.data.config import DataConfig
from lightning_fer.data.readers.columns import ColumnMapping, is_feature_name
from lightning_fer.data.readers.raw_table import RawTable, clear_missing_values, to_text
from lightning_fer.data.resolver import Agreement, Source, choose_time_column, choose_validity
from lightning_fer.data.sequences import SEQUENCE_LENGTH, build_sequences
from lightning_fer.data.tracking import (
    compute_frame_signatures,
    find_frozen_frames,
    find_lost_frames,
    is_out_of_range,
    parse_validity_flags,
)
from lightning_fer.errors import UserError
from lightning_fer.inference.inputs import LazyInput, convert_tensor
from lightning_fer.schema import FEA_COUNT_WITH_TONGUE, FEA_NAMES
from lightning_fer.utils.text import get_participant_key, map_distinct_values

_MAX_CACHED_LAYOUTS = 64
_DATA_FRAME = Path("The data frame")  # its name in messages
_ParsedFrames = tuple[np.ndarray, np.ndarray, np.ndarray]  # features, lost-tracking mask, face weights


def create_header(names: Any) -> RawTable:
    return RawTable(_DATA_FRAME, [str(name).strip() for name in names])


class FeaReader:
    def __init__(self, features: Sequence[str], source: DataConfig) -> None:
        """`source` has the column names and the time unit of the model's training."""
        self.features, self.source = list(features), source
        self.has_quest_features = set(features) <= set(FEA_NAMES)
        self._layouts: dict[tuple, ColumnMapping] = {}

    def __call__(self, data: Any) -> LazyInput:
        (values, is_lost, _), is_single = self._read(data)
        return LazyInput(values.__getitem__, ~is_lost, is_single)

    def read_frame(self, data: Any) -> tuple[np.ndarray, bool, int]:
        """Return the features, tracking state and signature of one frame. None means lost tracking."""
        if data is None:
            return np.zeros(len(self.features), np.float32), False, 0
        (values, is_lost, face), _ = self._read(data)
        if len(values) != 1:
            raise UserError(f"A stream takes one frame at a time, and got {len(values)}.")
        return values[0], not is_lost[0], compute_frame_signatures(face)[0]

    def create_missing(self, count: int) -> np.ndarray:
        return np.full((count, len(self.features)), np.nan)

    def select_columns(self, table: pd.DataFrame) -> pd.DataFrame | None:
        has_weights = (
            any(map(is_feature_name, map(str, table))) or create_header(table).find(*self.features) is not None
        )
        return table if has_weights else None

    def _read(self, data: Any) -> tuple[_ParsedFrames, bool]:
        """Return the parsed frames, and whether `data` is a single frame."""
        if not isinstance(data, np.ndarray):
            if isinstance(data, pd.DataFrame) and _has_names(data.columns):
                return self._read_table(data)[0], False
            if isinstance(data, Mapping | pd.Series) and _has_names(data.keys()):
                cells = np.array([data.to_numpy() if isinstance(data, pd.Series) else [*data.values()]], object)
                return self._read_by_name(tuple(data.keys()), lambda columns: cells[:, columns]), True
        values = _to_float_array([*data.values()] if isinstance(data, Mapping) else data)
        return self._read_by_position(values[None] if values.ndim == 1 else values), values.ndim == 1

    def _read_by_position(self, weights: np.ndarray) -> _ParsedFrames:
        if weights.shape[1:] == (len(self.features),):
            return self._validate_frames(weights, find_lost_frames(weights), weights)
        if self.has_quest_features and weights.shape[1:] in ((len(FEA_NAMES),), (FEA_COUNT_WITH_TONGUE,)):
            face = weights[:, : len(FEA_NAMES)]
            return self._validate_frames(
                face[:, list(map(FEA_NAMES.index, self.features))], find_lost_frames(face), face
            )
        raise UserError(
            f"The model takes {len(self.features)} values a frame, and got the shape {weights.shape}. "
            "Pass a row for each frame, or a data frame with named columns."
        )

    def _read_by_name(self, names: tuple, get_columns: Callable[[list], np.ndarray]) -> _ParsedFrames:
        """`get_columns` selects by index. Lost tracking is detected from all face weights, not only the features."""
        layout = self._get_layout(names)
        values = _to_float_array(get_columns(layout.weights))
        face = layout.select_face(values)
        is_lost = find_lost_frames(face)
        if sources := layout.sources["valid"]:
            flags = {
                candidate: parse_validity_flags(get_columns([candidate.column])[:, 0], candidate.name)
                for candidate in sources
            }
            best = choose_validity(flags, _DATA_FRAME) or sources[0]
            if np.isnan(flags[best]).any():
                raise UserError(f"The values of {best.name} are not all true or false. Correct or drop it.")
            is_lost |= flags[best] == 0
        for index in (index for index, column in enumerate(layout.feature_indices) if column is None):
            values = np.insert(values, index, 0, axis=1)
        return self._validate_frames(values[:, : len(self.features)], is_lost, face)

    def _read_table(self, table: pd.DataFrame) -> tuple[_ParsedFrames, np.ndarray, np.ndarray]:
        """Return the parsed frames, and each row's time in seconds and participant."""
        names = tuple(table.columns)
        values, is_lost, face = self._read_by_name(names, lambda columns: table.take(columns, axis=1).to_numpy())
        sources = self._get_layout(names).sources

        def get_cells(role: str) -> dict[Source, np.ndarray]:
            return {
                candidate: clear_missing_values(to_text(table.iloc[:, candidate.column or 0]))
                for candidate in sources[role]
            }

        agreement, ids = Agreement(), get_cells("participant")
        best = agreement.choose("participant", ids, _DATA_FRAME)
        if conflicts := agreement.find_conflicts():
            raise UserError(conflicts[0])
        participants = map_distinct_values(ids[best], get_participant_key) if best else np.full(len(table), "", object)
        time_column, _ = choose_time_column(
            create_header(names), get_cells("time"), participants, self.source, needs_unit=False
        )
        seconds = time_column.seconds if time_column else np.full(len(table), np.nan)
        if sources["time"] and len(table):
            is_lost |= find_frozen_frames(compute_frame_signatures(face), seconds, participants)
        return (values, is_lost, face), seconds, participants

    def _get_layout(self, names: tuple) -> ColumnMapping:
        if names not in self._layouts:
            if len(self._layouts) > _MAX_CACHED_LAYOUTS:  # a server's clients can send unlimited distinct names
                self._layouts.clear()
            self._layouts[names] = ColumnMapping.from_table(create_header(names), self.features, self.source)
        layout = self._layouts[names]
        if layout.missing_reason:
            raise UserError(layout.missing_reason)
        return layout

    def _validate_frames(self, values: np.ndarray, is_lost: np.ndarray, face: np.ndarray) -> _ParsedFrames:
        if values.size and not (values.min() >= 0 and values.max() <= 1):
            values = np.where(is_lost[:, None], 0, values)
            is_invalid = is_out_of_range(values) if self.has_quest_features else ~np.isfinite(values)
            if is_invalid.any():
                row, column = np.argwhere(is_invalid)[0]
                expected = "from 0 to 1" if self.has_quest_features else "finite"
                raise UserError(f"Row {row}: {self.features[column]} is {values[row, column]}, and must be {expected}.")
            values = values.clip(0, 1) if self.has_quest_features else values
        return values, is_lost, face


class SequenceReader(FeaReader):
    """Reads whole sequences, or a log as a data frame, in which each row is the last frame of a sequence."""

    def __call__(self, data: Any) -> LazyInput:
        if isinstance(data, pd.DataFrame) and _has_names(data.columns):
            (values, is_lost, _), seconds, participants = self._read_table(data)
            if len(data) and np.isnan(seconds).all():
                raise UserError("The model takes 1 s sequences. Add a column 'time', in seconds, to the data frame.")
            sequences, sequence_indices = build_sequences(values, seconds, ~is_lost, participants)
            return LazyInput(lambda rows: sequences[sequence_indices[rows]], sequence_indices >= 0, False)
        weights = np.zeros(0) if isinstance(data, Mapping) else _to_float_array(data)
        if weights.ndim not in (2, 3) or weights.shape[-2] != SEQUENCE_LENGTH:
            raise UserError(
                f"The model takes sequences of {SEQUENCE_LENGTH} frames at 30 Hz, oldest first, and got the shape "
                f"{weights.shape}. Pass a whole log as a data frame with a time column, or one frame to `stream`."
            )
        values, is_lost, _ = self._read_by_position(weights.reshape(-1, weights.shape[-1]))
        load_sequences = values.reshape(-1, SEQUENCE_LENGTH, len(self.features)).__getitem__
        return LazyInput(load_sequences, np.all(~is_lost.reshape(-1, SEQUENCE_LENGTH), axis=1), weights.ndim == 2)

    def create_missing(self, count: int) -> np.ndarray:
        return np.full((count, SEQUENCE_LENGTH, len(self.features)), np.nan)


def _has_names(columns: Any) -> bool:
    return any(isinstance(name, str) for name in columns)


def _to_float_array(data: Any) -> np.ndarray:
    try:
        if isinstance(data, np.ndarray) and data.dtype == object:
            data = np.where(pd.isna(data), np.nan, data)
        return np.array(convert_tensor(data), np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"The FEAs are not all numbers: {error}. For a file, use pandas.read_csv.") from error
