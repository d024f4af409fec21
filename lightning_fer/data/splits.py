"""Train, validation and test splits by participant. A participant is never in two splits."""

import random
from collections.abc import Mapping, Sequence

import pandas as pd

from lightning_fer.errors import UserError
from lightning_fer.schema import SPLITS
from lightning_fer.utils.text import format_truncated_list, get_participant_key

_HOLDOUT_FRACTION = 0.2  # of the participants, for validation and again for test
_MAX_ATTEMPTS = 1000


def map_participants_to_splits(
    split_lists: Mapping[str, Sequence[str | int]], known_ids: Sequence[str]
) -> dict[str, str]:
    """Invert `--data.split` into a mapping from participant to split."""
    assigned: dict[str, str] = {}
    canonical_ids = {get_participant_key(name): name for name in known_ids}
    for split, participants in split_lists.items():
        if split not in SPLITS:
            raise UserError(f"--data.split has the key '{split}'. Its keys are {', '.join(SPLITS)}.")
        for provided_id in map(str, participants):
            participant = canonical_ids.get(get_participant_key(provided_id), provided_id)
            if assigned.setdefault(participant, split) != split:
                raise UserError(f"--data.split lists participant {participant} in two splits. Keep one.")
    if not set(known_ids) & set(assigned):
        raise UserError(
            f"--data.split names none of the data's participants: {format_truncated_list(sorted(known_ids), 30)}."
        )
    return assigned


def group_by_split(assigned: Mapping[str, str]) -> dict[str, list]:
    """Invert a mapping from participant to split into the format of `--data.split`."""
    return {split: sorted(name for name in assigned if assigned[name] == split) for split in SPLITS}


def sample_holdout_splits(table: pd.DataFrame, splits: Sequence[str], seed: int) -> dict[str, str]:
    """Randomly assign 20% of the participants to each of `splits`, such that the training set has every class."""
    classes_by_id = {str(name): set(labels) for name, labels in table.groupby("participant")["label"].unique().items()}
    participants = sorted(classes_by_id)
    classes = set(table["label"].unique())
    size = max(1, round(_HOLDOUT_FRACTION * len(participants)))
    holdout_splits = [split for split in splits for _ in range(size)]
    if len(participants) <= len(holdout_splits):
        raise UserError(
            f"Too few participants to split by person: the labeled rows have {len(participants)} "
            f"({', '.join(participants)}), and {len(holdout_splits) + 1} are needed. Record more participants, or name "
            "the participant column in --data.columns.participant. To model one participant, record three separate "
            "sessions, and give each a distinct ID in that column. "
            "For a recording of `listen --prompt`, pass --data.columns.participant round."
        )
    rng = random.Random(seed)
    for _ in range(_MAX_ATTEMPTS):
        order = rng.sample(participants, len(participants))
        if set().union(*(classes_by_id[name] for name in order[len(holdout_splits) :])) == classes:
            return dict.fromkeys(order, "train") | dict(zip(order, holdout_splits, strict=False))
    raise UserError(
        "No split by participant leaves every class in training. Record each class from more participants, "
        "or exclude the rare classes, as in --data.label_map '{rare: null}'."
    )


def sample_rows_by_class(labels: pd.Series, seed: int) -> list[int]:
    """Return the index values of a random 20% of each class that has at least two rows."""
    rng = random.Random(seed)
    groups = [list(rows) for rows in labels.groupby(labels).groups.values() if len(rows) > 1]
    return [row for rows in groups for row in rng.sample(rows, max(1, round(_HOLDOUT_FRACTION * len(rows))))]


def sample_training_participants(participants: Sequence[str], count: int, seed: int) -> list[str]:
    """Return the first `count` of one seeded permutation, so that the subsets of a learning curve are nested."""
    if "" in participants:
        raise UserError("--data.train_participants requires participant IDs. Pass --data.pattern, or remove it.")
    if not 1 <= count <= len(participants):
        raise UserError(
            f"--data.train_participants must be from 1 to the {len(participants)} training participants, got {count}."
        )
    return random.Random(seed).sample(sorted(participants), len(participants))[:count]


def find_split_problems(table: pd.DataFrame) -> list[str]:
    memberships = table[(table["split"] != "") & (table["participant"] != "")].drop_duplicates(["participant", "split"])
    duplicates = memberships[memberships["participant"].duplicated(keep=False)]
    return [
        f"Participant {participant} is in two splits: "
        + " and ".join(f"{row.split} ({row.file})" for row in rows.itertuples())
        + ". Keep each participant in one split."
        for participant, rows in duplicates.groupby("participant")
    ]
