"""The metadata of a `predictions.csv`, stored as `about.json` in the same directory."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any, Literal

from lightning_fer import __version__
from lightning_fer.errors import UserError
from lightning_fer.runs.migrations import migrate_prediction_metadata
from lightning_fer.schema import Origin
from lightning_fer.utils.files import read_json, write_json

FORMAT = 3
_STORED_KEYS = {"matching_ids": "namesakes", "is_leakage_unchecked": "unsettled", "duplicates": "copies"}  # by field
SECTIONS = {"paper": "", "beyond": "Beyond the paper", "sequences": "Sequences"}  # in a report's order, with headings


@dataclass
class PredictionMetadata:
    """For another tool's predictions, only `name` is set."""

    name: str
    split: str = "test"  # or "validation", "crossval" for out-of-fold predictions, or "mixed"
    origin: Origin = "other"  # of the evaluated data
    trained_on_synthetic: bool = False
    data: str | None = None  # digest of the evaluated data
    checkpoint: str | None = None  # digest of the model's weights
    recipe: str | None = None  # digest of the settings without the seed: equal for the seeds of one model
    settings: dict[str, Any] = field(default_factory=dict)  # of its run, by the names of their flags
    leaked: list[str] = field(default_factory=list)  # evaluated participants that the model was trained on
    matching_ids: list[str] = field(default_factory=list)  # IDs that match training IDs, with other recordings
    is_leakage_unchecked: bool = False  # `predict` has skipped the leakage check, so `report` must run it
    duplicates: list[str] = field(default_factory=list)  # those that `predict` has found, for `report` to reject
    frames: bool | None = None  # the samples are frames of recordings. None: inferred from the sample IDs
    partial: bool = False  # only some batches were scored
    inputs: list[str] = field(default_factory=list)  # of "fea", "sequence", "image", "central", "side"
    section: Literal["paper", "beyond", "sequences"] = "paper"
    # all_views: both images and the FEA in one prediction. calibrated: the calibration samples are not scored.
    protocol: Literal["paper", "all_views", "calibrated"] = "paper"
    uncalibrated_name: str | None = None  # of a calibrated model: the same one, scored without calibration
    validation_accuracy: float | None = None
    validation_fitted: bool = False  # it was fitted on the validation set, so that score is optimistically biased
    parameters: int | None = None
    seed: int | None = None
    device: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # One row per epoch: epoch (from 0), phase (from 1), lr, train_loss, train_accuracy, val_loss, val_accuracy.
    history: list[dict[str, Any]] = field(default_factory=list)
    distribution: dict[str, dict[str, int]] = field(default_factory=dict)  # split → class → samples
    accuracy_without: dict[str, float] = field(default_factory=dict)  # input → accuracy when it is missing
    importance: dict[str, dict[str, float]] = field(default_factory=dict)  # class → activation → recall lost
    custom_metrics: dict[str, float] = field(default_factory=dict)  # what a subclass of the model has logged

    def to_dict(self) -> dict[str, Any]:
        """As about.json and metrics.json store it."""
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "PredictionMetadata":
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in entry.items()})

    def write(self, directory: Path) -> None:
        write_json(directory / "about.json", {"format": FORMAT, **self.to_dict()})

    @classmethod
    def read(cls, directory: Path) -> "PredictionMetadata":
        path = directory / "about.json"
        content = read_json(path)
        if not isinstance(content, dict) or content.get("format") not in range(1, FORMAT + 1):
            raise UserError(f"{path} is not from this version of lightning-fer. Upgrade, or delete the file.")
        try:
            return cls.from_dict(migrate_prediction_metadata(content))
        except TypeError as error:
            raise UserError(f"{path} is damaged ({error}). Restore the file, or delete it.") from error

    def is_stored_in(self, directory: Path) -> bool:
        """Whether `directory` has the results of this model on this data."""
        with suppress(UserError):
            stored = PredictionMetadata.read(directory)
            compared_fields = ("name", "split", "data", "leaked", "partial", "validation_accuracy", "seed")
            is_same_model = stored.checkpoint == self.checkpoint or stored.checkpoint is None  # None in old baselines
            return (
                is_same_model
                and (directory / "predictions.csv").is_file()
                and all(vars(stored)[key] == vars(self)[key] for key in compared_fields)
            )
        return False

    def can_write_to(self, directory: Path) -> bool:
        return self.is_stored_in(directory) or (directory.is_dir() and not any(directory.glob("[!.]*")))

    @classmethod
    def is_complete_in(cls, directory: Path) -> bool:
        return (directory / "about.json").is_file() and not cls.read(directory).partial

    @property
    def synthetic(self) -> bool:
        return self.origin == "synthetic" or self.trained_on_synthetic


def get_library_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "lightning", "timm", "scikit-learn")}
    return {"lightning-fer": __version__, "python": python_version(), **libraries}
