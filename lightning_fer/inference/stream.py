"""The state that makes streaming predictions equal to those of `predict` on the whole recording."""

from collections import deque

import numpy as np

from lightning_fer.data.sequences import SEQUENCE_LENGTH, SEQUENCE_RATE_HZ, find_gaps, resample_indices
from lightning_fer.data.tracking import is_frozen
from lightning_fer.inference.smoothing import smooth


class StreamBuffer:
    """Buffer of one participant's recent frames and probabilities."""

    def __init__(self) -> None:
        self._frames: deque[tuple[float, np.ndarray]] = deque()  # tracked, from the last second and after any gap
        self._times: deque[float] = deque(maxlen=3)  # of the last tracked frames, for gap detection
        self._predictions: deque[tuple[float, np.ndarray]] = deque()
        self._signature, self._repeat_start, self._repeat_count = 0, 0.0, 0  # the current run of identical frames
        self._latest_frame = np.zeros(0, np.float32)

    def add(self, values: np.ndarray, is_tracked: bool, signature: int, time: float) -> bool:
        """Returns whether the frame counts as tracked."""
        self._latest_frame = values
        if signature != self._signature or time < self._repeat_start:
            self._signature, self._repeat_start, self._repeat_count = signature, time, 0
        self._repeat_count += 1
        if is_frozen(signature, self._repeat_count, time - self._repeat_start):
            self._discard_since(self._repeat_start)  # the whole run of identical frames counts as lost
            return False
        if is_tracked:
            self._times.append(time)
            if len(self._times) - 1 in find_gaps(np.array(self._times)):
                self._frames.clear()
            self._frames.append((time, values))
            while len(self._frames) > 1 and self._frames[1][0] < time - SEQUENCE_LENGTH / SEQUENCE_RATE_HZ:
                self._frames.popleft()
        return is_tracked

    def get_sequence(self) -> np.ndarray:
        """Return the [30, features] sequence that ends at the last tracked frame."""
        times, frames = zip(*self._frames or [(0.0, self._latest_frame)], strict=True)
        indices = resample_indices(np.array(times), np.array([len(times) - 1]))[0]
        return np.array([frames[index] for index in indices.tolist()])

    def smooth_probabilities(self, probabilities: np.ndarray, time: float, seconds: float) -> np.ndarray:
        if np.isnan(probabilities[0]):
            return probabilities
        predictions = self._predictions
        while predictions and (predictions[0][0] < time - seconds or predictions[-1][0] > time):
            predictions.popleft()
        if not seconds:
            return probabilities
        predictions.append((time, probabilities))
        times, rows = map(np.array, zip(*predictions, strict=True))
        return smooth(rows, times, seconds)[-1]

    def _discard_since(self, time: float) -> None:
        self._frames.clear()
        self._times = deque([time], maxlen=3)
        while self._predictions and self._predictions[-1][0] >= time:
            self._predictions.pop()
