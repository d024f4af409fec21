"""Upgrades what earlier releases have stored. Release 0.1.0 wrote format 1, and release 0.2.0 format 2.

Three readers of format 1 need their module's internals, and stay there: those of a baseline's model.skops, of the
digest of its data, and of the files that a result owns.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_fer.errors import UserError
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.utils.files import read_json

_CARD_DEFAULTS = ModelCard().to_dict()


def migrate_card(entry: dict[str, Any], version: int, checkpoint_epoch: int | None) -> dict[str, Any]:
    """A checkpoint's card of format `version`, in the current format."""
    if version >= 3:
        return entry
    # Format 1 stored the epoch only outside the card.
    entry = _CARD_DEFAULTS | {"epoch": checkpoint_epoch} | entry
    parts = {name: migrate_card(part, version, None) for name, part in entry["parts"].items()}
    if "calibrated on" in entry["settings"]:  # the last training set is the calibration recording
        *training_sets, calibration = entry["cohorts"]
        entry["cohorts"] = [*training_sets, calibration | {"calibration": True}]
        entry["calibrated_participant"] = next((name for name in calibration["fitted"] if name[0] != "("), "")
    has_participant_ids = bool(entry["cohorts"]) or not entry["settings"]
    return entry | {"parts": parts, "bypasses_part_forward": bool(parts), "has_participant_ids": has_participant_ids}


def migrate_training_state(checkpoint: dict[str, Any], entry: dict[str, Any]) -> None:
    """Format 1 had no scheduler, and its callbacks had no state that the history does not also give."""
    if entry["format"] == 1 and "callbacks" in checkpoint:
        checkpoint["callbacks"] = {
            key: state for key, state in checkpoint["callbacks"].items() if "_Patience" not in key
        }
        for optimizer_state in checkpoint["optimizer_states"] if entry["history"] else ():
            for group in optimizer_state["param_groups"]:
                group["lr"] = entry["history"][0]["lr"]  # the new scheduler replays the history from there


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 left out a `patience` of null, and stored participant IDs in --data.split as numbers."""
    if "model.plateau" in settings:
        settings = {"model.patience": None} | settings
    return settings | {name: list(map(str, ids)) for name, ids in settings.items() if name.startswith("data.split.")}


def migrate_prediction_metadata(content: dict[str, Any]) -> dict[str, Any]:
    """The fields of an about.json. Format 2 marked a calibrated model only by its name."""
    fields = {key: value for key, value in content.items() if key != "format"}
    name = str(fields.get("name"))
    if content["format"] < 3 and fields.get("protocol") == "calibrated" and name.endswith("_calibrated"):
        fields["uncalibrated_name"] = name.removesuffix("_calibrated")
    return fields


def create_baseline_card(stored: dict[str, Any], directory: Path) -> ModelCard:
    """A baseline of format 1 has no checkpoint. `stored` is what its model.skops in `directory` holds."""
    data = {"class_path": "lightning_fer.data.modules.FeaData"}
    entry = _CARD_DEFAULTS | {name: stored[name] for name in ("classes", "features", "synthetic")}
    entry["name"] = directory.parent.name if directory.name.startswith("version_") else directory.name
    entry["config"] = {"model": stored["config"], "data": data, "seed_everything": 42}
    entry |= {"finished": True, "device": "CPU", "epoch": 0, "has_participant_ids": False}
    with suppress(UserError, KeyError, TypeError):  # model.skops also predicts without these files
        entry["settings"] = read_json(directory / "run.json")["settings"]
        winner = read_json(directory / "winner.json")
        entry["history"] = [{"epoch": 0, "phase": 1, "val_accuracy": winner["validation_accuracy"]}]
        entry["versions"] = winner["versions"]
    return ModelCard.from_dict(entry)
