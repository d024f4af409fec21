"""Drops a recording that repeats another one of the same participant, labels and split."""

import hashlib
from dataclasses import replace

import numpy as np

from lightning_fer.data.samples import Samples
from lightning_fer.utils.text import format_truncated_list

_MIN_DISTINCT_FRAMES = 3  # fewer can be equal by chance


def drop_duplicate_recordings(samples: Samples) -> Samples:
    """Such a copy cannot leak, and would only count twice. Any other copy is reported as a problem later."""
    table = samples.table
    if samples.form != "tables" or table["file"].nunique() < 2 or not (table["label"] != "").any():
        return samples
    recordings: dict = table.groupby(["file", "participant"], sort=False).indices
    metadata = table[["label", "split", "central", "side"]].to_numpy(object)
    originals: dict[tuple, tuple[str, np.ndarray]] = {}
    duplicates = {}
    for key, rows in recordings.items():
        original, original_rows = originals.setdefault(
            (key[1], hashlib.sha256(samples.fea[rows]).digest()), (key[0], rows)
        )
        is_copy = key[1] and original != key[0] and (metadata[rows] == metadata[original_rows]).all()
        if is_copy and len(np.unique(samples.fea[rows], axis=0)) >= _MIN_DISTINCT_FRAMES:
            duplicates[key] = f"{key[0]} (equal to {original})"
    if not duplicates:
        return samples
    is_kept = np.ones(len(table), bool)
    is_kept[np.concatenate([recordings[key] for key in duplicates])] = False
    samples.notes.append(
        f"Skipped copies of the same participant's recording: {format_truncated_list(duplicates.values(), 3)}."
    )
    events = [event for event in samples.events if (event.file, event.participant) not in duplicates]
    return replace(samples.take(is_kept), events=events)
