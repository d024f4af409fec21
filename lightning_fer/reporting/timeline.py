"""Timeline figure of a recording's predicted expressions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from lightning_fer.reporting.style import BLUE, GRAY, ORANGE, create_figure, truncate_label

_MAX_TIME_BINS = 1200
_PAUSE_FACTOR = 10  # a step over this multiple of the median step is a pause or restart, and counts as the median
_MIN_OFFSET_S = 1e5  # larger start times, such as Unix times, are subtracted to keep the axis labels short


def compute_frame_durations(time: np.ndarray) -> np.ndarray:
    """Return each frame's duration, or 1 for every frame if `time` never increases."""
    steps = np.diff(pd.Series(time).ffill().to_numpy(), append=np.nan)
    if not (steps > 0).any():
        return np.ones(len(time))
    median_step = np.median(steps[steps > 0])
    steps = np.where((steps >= 0) & (steps <= _PAUSE_FACTOR * median_step), steps, median_step)
    ticks = np.cumsum(steps > 0) - (steps > 0)  # frames with equal timestamps divide the step equally
    return np.bincount(ticks, steps)[ticks] / np.bincount(ticks)[ticks]


def compute_time_fractions(probabilities: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the fraction of time for each class, followed by that for frames without a prediction."""
    return np.bincount(_classify_frames(probabilities), lengths, probabilities.shape[1] + 1) / lengths.sum()


def plot_timeline(
    probabilities: np.ndarray,
    time: np.ndarray,
    classes: Sequence[str],
    title: str,
    events: Sequence[tuple[float, float]] = (),
) -> Figure:
    """Plot the predicted class over time. `events` holds the (start, end) intervals to mark."""
    lengths = compute_frame_durations(time)
    filled = pd.Series(time).bfill().ffill().to_numpy()
    # Pauses appear as gaps only if the timestamps never decrease.
    is_monotonic = (np.diff(filled) >= 0).all() and filled[-1] > filled[0]
    offset = int(filled[0]) if is_monotonic and filled[0] >= _MIN_OFFSET_S else 0
    starts = filled - offset if is_monotonic else np.cumsum(lengths) - lengths
    events = [(start - offset, end - offset) for start, end in events]
    names = [*map(truncate_label, classes), "No prediction"]
    fractions = compute_time_fractions(probabilities, lengths)
    span = (starts[0], starts[-1] + lengths[-1])

    bin_count = min(_MAX_TIME_BINS, max(len(np.unique(starts)) // 2, 1))
    limits = ((0, len(names)), span)
    grid, *_ = np.histogram2d(_classify_frames(probabilities), starts, (len(names), bin_count), limits, weights=lengths)
    figure = create_figure(9, 1.2 + 0.3 * len(names))
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(5, 1))
    left.imshow(
        grid / grid.sum(0).clip(1e-12),
        LinearSegmentedColormap.from_list("share", ["white", BLUE]),
        aspect="auto",
        interpolation="nearest",
        extent=(*span, len(names) - 0.5, -0.5),
    )
    left.hlines(np.arange(len(names)) + 0.5, *span, "white", lw=3)
    left.set_yticks(range(len(names)), names)
    if events and is_monotonic:
        left.broken_barh([(start, end - start) for start, end in events], (-1.3, 0.6), fc=ORANGE, ec="white", lw=0.5)
        left.vlines([start for start, _ in events], -1.3, len(names) - 0.5, ORANGE, lw=0.6)
        left.set_yticks(range(-1, len(names)), ["Events", *names])
    if is_monotonic:
        unit = f"Seconds after {offset}" if offset else "Seconds"
    else:
        unit = "Seconds of recording" if np.ptp(filled) > 0 else "Frame"
    left.set(
        xlabel=unit,
        title=truncate_label(title),
        xlim=span,
        ylim=(len(names) - 0.5, -1.5 if events and is_monotonic else -0.5),
    )
    bars = right.barh(range(len(names)), 100 * fractions, color=[BLUE] * len(classes) + [GRAY])
    right.bar_label(bars, fmt="%.1f", size=8, padding=2)
    right.set(xlabel="Time (%)", xlim=(0, 135 * fractions.max()))
    return figure


def _classify_frames(probabilities: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(probabilities[:, 0]), probabilities.shape[1], probabilities.argmax(1))
