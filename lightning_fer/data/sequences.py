"""Builds the 30-frame sequence that ends at each frame of a log."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_fer.schema import SEQUENCE_LENGTH

SEQUENCE_RATE_HZ = 30  # Hz
MAX_GAP_S = 0.25  # a sequence restarts after this long without a tracked frame
_MAX_FRAME_INTERVAL_S = 1.0  # the gap limit for a log with a consistently low frame rate
_FRAME_OFFSETS_S = np.arange(SEQUENCE_LENGTH - 1, -1, -1) / SEQUENCE_RATE_HZ
_TIME_TOLERANCE_S = 1e-5  # breaks ties identically for every time unit and offset
_CHUNK_ROWS = 8192


@dataclass(frozen=True)
class Sequences:
    """Sequences as indices into shared frames, so that each frame is stored once."""

    frames: np.ndarray  # [frames, features] float32
    members: np.ndarray  # [sequences, 30] int32: indices into `frames`, oldest first

    @classmethod
    def from_array(cls, values: np.ndarray) -> "Sequences":
        """`values` has the shape [sequences, 30, features]."""
        members = np.arange(len(values) * SEQUENCE_LENGTH, dtype=np.int32).reshape(-1, SEQUENCE_LENGTH)
        return cls(values.reshape(-1, values.shape[2]), members)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        """Return [indices, 30, features], with zeros for the index -1."""
        values = np.zeros((len(indices), SEQUENCE_LENGTH, self.frames.shape[1]), np.float32)
        valid = indices >= 0
        if valid.all():
            return self.frames.take(self.members[indices], axis=0, out=values, mode="clip")
        values[valid] = self[indices[valid]]
        return values

    def select_sequences(self, indices: np.ndarray) -> "Sequences":
        """Select the sequences at `indices`, and drop unreferenced frames."""
        members = self.members[indices]
        used = np.zeros(len(self.frames), bool)
        used[members] = True
        return Sequences(self.frames[used], (used.cumsum(dtype=np.int32) - 1)[members])


def build_sequences(
    fea: np.ndarray, seconds: np.ndarray, tracked: np.ndarray, recordings: np.ndarray
) -> tuple[Sequences, np.ndarray]:
    """Return a sequence for each tracked row with a timestamp, and each row's sequence index, or -1."""
    rows = np.flatnonzero(tracked & ~np.isnan(seconds))
    members = np.empty((len(rows), SEQUENCE_LENGTH), np.int32)
    indices = np.full(len(fea), -1)
    indices[rows] = np.arange(len(rows))
    for group in pd.Series(rows).groupby(recordings[rows]).indices.values():
        for segment in np.split(rows[group], find_gaps(seconds[rows[group]])):
            time = seconds[segment]
            for start in range(0, len(segment), _CHUNK_ROWS):
                ends = np.arange(start, min(start + _CHUNK_ROWS, len(segment)))
                members[indices[segment[ends]]] = segment[resample_indices(time, ends)]
    return Sequences(fea, members), indices


def find_gaps(seconds: np.ndarray) -> np.ndarray:
    """Return the indices in one participant's timestamps that follow a pause, a long tracking loss or a time reset.

    The rule is causal, so that streaming inference finds the same gaps.
    """
    steps = seconds[1:] - seconds[:-1]
    previous_steps = np.concatenate([[0], steps])[:-1]
    max_steps = np.where(
        previous_steps <= _MAX_FRAME_INTERVAL_S,
        (2 * previous_steps).clip(MAX_GAP_S, _MAX_FRAME_INTERVAL_S),
        MAX_GAP_S,
    )
    return np.flatnonzero((steps < 0) | (steps > max_steps + _TIME_TOLERANCE_S)) + 1


def resample_indices(seconds: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return [ends, 30] indices of the frames nearest to a 30 Hz grid up to each end, padded with the first frame."""
    ticks = seconds[ends, None] - _FRAME_OFFSETS_S
    later = np.minimum(seconds.searchsorted(ticks + _TIME_TOLERANCE_S, "right"), ends[:, None])
    earlier = np.maximum(later - 1, 0)
    members = np.where(seconds[later] - ticks < ticks - seconds[earlier] - _TIME_TOLERANCE_S, later, earlier)
    members[:, -1] = ends  # frames can share a timestamp
    return members
