"""Selects the labeled samples, assigns them to splits and validates them."""

from dataclasses import replace

import pandas as pd

from lightning_fer.data.config import DataConfig
from lightning_fer.data.images import find_image_problems
from lightning_fer.data.samples import Samples
from lightning_fer.data.splits import (
    find_split_problems,
    group_by_split,
    map_participants_to_splits,
    sample_holdout_splits,
    sample_rows_by_class,
)
from lightning_fer.errors import DataError, UserError
from lightning_fer.schema import SPLITS
from lightning_fer.utils.text import format_truncated_list, get_participant_key

_UNKNOWN_PARTICIPANTS_NOTE = "The participant IDs are unknown, so one participant may be in several splits."


def assign_splits(samples: Samples, source: DataConfig, recorded: dict[str, str] | None = None) -> Samples:
    """Data without splits uses `recorded`, with unlisted participants in the test set, or else a seeded split."""
    if samples.problems and not len(samples):
        return samples
    all_samples = samples
    samples = filter_labeled_rows(samples, source)
    notes, problems = samples.notes, samples.problems
    try:
        assigned = _resolve_splits(samples, source, recorded, notes)
        if assigned is not None:
            splits = samples.table["participant"].map(assigned).fillna("")
            samples = samples.assign_columns(split=splits).select_splits(*SPLITS)
        elif samples.form != "emohevrdb" and not (samples.table["split"] == "validation").any():
            samples = _hold_out_validation(samples, source, recorded or {}, notes)
    except UserError as error:
        problems.append(str(error))
    duplicates = samples.table[samples.table["sample"].duplicated(keep=False)]
    for name, files in list(duplicates.groupby("sample")["file"])[:1000]:
        problems.append(f"The id {name} is a duplicate, in {' and '.join(files.unique())}. Keep one.")
    problems += find_split_problems(samples.table)
    samples = samples.select_splits("train", "validation") if source.seal_test else samples
    problems = problems + exclude_test_rows(all_samples, samples, source).fingerprints.find_duplicates()
    return replace(samples, notes=notes, problems=problems)


def filter_labeled_rows(samples: Samples, source: DataConfig) -> Samples:
    """Select tracked, labeled rows. The new `example` column indexes samples, or segments of frames of one class."""
    table, notes, problems = samples.table, list(samples.notes), list(samples.problems)
    lost = table["lost"]
    unlabeled = (table["label"] == "") & ~lost
    for rows, reason in ((lost, "have lost tracking"), (unlabeled, "have no label")):
        if rows.any():
            notes.append(f"{rows.sum():,} rows {reason} and are excluded.")
    if len(samples) and (lost | unlabeled).all():
        problems.append(
            f"{source.root} has no tracked rows with a label. Specify the labels with --data.columns.label, "
            "--data.events or {label} in --data.pattern, or use `predict`, which needs none."
        )
    examples = pd.Series(table.index)
    if samples.frames:  # a loss of tracking does not end a segment
        recordings = table[~lost].groupby(["file", "participant"], sort=False)
        starts = table["label"][~lost] != recordings["label"].shift()
        examples = examples[~lost].where(starts).groupby(recordings.ngroup()).ffill().reindex(table.index)
    return replace(samples.assign_columns(example=examples).take(~(lost | unlabeled)), notes=notes, problems=problems)


def exclude_test_rows(all_samples: Samples, labeled: Samples, source: DataConfig) -> Samples:
    """Return the rows whose files may be opened under `seal_test`, including unlabeled rows."""
    if not source.seal_test:
        return all_samples
    table = all_samples.table
    return all_samples.take(
        table["participant"].isin(labeled.table["participant"].unique())
        & (bool(source.split) | (table["split"] != "test"))
    )


def find_all_problems(samples: Samples) -> list[str]:
    return samples.problems + find_image_problems(samples.get_image_paths(), samples.crop)


def validate_samples(samples: Samples) -> Samples:
    if problems := find_all_problems(samples):
        raise DataError(problems)
    return samples


def _resolve_splits(
    samples: Samples, source: DataConfig, recorded: dict[str, str] | None, notes: list[str]
) -> dict | None:
    """Map each participant to a split, or return None to keep the data's `split` column."""
    table = samples.table
    participants = table["participant"].unique().tolist()
    has_splits = (table["split"] != "").any()
    if "" in participants:
        if source.split or not has_splits or table["has_fea"].any():
            raise UserError(format_missing_participant_error(samples))
        notes.append(_UNKNOWN_PARTICIPANTS_NOTE)  # images with a predefined split
    if source.split:
        assigned = map_participants_to_splits(source.split, participants)
        if absent := sorted(assigned.keys() - set(participants)):
            notes.append(f"--data.split names participants without samples here: {', '.join(absent)}.")
        return assigned
    if has_splits or not participants:
        if len(files := table["file"][table["split"] == ""].unique()):
            raise UserError(f"{format_truncated_list(files, 3)} has no split, unlike other files. Add the column.")
        return None
    if recorded is not None:
        known = {get_participant_key(name): split for name, split in recorded.items()}
        return {name: known.get(get_participant_key(name), "test") for name in participants}
    assigned = sample_holdout_splits(table, ("validation", "test"), source.split_seed)
    members = group_by_split(assigned)
    notes.append(
        "Split by participant: "
        + "; ".join(f"{split} {format_truncated_list(members[split], 30)}" for split in SPLITS)
        + "."
    )
    return assigned


def _hold_out_validation(samples: Samples, source: DataConfig, recorded: dict[str, str], notes: list[str]) -> Samples:
    """Take a fifth of the training participants, or without IDs a fifth of each class's images."""
    table = samples.table
    training = table[table["split"] == "train"]
    participants = training["participant"].unique()
    if "" in participants:
        rows = sample_rows_by_class(training["label"], source.split_seed)
        description = f"{len(rows):,} of the training images"
    elif len(participants) > 1:
        keys = {get_participant_key(name) for name, split in recorded.items() if split == "validation"}
        names = [name for name in participants if get_participant_key(name) in keys] or group_by_split(
            sample_holdout_splits(training, ("validation",), source.split_seed)
        )["validation"]
        rows = training.index[training["participant"].isin(names)]
        description = f"the training participants {format_truncated_list(names, 30)}"
    else:
        return samples
    notes.append(f"The data has no validation set, so it is {description}.")
    return samples.assign_columns(split=table["split"].mask(table.index.isin(rows), "validation"))


def format_missing_participant_error(samples: Samples) -> str:
    table = samples.table
    files = table["file"][table["participant"] == ""].unique().tolist()
    if table["file"].nunique() == 1:
        return (
            f"The participant ID is unknown for {files[0]}, and splits are by participant. Name its ID column in "
            "--data.columns.participant. If it holds one session of one person, record at least three participants "
            "or sessions."
        )
    return (
        f"The participant ID is unknown for {format_truncated_list(files, 2)}, and a file name is not used as one. Set "
        "--data.columns.participant to the ID column, or specify which part of the path is the ID, as in "
        "--data.pattern '{participant}/{label}_{}.csv'."
    )
