"""The common data structure that every reader returns."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from lightning_fer.data.leakage import Fingerprints
from lightning_fer.data.readers.raw_table import UnrelatedFileError
from lightning_fer.data.sequences import Sequences
from lightning_fer.schema import FEA_NAMES, SPLITS, VIEWS, Origin

# One row is one reenactment or frame. The values are the defaults for columns that the data lacks.
COLUMNS: dict[str, Any] = {
    "sample": "",  # unique in the data set
    "participant": "",
    "split": "",  # one of SPLITS
    "label": "",  # a normalized class name
    "time": np.nan,  # seconds
    "has_fea": True,
    "sequence": -1,  # index into `Samples.sequences`
    "lost": False,  # the headset was not tracking, so there is no FEA
    "central": "",  # image path
    "side": "",
    "fold": "",  # for `crossval`
    "file": "",  # source file, for messages; the frames of one recording share it
}


@dataclass(frozen=True)
class Samples:
    table: pd.DataFrame  # COLUMNS and any others, with a range index
    fea: np.ndarray  # [rows, features] float32; `has_fea` masks the valid rows
    features: tuple[str, ...] = FEA_NAMES
    sequences: Sequences | None = None  # None unless a model needs them
    origin: Origin = "other"
    form: Literal["emohevrdb", "tables", "photos"] = "tables"  # photos have no view, and are stored in `central`
    crop: bool | None = None  # whether the images are full frames. None: not specified
    frames: bool = False  # whether the rows are frames of recordings, and therefore correlated
    time_parsers: dict[str, Any] = field(default_factory=dict)  # by file
    events: list[Any] = field(default_factory=list)
    skipped_files: dict[Path, UnrelatedFileError] = field(default_factory=dict)
    decisions: Counter[tuple[str, str]] = field(default_factory=Counter)  # (role, its source) → count of files
    problems: list[str] = field(default_factory=list)  # each names its file and remedy; any problem aborts a run
    notes: list[str] = field(default_factory=list)  # non-fatal messages, such as counts of excluded rows

    @classmethod
    def of(cls, table: pd.DataFrame, fea: np.ndarray, **details: Any) -> Self:
        """Create samples from a table with a subset of COLUMNS. By default, rows are numbered and all have an FEA."""
        defaults = COLUMNS | ({} if "sample" in table else {"sample": np.arange(len(table)).astype(str)})
        absent = {name: default for name, default in defaults.items() if name not in table}
        table = table.assign(**absent).reset_index(drop=True)
        return cls(table, np.asarray(fea, np.float32), **details)

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: np.ndarray | pd.Series) -> Self:
        """Select rows by integer indices or a boolean mask."""
        rows = np.asarray(rows)
        if rows.dtype == bool and rows.all():
            return self
        return replace(self, table=self.table.iloc[rows].reset_index(drop=True), fea=self.fea[rows])

    def select_splits(self, *splits: str) -> Self:
        return self.take(self.table["split"].isin(splits))

    def assign_columns(self, **columns: Any) -> Self:
        return replace(self, table=self.table.assign(**columns))

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints.from_samples(self)

    def get_image_paths(self) -> list[str]:
        return [path for view in VIEWS for path in self.table[view][self.table[view] != ""]]

    @property
    def classes(self) -> list[str]:
        """The classes of the training rows, in alphabetical order, which is also EmoHeVRDB's."""
        return sorted(set(self.table["label"][self.table["split"] == "train"].unique()) - {""})

    def count_classes(self) -> dict[str, dict[str, int]]:
        """Count the rows by split and class."""
        labels = self.table.groupby("split")["label"]
        return {
            split: {name: int(count) for name, count in labels.get_group(split).value_counts().sort_index().items()}
            for split in SPLITS
            if split in labels.groups
        }
