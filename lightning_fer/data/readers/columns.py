"""Map the columns of a table to roles (label, participant, time, ...) and features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache

import numpy as np
import pandas as pd

from lightning_fer.data.config import DataConfig
from lightning_fer.data.readers.raw_table import IsName, RawTable, UnrelatedFileError, to_numbers
from lightning_fer.data.resolver import Rank, Source, list_column_sources
from lightning_fer.data.tracking import MIN_FULL_FACE_FEATURES
from lightning_fer.errors import UserError
from lightning_fer.schema import ARKIT_NAMES, FACE_REGIONS, FEA_COUNT_WITH_TONGUE, FEA_NAMES, get_face_region
from lightning_fer.utils.text import format_truncated_list, get_column_key

_ID_WORDS = ("participant", "subject", "user", "person", "player")
DEFAULT_COLUMN_NAMES = {
    "sample": ("sample", "sample_id", "file_id"),
    "label": ("label", "emotion", "expression", "class"),
    "participant": (*(word + suffix for word in _ID_WORDS for suffix in ("", "_id")), "PID", "PPID", "subj", "actor"),
    "split": ("split",),
    "time": ("timestamp", "time", "TimeFromStart", "timeSinceStartup", "timecode", "latency", "arrivalMonotonicNs"),
    "central": ("central", "central_image", "image_central", "central_path", "image", "image_path", "photo"),
    "side": ("side", "side_image", "image_side", "side_path"),
    "fold": (),
    "valid": (
        "Face_Status",
        "FaceValid",
        "faceFlags",
        "valid",
        "is_valid",
        "ValidExpressions",
        "success",
        "is_tracked",
    ),
}
_OPTIONAL_FEATURES = ("tongueOut",)  # MediaPipe has none
_UNRELATED_REASON = "have no columns of weights or images"
_NUMBERED_FEATURE = re.compile(r"(fea|fau)\d+$")
_ACTION_UNIT = re.compile(r"au\d+[rc]?$")


@lru_cache(1024)
def _get_aliases(name: str) -> tuple[str, ...]:
    """Pico writes ARKit's eyeBlinkLeft as eyeBlink_L."""
    return (name, re.sub(r"(L)eft$|(R)ight$", r"\1\2", name)) if name in ARKIT_NAMES else (name,)


_WEIGHT_KEYS = tuple({get_column_key(alias) for name in (*FEA_NAMES, *ARKIT_NAMES) for alias in _get_aliases(name)})
_ROLE_KEYS = {get_column_key(name) for names in DEFAULT_COLUMN_NAMES.values() for name in names}
_TRACKING_KEYS = set(map(get_column_key, DEFAULT_COLUMN_NAMES["valid"]))


@lru_cache(4096)
def is_feature_name(cell: str) -> bool:
    """Whether `cell` is a known tracker's name for a blendshape or action unit, with any prefix."""
    key = get_column_key(cell)
    return key.endswith(_WEIGHT_KEYS) or bool(_NUMBERED_FEATURE.match(key) or _ACTION_UNIT.match(key))


def is_tracking_name(cell: str) -> bool:
    return get_column_key(cell) in _TRACKING_KEYS


def is_known_column(cell: str) -> bool:
    return get_column_key(cell) in _ROLE_KEYS or is_feature_name(cell)


@dataclass(frozen=True)
class ColumnMapping:
    sources: dict[str, list[Source]]  # role → its columns, best first
    features: tuple[str, ...]
    feature_indices: list[int | None]  # column index of each feature, or None if the tracker does not provide it
    weights: list[int]  # the feature columns, then the tracker's other blendshapes, for detecting lost frames
    missing_reason: str = ""  # the error message if required features are missing
    face_indices: list[int] | None = None  # into `weights`, if some features are not facial, such as head pose

    def select_face(self, weights: np.ndarray) -> np.ndarray:
        return weights if self.face_indices is None else weights[:, self.face_indices]

    def create_missing_error(self, sheet: RawTable, is_weight: IsName) -> UserError:
        """A table with several weights is a log that lacks some. Any other is unrelated."""
        if sum(map(is_weight, sheet.cells)) >= min(3, len(self.features)):
            return UserError(self.missing_reason)
        return UnrelatedFileError(self.missing_reason, _UNRELATED_REASON)

    @classmethod
    def from_table(
        cls, sheet: RawTable, features: Sequence[str] | None, source: DataConfig, is_weight: IsName = is_feature_name
    ) -> "ColumnMapping":
        if not sheet.has_header:
            return cls._from_positions(sheet, features or FEA_NAMES)
        image_names = [source.columns.central, source.columns.side, *DEFAULT_COLUMN_NAMES["central"]]
        is_log = any(map(is_weight, sheet.cells)) or sheet.find(*filter(None, image_names)) is not None
        optional_roles = ("label", "participant") if source.events else ()  # they may be columns of the events
        try:
            sources = list_column_sources(sheet, source, DEFAULT_COLUMN_NAMES, optional_roles)
        except UserError as error:
            raise (error if is_log else UnrelatedFileError(str(error), _UNRELATED_REASON)) from None
        names = _expand_features(
            features or FEA_NAMES, sheet, {candidate.column for role in sources for candidate in sources[role]}
        )
        indices = _find_features(sheet, names)
        absent = [name for name, index in zip(names, indices, strict=True) if index is None]
        if missing := [name for name in absent if name not in _OPTIONAL_FEATURES]:
            location = f"{sheet.path}, line {sheet.skipped_lines}" if sheet.skipped_lines else sheet.path
            reason = f"{location}: no column {format_truncated_list(missing)}. {_suggest_features(sheet)}"
            if not (is_log or features):
                reason = (
                    f"{location}: no column holds a weight or an image's path, among "
                    f"{format_truncated_list(filter(None, sheet.cells))}. List numeric features in --data.features, or "
                    "name a column of paths in --data.columns.central. Images must be files, not pixels in a table."
                )
            return cls(sources, names, indices, [], reason)
        face = _find_face_columns(sheet, names)
        weights = [index for index in indices if index is not None] + [index for index in face if index not in indices]
        face_indices = (
            [weights.index(index) for index in face] if MIN_FULL_FACE_FEATURES <= len(face) < len(weights) else None
        )
        return cls(sources, names, indices, weights, face_indices=face_indices)

    @classmethod
    def _from_positions(cls, sheet: RawTable, features: Sequence[str]) -> "ColumnMapping":
        cells = sheet.cells[:-1] if sheet.cells[-1] == "" else sheet.cells
        numeric = (to_numbers(pd.Series(cells, dtype=object)).abs() < float("inf")).to_numpy()
        width = len(cells) - (not numeric[-1])
        if width not in (len(FEA_NAMES), FEA_COUNT_WITH_TONGUE) or not numeric[:width].all():
            message = (
                f"{sheet.path}, line {sheet.skipped_lines + 1}: found no header with known column names, and the "
                f"{len(cells)} values are not 63 or 70 weights followed by an optional text label. "
                "Add a header row, or if it is no log, select the logs with --data.pattern."
            )
            is_log = numeric.sum() >= MIN_FULL_FACE_FEATURES
            raise UserError(message) if is_log else UnrelatedFileError(message, "have no header that names weights")
        features = [name for entry in features for name in select_region(FEA_NAMES, entry) or [entry]]
        if not set(features) <= set(FEA_NAMES):
            raise UserError(f"{sheet.path} has no header, so only the Quest Pro's activations can be read. Add one.")
        indices = [FEA_NAMES.index(name) for name in features]
        weights = indices + [index for index in range(len(FEA_NAMES)) if index not in indices]
        sources: dict[str, list[Source]] = {role: [] for role in DEFAULT_COLUMN_NAMES}
        sources["label"] = [Source(Rank.DETECTED, "the last column", width)] if width < len(sheet.cells) else []
        return cls(sources, tuple(features), list(indices), weights)


def _expand_features(features: Sequence[str], sheet: RawTable, reserved: set[int | None]) -> tuple[str, ...]:
    names: list[str] = []
    candidates = [cell for index, cell in enumerate(sheet.cells) if cell and index not in reserved]
    for name in features:
        if name.lower() == "arkit":
            names += ARKIT_NAMES
        elif name.lower() in FACE_REGIONS:
            names += select_region(_list_tracker_features(sheet), name) or [name]
        elif re.search(r"[*?]", name):
            names += [cell for cell in candidates if fnmatch(cell.lower(), name.lower())] or [name]
        else:
            names.append(name)
    return tuple(dict.fromkeys(names))


def select_region(features: Sequence[str], region: str) -> list[str]:
    return [name for name in features if get_face_region(name) == region.lower()]


def _list_tracker_features(sheet: RawTable) -> Sequence[str]:
    """Return the names of the Quest Pro, of ARKit or of action units, whichever the table has the most of."""
    action_units = [cell for cell in sheet.cells if _ACTION_UNIT.match(get_column_key(cell))]
    trackers = filter(None, (FEA_NAMES, ARKIT_NAMES, action_units))
    return max(trackers, key=lambda names: sum(index is not None for index in _find_features(sheet, names)))


def _find_features(sheet: RawTable, names: Sequence[str]) -> list[int | None]:
    """Return each feature's column index: by name, as FEA_7 if numbered from 0, or after a common prefix."""
    if sheet.find("FEA_0", "FAU_0") is not None and set(names) <= set(FEA_NAMES):
        return [sheet.find(name, *(f"{word}_{FEA_NAMES.index(name)}" for word in ("FEA", "FAU"))) for name in names]
    suffixes = [get_column_key(alias) for alias in _get_aliases(names[0])]
    keys = map(get_column_key, sheet.cells)
    prefixes = ["", *(key.removesuffix(suffix) for key in keys for suffix in suffixes if key.endswith(suffix))]
    indices = {
        prefix: [sheet.find(*(prefix + alias for alias in _get_aliases(name))) for name in names]
        for prefix in dict.fromkeys(prefixes)
    }
    min_missing = min(columns.count(None) for columns in indices.values())
    best = [prefix for prefix in indices if indices[prefix].count(None) == min_missing]
    if len(best) > 1 and "" not in best and not min_missing:
        raise UserError(f"{sheet.path} has the weights twice, after '{best[0]}' and '{best[1]}'. Remove one set.")
    return indices[best[0]]


def _find_face_columns(sheet: RawTable, features: Sequence[str]) -> list[int]:
    """Return the column indices of all blendshapes of the tracker that `features` belong to."""
    keys = set(map(get_column_key, features)) - {"mouthleft", "mouthright"}  # both trackers have these
    for names in (FEA_NAMES, ARKIT_NAMES):
        if keys & set(map(get_column_key, names)):
            return [index for index in _find_features(sheet, names) if index is not None]
    action_units = [index for index, cell in enumerate(sheet.cells) if _ACTION_UNIT.match(get_column_key(cell))]
    return action_units if any(_ACTION_UNIT.match(get_column_key(name)) for name in features) else []


def _suggest_features(sheet: RawTable) -> str:
    if _find_features(sheet, ARKIT_NAMES).count(None) <= len(_OPTIONAL_FEATURES):
        return "It has Apple's ARKit blendshapes, which require a model trained with --data.features arkit."
    if action_units := [cell for cell in sheet.cells if _ACTION_UNIT.match(get_column_key(cell))]:
        return f"It has {len(action_units)} action units, which require a model trained with --data.features 'AU*'."
    return "Add the missing columns, or train on other features by listing them in --data.features."
