"""Causal moving average of probabilities."""

import numpy as np


def smooth(probabilities: np.ndarray, time: np.ndarray, seconds: float) -> np.ndarray:
    """Average each row with those of the preceding `seconds`. NaN rows stay NaN, and are excluded from the means."""
    valid_rows = np.flatnonzero(~np.isnan(probabilities[:, 0]) & ~np.isnan(time))
    result = probabilities.copy()
    for rows in np.split(valid_rows, np.flatnonzero(np.diff(time[valid_rows]) < 0) + 1):  # where `time` decreases
        sums = np.zeros((len(rows) + 1, probabilities.shape[1]))
        np.cumsum(probabilities[rows], 0, dtype=float, out=sums[1:])
        starts = np.searchsorted(time[rows], time[rows] - seconds)
        ends = np.arange(1, len(rows) + 1)
        result[rows] = (sums[ends] - sums[starts]) / (ends - starts)[:, None]
    return result
