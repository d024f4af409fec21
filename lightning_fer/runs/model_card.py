"""Immutable, JSON-serializable model metadata. `to_dict` and `from_dict` define its stored format."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_fer.runs.history import TrainingHistory
from lightning_fer.schema import FEA_NAMES


@dataclass(frozen=True)
class TrainingSetRecord:
    """Identifies the participants of one data set that a model was trained on."""

    hashes: dict[str, str] = field(default_factory=dict)  # participant → hex of hashes of their samples
    train_ids: list[str] = field(default_factory=list)  # the participants in the training split
    distinct_from: list[str] = field(default_factory=list)  # digests of records with equal IDs of other participants
    dataset: str | None = None  # the public data set of an imported model, which has no hashes
    is_calibration: bool = False  # only a calibration recording's own samples leak, and not the participant's others

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.hashes).encode()).hexdigest()[:16]

    def to_dict(self) -> dict[str, Any]:
        optional = {"not": self.distinct_from, "dataset": self.dataset, "calibration": self.is_calibration}
        required = {"marks": self.hashes, "fitted": self.train_ids}
        return required | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "TrainingSetRecord":
        return cls(
            hashes=entry["marks"],
            train_ids=entry["fitted"],
            distinct_from=entry.get("not", []),
            dataset=entry.get("dataset"),
            is_calibration=entry.get("calibration", False),
        )


EMOHEVRDB_TRAINING_SET = TrainingSetRecord(dataset="emohevrdb")


@dataclass(frozen=True)
class Provenance:
    """The data that a model, or a model that it derives from, was trained on."""

    training_sets: tuple[TrainingSetRecord, ...] = ()
    split: dict[str, str] = field(default_factory=dict)  # participant → split, of its own training data
    synthetic: bool = False
    fitted_on_validation: bool = False
    has_participant_ids: bool = True  # false for an exported model, and for a baseline of format 1
    source: dict[str, str] = field(default_factory=dict)  # the imported file, until it is trained further
    calibrated_participant: str | None = None  # None if uncalibrated, and "" if the recording had no ID

    def inherit(self, ancestor: "Provenance") -> "Provenance":
        inherited = (record for record in ancestor.training_sets if record not in self.training_sets)
        synthetic = self.synthetic or ancestor.synthetic
        return replace(self, training_sets=(*self.training_sets, *inherited), synthetic=synthetic, source={})

    def to_dict(self) -> dict[str, Any]:
        return {
            "cohorts": [record.to_dict() for record in self.training_sets],
            "split": self.split,
            "synthetic": self.synthetic,
            "fitted_on_validation": self.fitted_on_validation,
            "has_participant_ids": self.has_participant_ids,
            "source": self.source,
            "calibrated_participant": self.calibrated_participant,
        }

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "Provenance":
        return cls(
            training_sets=tuple(map(TrainingSetRecord.from_dict, entry["cohorts"])),
            split=entry["split"],
            synthetic=entry["synthetic"],
            fitted_on_validation=entry["fitted_on_validation"],
            has_participant_ids=entry["has_participant_ids"],
            source=entry.get("source", {}),
            calibrated_participant=entry.get("calibrated_participant"),
        )


@dataclass(frozen=True)
class RunInfo:
    """What a command records of its run. A model that a stock Trainer has trained has no `settings`."""

    settings: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {"settings": self.settings, "finished": self.finished, "device": self.device, "versions": self.versions}

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "RunInfo":
        return cls(entry["settings"], entry["finished"], entry["device"], entry["versions"])


@dataclass(frozen=True)
class ModelCard:
    """How to rebuild a model and how to feed it.

    Its model replaces it through `update_card`: the model sets the architecture and the `provenance`, the history
    callback the `history`, and the command the `name` and the `run`.
    """

    name: str = "model"
    config: dict[str, Any] = field(default_factory=dict)  # seed_everything, model, data, trainer; no paths or devices
    classes: list[str] = field(default_factory=list)  # empty until the model has been given data
    features: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    parts: dict[str, "ModelCard"] = field(default_factory=dict)  # of a fusion's models
    tolerates_missing: bool = False  # it predicts from whichever of its inputs are present
    bypasses_part_forward: bool = False  # a fusion of format 1 or 2 was trained on its parts' bare networks
    features_only: bool = False  # a part of an imported intermediate fusion has no classification layer
    provenance: Provenance = field(default_factory=Provenance)
    history: TrainingHistory = field(default_factory=TrainingHistory)
    run: RunInfo = field(default_factory=RunInfo)
    # `replace` keeps it, and a card from a checkpoint has a new one. A DataModule then prepares its data again.
    identity: object = field(default_factory=object, compare=False, repr=False)

    @property
    def synthetic(self) -> bool:
        return self.provenance.synthetic

    @property
    def calibrated_participant(self) -> str | None:
        """The participant that it, or else one of its parts, is calibrated to."""
        participants = (card.provenance.calibrated_participant for card in (self, *self.parts.values()))
        return next((name for name in participants if name is not None), None)

    @property
    def custom_features(self) -> list[str] | None:
        """As `--data.features` would list them: None for the default."""
        return self.features if self.features and tuple(self.features) != FEA_NAMES else None

    @property
    def data_options(self) -> dict[str, Any]:
        """The `--data.*` options of its training."""
        return self.config.get("data", {}).get("init_args", {})

    @property
    def learns_from_fea(self) -> bool:
        """Whether this image model's training also reads the FEAs."""
        options = self.config.get("model", {}).get("init_args", {})
        return bool(options.get("fea_loss_weight") or options.get("fea_distillation"))

    @property
    def crops(self) -> bool:
        """Whether it, or its image part, was trained on faces that were cropped from whole frames."""
        return bool(self.data_options.get("crop")) or any(part.crops for part in self.parts.values())

    def to_dict(self) -> dict[str, Any]:
        entry = {
            "name": self.name,
            "config": self.config,
            "classes": self.classes,
            "features": self.features,
            "inputs": self.inputs,
            "parts": {name: part.to_dict() for name, part in self.parts.items()},
            "tolerates_missing": self.tolerates_missing,
            "bypasses_part_forward": self.bypasses_part_forward,
            "features_only": self.features_only,
        }
        return entry | self.provenance.to_dict() | self.history.to_dict() | self.run.to_dict()

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "ModelCard":
        """`entry` has the current format, in which `features_only` and `source` are optional."""
        return cls(
            name=entry["name"],
            config=entry["config"],
            classes=entry["classes"],
            features=entry["features"],
            inputs=entry["inputs"],
            parts={name: cls.from_dict(part) for name, part in entry["parts"].items()},
            tolerates_missing=entry["tolerates_missing"],
            bypasses_part_forward=entry["bypasses_part_forward"],
            features_only=entry.get("features_only", False),
            provenance=Provenance.from_dict(entry),
            history=TrainingHistory.from_dict(entry),
            run=RunInfo.from_dict(entry),
        )
