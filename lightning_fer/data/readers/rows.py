"""Parse and validate the rows of one table: participant, time, label and tracking state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import numpy as np

from lightning_fer.data.config import DataConfig
from lightning_fer.data.directories import IMAGE_SUFFIXES
from lightning_fer.data.ids import ReenactmentId, parse_id
from lightning_fer.data.paths import extract_participant_id
from lightning_fer.data.readers.cells import LogCells
from lightning_fer.data.readers.columns import DEFAULT_COLUMN_NAMES, ColumnMapping, is_feature_name, is_known_column
from lightning_fer.data.readers.formats import open_table
from lightning_fer.data.readers.long_form import pivot_long_format
from lightning_fer.data.readers.raw_table import RawTable, clear_missing_values
from lightning_fer.data.resolver import Agreement, Rank, Source, choose_time_column, choose_validity, get_rank
from lightning_fer.data.timestamps import TimeParser, parse_floats
from lightning_fer.data.tracking import find_frozen_frames, is_out_of_range, parse_validity_flags
from lightning_fer.errors import UserError
from lightning_fer.schema import EMOTIONS, FEA_NAMES, SPLIT_ALIASES, VIEWS
from lightning_fer.utils.text import (
    format_truncated_list,
    get_column_key,
    get_participant_key,
    map_distinct_values,
    normalize_class_name,
)

KEPT_PREFIX = "kept "  # prefix of the log columns that --keep passes through
_OUT_OF_RANGE = "is outside [0, 1]"
_ID_SOURCE = Source(Rank.DETECTED, "the EmoHeVRDB ID")
_PATH_SOURCE = Source(Rank.DETECTED, "the file's path")
_EMOTION_BY_INDEX = {str(number): name for number, name in enumerate(EMOTIONS)}


@dataclass
class LogReader:
    """Reads the tables of one study."""

    source: DataConfig
    needs_weights: bool = True  # if false, a table of images may lack some features
    keep: Sequence[str] = ()
    reads_recordings: bool = True  # if false, consecutive rows need not be consecutive in time
    features: Sequence[str] | None = None  # those of the first log, with wildcards expanded
    missing_keep_remedy: str = "Check --keep"  # ends the error for a `keep` column that no table has
    agreement: Agreement = field(default_factory=Agreement)
    _layouts: dict[tuple, ColumnMapping] = field(default_factory=dict)

    def __post_init__(self) -> None:
        patterns = [name.lower() for name in self.source.features or ()]
        feature_keys = set(map(get_column_key, patterns))
        self._option_keys = {
            get_column_key(name) for name in (*asdict(self.source.columns).values(), *self.keep) if name
        }

        @cache
        def is_weight(cell: str) -> bool:
            key = get_column_key(cell)
            is_requested = key in feature_keys or any(fnmatch(cell.lower(), name) for name in patterns)
            return is_feature_name(cell) or (
                is_requested and key not in self._option_keys and not is_known_column(cell)
            )

        self._is_weight = is_weight

    def read(
        self, path: Path, name: str, path_fields: Mapping[str, str] = {}, participant: str = "", is_root: bool = False
    ) -> "ParsedLog":
        """`path_fields` are the --data.pattern fields of `path`, and `participant` is the ID detected in it."""
        source = self.source
        prompts_are_labels = get_column_key(source.columns.label or "") == "emotion"
        sheet = open_table(path, self._is_known, self._is_weight, _is_row_text(self._is_weight), prompts_are_labels)
        time_names = [*filter(None, [source.columns.time]), *DEFAULT_COLUMN_NAMES["time"]]
        sheet = pivot_long_format(sheet, self._is_weight, time_names)
        layout = self._get_layout(sheet)
        log = ParsedLog(sheet, layout, self.keep, self._is_weight)
        log.find_images(Path(source.images).expanduser() if source.images else path.parent)
        if not layout.missing_reason:
            self.features = layout.features
        elif not log.columns.keys() & VIEWS:
            raise layout.create_missing_error(sheet, self._is_weight)
        elif self.needs_weights and any(index is not None for index in layout.feature_indices):
            raise UserError(layout.missing_reason)
        if is_root and layout.sources["participant"]:  # its directory, such as /home/user1, is outside the data
            participant = extract_participant_id(name)
        log.set_metadata(name, path_fields, participant, self)
        log.is_recording &= self.reads_recordings
        log.check_frames(sheet, source if self.reads_recordings else None)
        return log

    def _is_known(self, cell: str) -> bool:
        return is_known_column(cell) or self._is_weight(cell) or get_column_key(cell) in self._option_keys

    def _get_layout(self, sheet: RawTable) -> ColumnMapping:
        key = tuple(sheet.cells), sheet.has_header, sheet.time_index
        if key not in self._layouts or self._layouts[key].missing_reason:
            features = self.features or self.source.features
            self._layouts[key] = ColumnMapping.from_table(sheet, features, self.source, self._is_weight)
        return self._layouts[key]


def _is_row_text(is_weight: Callable[[str], bool]) -> Callable[[str], bool]:
    """A row without weight columns names one weight, as in the long format, or an image."""
    return lambda text: _is_image_name(text) or (len(text) < 80 and text[:1].isalpha() and is_weight(text))


def _is_image_name(text: str) -> bool:
    return text.lower().endswith(tuple(IMAGE_SUFFIXES))


class ParsedLog:
    """One parsed table. `columns` become the columns of `Samples.table`."""

    def __init__(
        self, sheet: RawTable, layout: ColumnMapping, keep: Sequence[str], is_weight: Callable[[str], bool]
    ) -> None:
        if layout.missing_reason and not any(layout.sources[view] for view in VIEWS):
            raise layout.create_missing_error(sheet, is_weight)
        self.path, self.layout = sheet.path, layout
        self.time_parser: TimeParser | None = None
        self.problems: list[str] = []
        self.decisions: dict[str, str] = {}  # role → its source
        self.is_recording = False
        kept = [index for index in (sheet.section_index, *map(sheet.find, keep)) if index is not None]
        self._cells = LogCells.read(sheet, layout, kept)
        self.notes = sheet.notes + self._cells.notes
        self.lines, self.fea, self.lost = self._cells.lines, self._cells.fea, self._cells.lost
        self.columns = {KEPT_PREFIX + sheet.cells[index]: self._cells.text[index] for index in kept}
        self._sections = None if sheet.section_index is None else self._cells.text[sheet.section_index]

    def __len__(self) -> int:
        return len(self.lines)

    def add_problem(self, mask: np.ndarray, describe_row: Callable[[int], str], remedy: str) -> None:
        """Record a problem for the first row in `mask`, listing the line numbers of the next ones."""
        if (rows := np.flatnonzero(mask)).size:
            section = "" if self._sections is None else f" ({self._sections[rows[0]]})"
            suffix = f" (also on lines {format_truncated_list(self.lines[rows[1:]], 5)})" if len(rows) > 1 else ""
            location = f"{self.path}{section}, line {self.lines[rows[0]]}"
            self.problems.append(f"{location}: {describe_row(rows[0])}{suffix}. {remedy}.")

    def find_images(self, directory: Path) -> None:
        """Resolve image paths. Detected columns need image suffixes: a column Side may hold "left" and "right"."""
        for view in VIEWS:
            for source, cells in self._get_column_values(view).items():
                if source.rank is not Rank.DETECTED or any(map(_is_image_name, cells[cells != ""][:50])):
                    self.columns[view] = map_distinct_values(cells, lambda cell: cell and _find_image(directory, cell))
                    self.decisions[f"{view} image"] = str(source)
                    break

    def set_metadata(self, name: str, path_fields: Mapping[str, str], participant: str, reader: LogReader) -> None:
        """Set the participant, label, fold, split and sample columns."""
        self._check_flags()
        ids = next(iter(self._get_column_values("sample").values()), None)
        parsed = list(filter(None, map(parse_id, ids))) if ids is not None and all(map(parse_id, ids)) else []
        id_fields = dict(zip(ReenactmentId._fields, zip(*parsed, strict=True), strict=False))
        for role in ("participant", "label", "split"):
            values = {}
            if role in path_fields:
                pattern = Source(get_rank(reader.source, "pattern"), "--data.pattern")
                values[pattern] = np.full(len(self), path_fields[role], object)
            columns = self._get_column_values(role)
            if parsed:
                values[_ID_SOURCE] = np.array(id_fields[role], object)
                columns = self._check_id_labels(columns, parsed) if role == "label" else columns
            values |= columns
            if role == "participant" and not parsed:
                values[_PATH_SOURCE] = np.full(len(self), participant, object)
            if source := reader.agreement.choose(role, values, self.path):
                self.columns[role], self.decisions[role] = values[source], str(source)
        self._normalize_metadata()
        if parsed:
            self.columns |= {"sample": np.array(id_fields["sample"], object), "time": np.array(id_fields["time"])}
            return
        # A plain counter restarts in each file, so it is not a unique ID.
        if ids is not None and len(set(ids)) == len(ids) and all(cell and not cell.isdigit() for cell in ids):
            self.columns["sample"] = ids
            self.is_recording = bool(self.layout.sources["time"])
        else:
            self.columns["sample"] = np.array([f"{name}:{row}" for row in range(len(self))], object)
            self.is_recording = True

    def check_frames(self, sheet: RawTable, source: DataConfig | None) -> None:
        """Parse the times, unless `source` is None, and find lost frames and invalid values."""
        if source and "time" not in self.columns:
            self._parse_times(sheet, source)
        if self.layout.weights:
            participants = map_distinct_values(self.columns["participant"], get_participant_key)
            seconds = self.columns.get("time", np.full(len(self), np.nan))
            self.lost |= self.is_recording & find_frozen_frames(self._cells.signatures, seconds, participants)
            self._check_values()
        self.columns |= {"lost": self.lost, "has_fea": ~self.lost & bool(self.layout.weights)}
        del self._cells

    def _get_column_values(self, role: str) -> dict[Source, np.ndarray]:
        sources = self.layout.sources[role]
        return {source: clear_missing_values(self._cells.text[source.column]) for source in sources}

    def _normalize_metadata(self) -> None:
        columns = self.columns
        participants = columns.setdefault("participant", np.full(len(self), "", object))
        if (participants != "").any():
            self.add_problem((participants == "") & ~self.lost, lambda _: "the participant is empty", "Fill it in")
        if "label" in columns:
            columns["label"] = map_distinct_values(columns["label"], normalize_class_name)
        for folds in self._get_column_values("fold").values():
            columns["fold"] = map_distinct_values(folds, normalize_class_name)
        if (words := columns.get("split")) is not None:
            columns["split"] = map_distinct_values(words, lambda word: SPLIT_ALIASES.get(get_column_key(word), ""))
            self.add_problem(
                columns["split"] == "", lambda row: f"invalid split '{words[row]}'", "Use train, validation or test"
            )

    def _check_id_labels(self, columns: dict[Source, np.ndarray], parsed: list[ReenactmentId]) -> dict:
        """Only with EmoHeVRDB IDs is a numeric label an emotion index. A detected column must equal the IDs."""
        named = {}
        for source, cells in columns.items():
            labels = map_distinct_values(
                map_distinct_values(cells, normalize_class_name), lambda label: _EMOTION_BY_INDEX.get(label, label)
            )
            if source.rank is not Rank.DETECTED:
                named[source] = labels
            elif source is next(iter(columns)):
                self.add_problem(
                    labels != np.array([id_.label for id_ in parsed], object),
                    lambda row: f"the label {cells[row]} contradicts the id {parsed[row].sample} ({parsed[row].label})",  # noqa: B023
                    "Restore the file",
                )
        return named

    def _check_flags(self) -> None:
        cells = self._get_column_values("valid")
        flags = {source: parse_validity_flags(cells[source], source.name) for source in cells}
        if source := choose_validity(flags, self.path):
            self.add_problem(
                np.isnan(flags[source]),
                lambda row: f"'{cells[source][row]}' in the tracking column is not true or false",
                "Correct it, or name the right column in --data.columns.valid",
            )
            self.lost |= flags[source] == 0
            self.decisions["validity"] = str(source)

    def _parse_times(self, sheet: RawTable, source: DataConfig) -> None:
        cells = self._get_column_values("time")
        time_column, notes = choose_time_column(sheet, cells, self.columns["participant"], source)
        if time_column:
            text = cells[time_column.source]
            self.add_problem(
                np.isnan(time_column.seconds) & (text != ""),
                lambda row: f"the time '{text[row]}' is not a number or date like the others",
                "Correct it, or name another column in --data.columns.time",
            )
            self.time_parser, self.columns["time"] = time_column.parser, time_column.seconds
            self.decisions |= {
                "time": str(time_column.source),
                "time unit": str(Source(time_column.unit_rank, time_column.parser.name)),
            }
        elif sheet.sampling_rate:
            self.time_parser = TimeParser(parse_floats)
            self.columns["time"] = np.arange(len(self)) / sheet.sampling_rate
            self.decisions["time"] = str(Source(Rank.DETECTED, "the sampling frequency"))
        else:
            self.notes += notes

    def _check_values(self) -> None:
        """Record invalid feature values as problems, and zero those rows and the lost ones."""
        fea, features = self.fea, self.layout.features
        fea[self.lost] = 0
        is_quest = set(features) <= set(FEA_NAMES)
        checks: dict[str, Callable] = {"is empty, NaN or not a number": lambda values: ~np.isfinite(values)}
        if is_quest:  # other features have other ranges
            checks[_OUT_OF_RANGE] = is_out_of_range
        extremes = np.column_stack([fea.min(axis=1), fea.max(axis=1)])  # NaN propagates
        for reason, is_invalid in checks.items():
            rows = is_invalid(extremes).any(axis=1)
            if rows.any():
                column = is_invalid(fea[rows.argmax()]).argmax()
                remedy = "Correct or remove the row"
                is_majority = rows.sum() > (~self.lost).sum() / 2
                if reason == _OUT_OF_RANGE and is_majority and 0 <= fea.min() <= fea.max() <= 100:
                    remedy = "These weights run from 0 to 100, and the headset's from 0 to 1: divide them all by 100"
                self.add_problem(rows, lambda _: f"{features[column]} {reason}", remedy)  # noqa: B023
                fea[rows] = extremes[rows] = 0
        if is_quest:
            fea.clip(0, 1, out=fea)


def _find_image(directory: Path, cell: str) -> str:
    """A name without a suffix stands for the image file of that name."""
    path = directory / cell.replace("\\", "/")
    if not _is_image_name(cell) and not path.exists():
        suffixes = sorted(spelling for suffix in IMAGE_SUFFIXES for spelling in (suffix, suffix.upper()))
        return next((name for suffix in suffixes if Path(name := f"{path}{suffix}").exists()), str(path))
    return str(path)
