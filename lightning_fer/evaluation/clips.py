"""Predictions for whole clips, from the mean probabilities of their frames. A clip is a file, a trial or a segment."""

from dataclasses import replace

import pandas as pd

from lightning_fer.evaluation.predictions import CLIP_COLUMNS, FRAME_ID, Predictions


def aggregate_clips(run: Predictions) -> Predictions | None:
    """Return a row for each clip and view, or None if no clip has several frames."""
    table = run.table
    columns = [name for name in CLIP_COLUMNS if name in table]
    if not (columns or run.metadata.frames):
        return None
    recordings = table["sample"].str.extract(FRAME_ID, expand=False).fillna("")
    is_in_clip = (table[columns] != "").any(axis=1)
    if not is_in_clip.any():  # then the files are clips, if each has one label
        is_in_clip = (recordings != "") & (table.groupby(recordings)["label"].nunique() == 1).all()
    table = table.assign(recording=recordings)[is_in_clip]
    table = table.assign(sample=table.groupby(["recording", "participant", "label", *columns]).ngroup())
    groups = table.groupby(["sample", "view"]).ngroup()
    if groups.is_unique:
        return None
    frame_probabilities = pd.get_dummies(table["predicted"]) if run.probabilities is None else run.probabilities
    probabilities = frame_probabilities.groupby(groups).mean()
    clips = table.groupby(groups).first().assign(predicted=probabilities.idxmax(axis=1))
    return replace(run, table=clips, probabilities=probabilities)
