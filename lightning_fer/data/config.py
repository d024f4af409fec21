"""The location and format of the data: the `--data.*` options that all commands share."""

from dataclasses import dataclass, field
from typing import Literal

from lightning_fer.utils.text import get_participant_key

TimeUnit = Literal["s", "ms", "us", "ns", "ticks", "min", "days"]


@dataclass
class Columns:
    """Names of a table's columns, where they differ from the defaults.

    Args:
        label: The class of each row, or of each event.
        participant: The participant ID.
        split: train, validation or test.
        time: A number, a time of day or a date.
        valid: False where tracking was lost.
        central: Path of the central image.
        side: Path of the side image.
        fold: Each participant's fold, for `crossval`.
    """

    label: str | None = None
    participant: str | None = None
    split: str | None = None
    time: str | None = None
    valid: str | None = None
    central: str | None = None
    side: str | None = None
    fold: str | None = None


@dataclass
class DataConfig:
    """The location and format of the data.

    Args:
        root: The EmoHeVRDB directory or one of its subsets, a table, or a directory of tables or images.
        pattern: Template of the file paths, as in '{participant}/{label}_{}.csv'. The fields are {participant},
            {label} and {split}, and {} matches anything. Other files are not opened.
        events: A table of onsets with durations or offsets, in the log's time base, whose labels are applied to the
            frames. A * stands for each log's name, as in '*_events.tsv'. Without onsets, each row labels a whole log.
        images: The directory of a table's images. By default, the table's directory.
        views: The camera views to use.
        crop: Detect the face in each image and crop it as in EmoHeVRDB. Enabled by default for a video, and for a
            model that was trained with it. False declares that large photos are already cropped.
        features: The feature columns, by name or by pattern, as in 'AU*'; arkit for Apple's 52; or the
            regions upper_face, lower_face and gaze. By default, the Quest Pro's 63 activations.
        columns: Names of a table's other columns.
        time_unit: Unit of a numeric time column. By default, the unit that gives a plausible tracker frame rate.
        label_map: Renames the data's classes, as in {joy: happiness}. A class mapped to null is excluded.
        split: Participants by split, as in {train: [1, 2], validation: [3], test: [4]}. Overrides the
            data's split, and excludes unlisted participants.
        split_seed: Random seed for splitting by participant, if the data has no split.
        train_participants: Train on this many of the training participants. A smaller subset is part of a larger one.
        seal_test: Never open the test set's files, not even to validate them.
    """

    root: str
    pattern: str | None = None
    events: str | None = None
    images: str | None = None
    views: Literal["central", "side", "both"] = "both"
    crop: bool | None = None
    features: list[str] | str | None = None
    columns: Columns = field(default_factory=Columns)
    time_unit: TimeUnit | None = None
    label_map: dict[str | int, str | None] | None = None
    split: dict[str, list[str | int]] | None = None
    split_seed: int = 42
    seal_test: bool = False
    train_participants: int | None = None

    def __post_init__(self) -> None:
        """From Python, `root` may be a Path and `columns` a dict."""
        self.root = str(self.root)
        self.features = [self.features] if isinstance(self.features, str) else self.features and list(self.features)
        self.columns = Columns(**self.columns) if isinstance(self.columns, dict) else self.columns
        self.split = self.split and {split: list(map(str, names)) for split, names in self.split.items()}

    def is_inherited(self, option: str) -> bool:
        """Whether `option`, such as "pattern" or "columns.time", is the model's stored value and was not typed."""
        return False


@dataclass
class InheritedConfig(DataConfig):
    """Typed options, completed with those of a model's training by `resolver.inherit_options`."""

    inherited: frozenset[str] = frozenset()
    model_labels: frozenset[str] = frozenset()  # as class keys
    model_participants: frozenset[str] = frozenset()  # as participant keys

    def is_inherited(self, option: str) -> bool:
        return option in self.inherited

    def knows_participant(self, name: object) -> bool:
        return get_participant_key(name) in self.model_participants


SHARED_OPTIONS = ("pattern", "columns", "time_unit", "label_map", "views", "crop")  # these contain no participant IDs
