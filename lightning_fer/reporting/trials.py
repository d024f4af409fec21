"""Relates the frames of `predict` to their trials, which are the events."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_fer.data.events import Event, FrameIndex
from lightning_fer.data.readers.rows import KEPT_PREFIX
from lightning_fer.utils.text import get_column_key

_TRIAL_COLUMN = "trial"


def find_event_rows(table: pd.DataFrame, events: Sequence[Event]) -> Iterator[np.ndarray]:
    """Yield the indices of the rows of `table` that each event covers."""
    seconds = table["time"].to_numpy()
    recordings = table.groupby(["file", "participant"], sort=False).indices
    indices = {key: FrameIndex(seconds[rows]) for key, rows in recordings.items()}
    for event in events:
        key = event.file, event.participant
        yield recordings[key][indices[key].find_frames(event)] if key in recordings else np.zeros(0, int)


def name_trials(events: Sequence[Event]) -> list[Event]:
    """Give each event that has no trial column its number among the participant's events, from 1."""
    counts: Counter[str] = Counter()
    named = []
    for event in events:
        counts[event.participant] += 1
        cells = {_TRIAL_COLUMN: str(counts[event.participant])} if _get_trial_name(event) is None else {}
        named.append(replace(event, cells=cells | event.cells))
    return named


def add_trial_column(table: pd.DataFrame, events: Sequence[Event]) -> pd.DataFrame:
    """Add each frame's trial as a kept column. Overlapping trials are joined by semicolons."""
    trials = np.full(len(table), "", object)
    for event, rows in zip(events, find_event_rows(table, events), strict=True):
        trials[rows] += np.where(trials[rows] == "", "", ";").astype(object) + (_get_trial_name(event) or "")
    column = KEPT_PREFIX + _TRIAL_COLUMN
    conflicts = [name for name in table if get_column_key(name) == get_column_key(column)]
    renamed = {name: f"{KEPT_PREFIX}log_{name.removeprefix(KEPT_PREFIX)}" for name in conflicts}
    return table.rename(columns=renamed).assign(**{column: trials})


def _get_trial_name(event: Event) -> str | None:
    return next((cell for name, cell in event.cells.items() if get_column_key(name) == _TRIAL_COLUMN), None)
