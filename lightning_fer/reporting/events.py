"""Aggregation of predictions by event, and by participant and condition."""

from collections.abc import Sequence
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightning_fer.data.events import Event
from lightning_fer.data.readers.columns import DEFAULT_COLUMN_NAMES
from lightning_fer.data.readers.rows import KEPT_PREFIX
from lightning_fer.data.timestamps import parse_floats
from lightning_fer.errors import UserError
from lightning_fer.reporting.style import BLUE, GRAY, create_figure, truncate_label
from lightning_fer.reporting.timeline import compute_frame_durations, compute_time_fractions
from lightning_fer.reporting.trials import find_event_rows
from lightning_fer.utils.text import canonicalize_values, format_truncated_list, get_column_key, normalize_class_name

_UNTRACKED_COLUMN = "share_untracked"
_MIN_INTERVAL_PARTICIPANTS = 3


def summarize_frames(
    probabilities: np.ndarray, frame_durations: np.ndarray, classes: Sequence[str]
) -> dict[str, float]:
    """Return mean probabilities over the tracked frames, and each class's fraction of the total duration."""
    tracked = ~np.isnan(probabilities[:, 0])
    missing = np.full(len(classes) + 1, np.nan)
    means = probabilities[tracked].mean(0, dtype=float) if tracked.any() else missing[1:]
    fractions = compute_time_fractions(probabilities, frame_durations) if len(frame_durations) else missing
    names = [*(f"p_{name}" for name in classes), *(f"share_{name}" for name in classes), _UNTRACKED_COLUMN]
    statistics = dict(zip(names, np.r_[means, fractions].round(6), strict=True))
    return {"frames": len(frame_durations), "tracked": int(tracked.sum())} | statistics


def summarize_events(
    events: Sequence[Event],
    recordings: dict[tuple, np.ndarray],
    seconds: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[str],
    frames: pd.DataFrame,
) -> pd.DataFrame:
    """Return one row per event and view. `recordings` maps (file, participant, view) to row indices of `frames`."""
    frame_views = frames["view"].to_numpy()
    frame_durations = np.zeros(len(frames))
    views: dict[tuple, list[str]] = {}
    for key, rows in recordings.items():
        frame_durations[rows] = compute_frame_durations(seconds[rows])
        views.setdefault(key[:2], []).append(key[2])
    kept_values = _parse_kept_columns(frames)
    records = []
    for event, event_rows in zip(events, find_event_rows(frames, events), strict=True):
        for view in views.get((event.file, event.participant), [""]):
            rows = event_rows[frame_views[event_rows] == view]
            cells = dict(event.cells)
            participant = cells.pop("participant", "")
            record: dict = {"participant": event.participant or participant, "recording": event.file, "view": view}
            record |= summarize_frames(probabilities[rows], frame_durations[rows], classes)
            record |= {f"mean_{name}": pd.Series(values[rows]).mean() for name, values in kept_values.items()}
            cells = {f"event_{name}" if name in record else name: value for name, value in cells.items()}
            records.append(cells | record)
    table = pd.DataFrame(records)
    return table.drop(columns=[name for name in ("view", "participant") if (table[name] == "").all()])


def _parse_kept_columns(frames: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the --keep columns that have numbers, with NaN for any other cell."""
    names = [name for name in frames.columns if name.startswith(KEPT_PREFIX)]
    columns = {name.removeprefix(KEPT_PREFIX): parse_floats(frames[name].to_numpy(object)) for name in names}
    return {name: values for name, values in columns.items() if not np.isnan(values).all()}


def resolve_condition_columns(events: Sequence[Event], by: Sequence[str]) -> list[str]:
    """Resolve the names in `by` to the column names of the events table."""
    if not events:
        raise UserError("--by aggregates events, but there are none. Pass the events table in --data.events.")
    id_keys = set(map(get_column_key, DEFAULT_COLUMN_NAMES["participant"]))
    columns = {
        get_column_key(name): name for event in events for name in event.cells if get_column_key(name) not in id_keys
    }
    if unknown := [name for name in by if get_column_key(name) not in columns]:
        raise UserError(
            f"The events have no column {unknown[0]} to group by. "
            f"Choose from: {format_truncated_list(columns.values(), 20)}."
        )
    return [columns[get_column_key(name)] for name in by]


def summarize_conditions(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Average the trials by participant and condition, with equal weights regardless of duration."""
    table = table.assign(**{name: canonicalize_values(table[name].fillna(""), normalize_class_name) for name in by})
    id_column = "participant" if "participant" in table else "recording"
    groups = table.groupby([id_column, *table.columns.intersection(["view"]), *by], sort=False)
    means = groups[list(table.loc[:, "tracked":].columns[1:])].mean().round(6)
    return groups[["frames", "tracked"]].sum().assign(trials=groups.size()).iloc[:, [2, 0, 1]].join(means).reset_index()


def plot_conditions(table: pd.DataFrame, by: list[str], classes: Sequence[str]) -> Figure:
    """Plot each class's fraction of time by condition: one line per participant, and their mean with its interval."""
    codes, names = pd.factorize(table[by].agg(", ".join, axis=1))
    columns = min(len(classes), 4)
    rows = -(-len(classes) // columns)
    figure = create_figure(0.6 + min(0.8 + 0.9 * len(names), 8) * columns, 0.6 + 2.4 * rows)
    participant_groups = table.iloc[:, 0]  # a participant's views are not independent, and are averaged
    for index, name in enumerate(classes):
        axes = figure.add_subplot(rows, columns, index + 1)
        fractions = (100 * table[f"share_{name}"]).groupby([codes, participant_groups]).mean().unstack()
        line, *_ = axes.plot(
            fractions.index, fractions.to_numpy(), "o-", c=GRAY, alpha=0.5, ms=3, lw=0.7, clip_on=False
        )
        means = fractions.mean(axis=1)
        half_widths = fractions.apply(_compute_interval_half_width, axis=1)
        errors = [half_widths.clip(upper=means), half_widths.clip(upper=100 - means)]
        mean = axes.errorbar(fractions.index, means, errors, fmt="D", c=BLUE, capsize=4, clip_on=False, zorder=3)
        axes.set_xticks(range(len(names)), [fill(truncate_label(condition), 12) for condition in names], size=8)
        axes.set(title=truncate_label(name), xlim=(-0.5, len(names) - 0.5), ylim=(0, 100))
        axes.set_ylabel("Time (%)" if index % columns == 0 else "")
    mean_label = "Mean, with its 95% interval" if half_widths.notna().any() else "Mean"
    handles: list = [line, mean]
    figure.legend(handles, ["One participant", mean_label], loc="outside upper right", ncols=2)
    return figure


def _compute_interval_half_width(values: pd.Series) -> float:
    """For Student's 95% interval of the mean. The install without torch has no SciPy to give the quantile."""
    count = values.count()
    if count < _MIN_INTERVAL_PARTICIPANTS:
        return np.nan
    # With t = sqrt(df) * tan(angle), the density of the angle is proportional to cos(angle) ** (df - 1).
    angles = np.linspace(0, np.pi / 2, 10_001)
    cumulative = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (count - 2))
    quantile = np.sqrt(count - 1) * np.tan(np.interp(0.95 * cumulative[-1], cumulative, angles[1:]))
    return float(quantile * values.std() / np.sqrt(count))
