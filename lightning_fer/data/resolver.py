"""Decides where each row's participant, label, split, time and validity come from, for every command and `Predictor`.

A typed option beats one that the model has stored, which beats detection. A stored option applies only where it fits
the data. Two sources of equal rank must agree.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from enum import IntEnum
from pathlib import Path
from string import Formatter
from typing import Any

import numpy as np
import pandas as pd

from lightning_fer.data.config import Columns, DataConfig, InheritedConfig
from lightning_fer.data.paths import compile_pattern, get_relative_name
from lightning_fer.data.readers.raw_table import RawTable
from lightning_fer.data.timestamps import NonIncreasingTimeError, TimeParser, UnknownUnitError
from lightning_fer.errors import UserError
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.utils.text import get_class_key, get_column_key, get_participant_key, map_distinct_values

# Options that describe the layout of the training data, and so may not fit other data.
LAYOUT_OPTIONS = ("pattern", "columns", "time_unit", "features", "split", "crop")
_VALUE_KEYS: dict[str, Callable[[str], str]] = {
    "participant": get_participant_key,
    "label": get_class_key,
    "split": get_column_key,
}
_MAX_RATE_RATIO = 1.5  # between two time columns of one log


class Rank(IntEnum):
    TYPED = 0
    STORED = 1
    DETECTED = 2


@dataclass(frozen=True)
class Source:
    """One place that a role's values can come from."""

    rank: Rank
    name: str  # for messages, as in "the column 'actor'"
    column: int | None = None

    def __str__(self) -> str:
        return f"{self.name} ({('typed', 'stored in the model', 'detected')[self.rank]})"


def inherit_options(source: DataConfig, card: ModelCard, names: Collection[str] = LAYOUT_OPTIONS) -> InheritedConfig:
    """Fill each of the options `names` that `source` leaves at its default with the value of the model's training."""
    stored: dict[str, Any] = card.data_options | {"features": card.custom_features, "crop": card.crops or None}
    current, defaults = {field.name: getattr(source, field.name) for field in fields(DataConfig)}, DataConfig("")
    if card.features and source.features == DataConfig("", features=card.data_options.get("features")).features:
        current["features"] = None  # the card has them expanded, in the order that the model expects
    options = {name: stored[name] for name in names if stored.get(name) and current[name] == getattr(defaults, name)}
    options.pop("columns", None)
    stored_columns = (stored.get("columns") or {}) if "columns" in names else {}
    columns = {role: name for role, name in stored_columns.items() if name and getattr(source.columns, role) is None}
    inherited = {*options, *(f"columns.{role}" for role in columns), *getattr(source, "inherited", frozenset())}
    current |= options | {"columns": replace(source.columns, **columns)}
    return InheritedConfig(
        **current,
        inherited=frozenset(inherited),
        model_labels=frozenset(get_class_key(str(name)) for name in (*card.classes, *(stored.get("label_map") or ()))),
        model_participants=frozenset(map(get_participant_key, card.provenance.split)),
    )


def get_rank(source: DataConfig, option: str) -> Rank:
    return Rank.STORED if source.is_inherited(option) else Rank.TYPED


def match_pattern(source: DataConfig, root: Path, files: Sequence[Path]) -> dict[Path, dict[str, str]] | None:
    """Return the fields of the files that match --data.pattern. None without a pattern, or if a stored one misfits."""
    if not source.pattern:
        return None
    match = compile_pattern(source.pattern, root)
    matches = {file: path_fields for file in files if (path_fields := match(file)) is not None}
    if isinstance(source, InheritedConfig) and source.is_inherited("pattern"):
        return matches if _is_training_layout(source, list(matches.values())) else None
    if files and not matches:
        raise UserError(
            f"--data.pattern '{source.pattern}' matches no file in {root}, "
            f"such as {get_relative_name(files[0], root)}. "
            "Write the whole path below --data.root, with {} for any part."
        )
    return matches


def _is_training_layout(source: InheritedConfig, matches: list[dict[str, str]]) -> bool:
    """A pattern such as '{participant}.csv' matches any file, so it needs evidence: a known name, or fixed text."""
    if matches and "label" in matches[0]:
        labels = source.model_labels | {get_class_key(str(name)) for name in source.label_map or ()}
        return any(get_class_key(path_fields["label"]) in labels for path_fields in matches)
    stem = (source.pattern or "").removesuffix(Path(source.pattern or "").suffix)
    has_fixed_text = any(get_column_key(text) for text, *_ in Formatter().parse(stem))
    return any(
        has_fixed_text or "participant" not in path_fields or source.knows_participant(path_fields["participant"])
        for path_fields in matches
    )


def list_column_sources(
    sheet: RawTable,
    source: DataConfig,
    default_names: Mapping[str, Sequence[str]],
    optional_roles: Collection[str] = (),
) -> dict[str, list[Source]]:
    """Return each role's columns, best first. A typed column must exist, unless its role is in `optional_roles`."""
    named: dict[str, list[Source]] = {}
    for role, name in asdict(source.columns).items():
        rank = get_rank(source, f"columns.{role}")
        if name and role in default_names:
            if (index := sheet.find(name)) is not None:
                named[role] = [Source(rank, f"the column '{sheet.cells[index]}'", index)]
            elif rank is Rank.TYPED and role not in optional_roles:
                raise UserError(f"{sheet.path} has no column '{name}'. Check --data.columns.{role}.")
    typed_columns = {first.column for first, *_ in named.values() if first.rank is Rank.TYPED}
    named = {
        role: [first]
        for role, (first,) in named.items()
        if first.rank is Rank.TYPED or first.column not in typed_columns
    }
    reserved = {first.column for first, *_ in named.values()}
    sources = {}
    for role, names in default_names.items():
        indices = dict.fromkeys([sheet.time_index if role == "time" else None, *map(sheet.find, names)])
        detected = [
            Source(Rank.DETECTED, f"the column '{sheet.cells[index]}'", index)
            for index in indices
            if index is not None and index not in reserved
        ]
        sources[role] = named.get(role, []) + detected
    return sources


class Agreement:
    """Collects the values of competing sources over all files of a study.

    Two sources agree if they group the rows alike, as 'P01' and 'Anna' can.
    """

    def __init__(self) -> None:
        # (role, first source, second source) → pair of values → the first file that has it
        self._pairs: dict[tuple[str, Source, Source], dict[tuple[str, str], Path]] = {}

    def choose(self, role: str, values: Mapping[Source, np.ndarray], path: Path) -> Source | None:
        """Return the first source of the best rank. A detected source without values does not count."""
        sources = [source for source in values if source.rank is not Rank.DETECTED or (values[source] != "").any()]
        if not sources:
            return None
        best = min(sources, key=lambda source: source.rank)
        alternatives = [
            source for source in sources if source.rank is best.rank is not Rank.STORED and source is not best
        ]
        for alternative in alternatives:
            pairs = self._pairs.setdefault((role, replace(best, column=None), replace(alternative, column=None)), {})
            for pair in pd.MultiIndex.from_arrays([values[best], values[alternative]]).unique():
                if all(pair):
                    pairs.setdefault(pair, path)
        return best

    def find_conflicts(self) -> list[str]:
        conflicts = []
        for (role, *sources), pairs in self._pairs.items():
            for one, other in ((0, 1), (1, 0)):
                first_values: dict[str, str] = {}
                key = _VALUE_KEYS[role]
                split_pairs = (
                    pair
                    for pair in pairs
                    if key(first_values.setdefault(key(pair[one]), pair[other])) != key(pair[other])
                )
                if pair := next(split_pairs, None):
                    conflicts.append(
                        f"{pairs[pair]}: {sources[0].name} and {sources[1].name} disagree on the {role}: "
                        f"'{pair[one]}' goes with both '{first_values[key(pair[one])]}' and '{pair[other]}'. "
                        f"Choose one, with either --data.columns.{role} or {{{role}}} in --data.pattern."
                    )
                    break
        return conflicts


def choose_validity(flags: Mapping[Source, np.ndarray], path: Path) -> Source | None:
    """`flags` are 1, 0 or NaN for each row. Detected columns must be equal."""
    best = next(iter(flags), None)
    for alternative in flags if best and best.rank is Rank.DETECTED else ():
        if best and (count := int((flags[alternative] + flags[best] == 1).sum())):
            raise UserError(
                f"{path}: {best.name} and {alternative.name} disagree on whether {count:,} frames are tracked. "
                "Choose one with --data.columns.valid."
            )
    return best


@dataclass(frozen=True)
class TimeColumn:
    source: Source
    parser: TimeParser
    seconds: np.ndarray
    unit_rank: Rank


def choose_time_column(
    sheet: RawTable,
    cells: Mapping[Source, np.ndarray],
    participants: np.ndarray,
    source: DataConfig,
    needs_unit: bool = True,
) -> tuple[TimeColumn | None, list[str]]:
    """Return the best time column that increases. Without one, return why each is ignored.

    Unless `needs_unit`, a column whose unit cannot be inferred is ignored too.
    """
    keys = map_distinct_values(participants, get_participant_key)
    time_columns: list[TimeColumn] = []
    notes: list[str] = []
    unit_errors: list[str] = []
    for candidate in (candidate for candidate in cells if (cells[candidate] != "").any()):
        try:
            parser, unit_rank = _create_parser(cells[candidate], keys, source, candidate.column == sheet.time_index)
        except NonIncreasingTimeError as error:
            if candidate.rank is Rank.TYPED:
                raise UserError(
                    f"{sheet.path}: {candidate.name} {error}, so it is not a time column. "
                    "Name another column in --data.columns.time, or remove the option."
                ) from error
            notes.append(f"{sheet.path}: {candidate.name} {error}, so it is ignored as a time column.")
        except UnknownUnitError as error:
            unit_errors.append(f"{sheet.path}: {error}")
            if candidate.rank is not Rank.DETECTED:
                break
        else:
            time_columns.append(TimeColumn(candidate, parser, parser.read(cells[candidate]), unit_rank))
            if candidate.rank is not Rank.DETECTED or source.time_unit:  # a unit describes one column only
                break
    if unit_errors and needs_unit and not time_columns:
        raise UserError(unit_errors[0])
    if not time_columns:
        return None, notes
    best, *alternatives = time_columns
    for alternative in alternatives:
        lower_rate, higher_rate = sorted((best.parser.rate, alternative.parser.rate))
        if higher_rate > _MAX_RATE_RATIO * lower_rate:
            raise UserError(
                f"{sheet.path}: {best.source.name} gives {best.parser.rate:.3g} frames a second, and "
                f"{alternative.source.name} {alternative.parser.rate:.3g}. Choose one with --data.columns.time."
            )
    return best, []


def _create_parser(
    cells: np.ndarray, keys: np.ndarray, source: DataConfig, is_seconds: bool
) -> tuple[TimeParser, Rank]:
    """A stored unit fits the model's own participants, a plausible frame rate, and a column without a clear unit."""
    if source.time_unit and not source.is_inherited("time_unit"):
        return TimeParser.from_cells(cells, keys, source.time_unit), Rank.TYPED
    if is_seconds:
        return TimeParser.from_cells(cells, keys, "s"), Rank.DETECTED
    if source.time_unit:
        try:
            stored = TimeParser.from_cells(cells, keys, source.time_unit)
        except NonIncreasingTimeError:  # its resolution depends on the unit
            return TimeParser.from_cells(cells, keys), Rank.DETECTED
        if stored.has_tracker_rate or _has_known_participant(source, pd.unique(keys)):
            return stored, Rank.STORED
        try:
            return TimeParser.from_cells(cells, keys), Rank.DETECTED
        except UnknownUnitError:
            return stored, Rank.STORED
    return TimeParser.from_cells(cells, keys), Rank.DETECTED


def _has_known_participant(source: DataConfig, participants: Iterable[Any]) -> bool:
    return isinstance(source, InheritedConfig) and any(map(source.knows_participant, participants))


def list_typed_options(source: DataConfig) -> list[str]:
    """Return the flags of the typed options that describe custom files."""
    options = {f"columns.{role.name}": getattr(source.columns, role.name) for role in fields(Columns)}
    options |= {name: getattr(source, name) for name in ("time_unit", "events", "images", "pattern")}
    return [f"--data.{name}" for name, value in options.items() if value and not source.is_inherited(name)]
