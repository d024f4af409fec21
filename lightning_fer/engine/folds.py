"""The models of a `crossval` directory, and the one that has not been trained on each participant."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_fer.errors import UserError
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.runs.settings import Settings
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import list_versions, read_json
from lightning_fer.utils.text import format_truncated_list, get_participant_key

_FOLD_SETTINGS = re.compile(r"data|data\.split\..*|.* model content")  # these differ between the folds of one model


def is_crossval_directory(path: Path) -> bool:
    return (path / "folds.json").is_file()


def read_fold_checkpoints(directory: Path, name: str | None) -> list[Checkpoint]:
    """Return each fold's checkpoint of the model `name`, which may be None if there is one model."""
    pooled = (PredictionMetadata.read(path.parent) for path in sorted(directory.glob("pooled/*/about.json")))
    models = {metadata.name: metadata for metadata in pooled if not metadata.uncalibrated_name}
    if name is None and len(models) == 1:
        (name,) = models
    if name not in models:
        raise UserError(f"{directory} has the models [{', '.join(models)}]. Choose one with --name.")
    return [
        _find_checkpoint(directory / f"fold_{number}" / name, models[name].settings, split["test"])
        for number, split in enumerate(read_json(directory / "folds.json"), 1)
    ]


def assign_folds(cards: Sequence[ModelCard], participants: Iterable[str], root: str) -> dict[str, int]:
    """Map each participant to the index of the first model that was neither trained nor validated on them."""
    splits = [{get_participant_key(name): split for name, split in card.provenance.split.items()} for card in cards]
    folds = {}
    for name in participants:
        if not name:
            raise UserError(
                f"{root} has rows without a participant ID, which selects the fold. "
                "Pass --data.pattern or --data.columns.participant."
            )
        roles = [split.get(get_participant_key(name), "test") for split in splits]
        if "test" not in roles:
            raise UserError(f"Every fold was trained on participant {name} of {root}. Remove them from the data.")
        folds[name] = roles.index("test")
    if new_participants := [name for name in folds if get_participant_key(name) not in splits[0]]:
        print_lines(f"{format_truncated_list(new_participants)}: not in the cross-validation, so fold 1 predicts them.")
    return folds


def _find_checkpoint(versions_directory: Path, settings: dict[str, Any], test_participants: list[str]) -> Checkpoint:
    """Return the newest run with the pooled result's `settings`. Each `crossval` with other settings adds a version."""
    for run in reversed(list_versions(versions_directory).values()):
        if (run / "test").is_dir():  # it has finished, and was scored
            checkpoint = Checkpoint.read(run)
            card = checkpoint.card
            fold_settings = {key: value for key, value in card.run.settings.items() if _FOLD_SETTINGS.fullmatch(key)}
            has_changes = settings and Settings(settings | fold_settings).describe_changes(card.run.settings)
            if not has_changes and all(card.provenance.split.get(name) == "test" for name in test_participants):
                return checkpoint
    raise UserError(f"{versions_directory} has no finished run for this fold. Repeat the `crossval` command.")
