"""JSON documents, and JSON Lines, which are streamed."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fer.data.readers.columns import is_feature_name, is_tracking_name
from lightning_fer.data.readers.delimited import TextFile, wrap_read_errors
from lightning_fer.data.readers.json_frames import SECTION_KEY, FrameFinder, Row
from lightning_fer.data.readers.raw_table import (
    IsName,
    RawTable,
    UnrelatedFileError,
    check_row_limit,
    create_chunk,
)
from lightning_fer.errors import InputTooLargeError, UserError
from lightning_fer.utils.text import get_column_key

MAX_LINES_BYTES = 2**30
MAX_DOCUMENT_BYTES = 2**28  # a parsed document takes up to ten times its size
_CHUNK_ROWS = 5_000
_MAX_COLUMNS = 2_000
# A validity flag in another nested object, such as eyes.valid, is not about the face.
_FACE_STATE_KEYS = {"status", "state", "tracking", "face", "facetracking", "facestate", "expression", "expressions"}


def open_json(path: Path, is_known: IsName, is_value: IsName | None, is_row_text: IsName | None) -> RawTable:
    """Return the objects that hold weights, by `is_value`, or else those with a string that `is_row_text` accepts.

    Without `is_value`, the rows are the objects with a known key.
    """
    attempts: list[tuple[FrameFinder, IsName | None]] = [
        (FrameFinder(path, is_value or is_known), is_value and is_known)
    ]
    if is_value and is_row_text:
        attempts.append((FrameFinder(path, is_value, is_row_text), None))
    for finder, is_kept in attempts:
        builder = _TableBuilder(path, finder, is_known, is_kept)
        try:
            with wrap_read_errors(path, MAX_LINES_BYTES):
                builder.add_records(_iter_records(path, builder))
        except RecursionError as error:
            raise UserError(f"{path} is nested too deeply. Write one object for each frame.") from error
        if builder.has_frames:
            return builder.build()
    raise UnrelatedFileError(
        f"{path} has no object that holds {'weights' if is_value else 'known columns'}. Write an object for each row, "
        "with named values or a list of 63 weights, and list other features in --data.features.",
        "hold no weights",
    )


def _iter_records(path: Path, builder: "_TableBuilder") -> Iterator[tuple[int | None, Any]]:
    """Yield each line's number and value, or None and the whole document."""
    with TextFile(path) as file:
        is_small = path.stat().st_size <= MAX_DOCUMENT_BYTES
        lines = (
            (number, text)
            for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_BYTES), ""), 1)
            if (text := line.replace("\0", "")).strip()
        )
        first_line, second_line = next(lines, (1, "")), next(lines, None)
        if second_line:
            with suppress(ValueError):
                json.loads(first_line[1])
                is_small = True
                yield from _parse_lines(path, [first_line, second_line], builder)
                yield from _parse_lines(path, lines, builder)
                return
    if not is_small:
        raise InputTooLargeError(
            f"{path} is a JSON document of over {MAX_DOCUMENT_BYTES // 2**20} MiB. "
            "Save it as JSON Lines, with one frame in each line, or split it into several files."
        )
    del first_line
    with TextFile(path) as file:
        try:
            content = json.loads(file.read() or "[]")
        except json.JSONDecodeError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Fix that line.") from error
    yield None, content


def _parse_lines(path: Path, lines: Iterable[tuple[int, str]], builder: "_TableBuilder") -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError as error:
            if line.endswith("\n"):
                raise UserError(f"{path} is not valid JSON (line {number}: {error.msg}). Fix that line.") from error
            builder.notes.append(f"{path} ends in the middle of a row, which is dropped.")


class _TableBuilder:
    """Collects rows in chunks. With `is_kept`, other columns are dropped at once."""

    def __init__(self, path: Path, finder: FrameFinder, is_known: IsName, is_kept: IsName | None) -> None:
        self.path, self.finder, self.is_known, self.is_kept = path, finder, is_known, is_kept
        self.has_frames = False
        self.notes: list[str] = []
        self._indices: dict[str, int] = {}  # dotted key → column index
        self._chunks: list[pd.DataFrame] = []
        self._weight_keys: set[str] = set()  # the keys that weights are stored under, and their parents
        self._row_count = 0

    def add_records(self, records: Iterable[tuple[int | None, Any]]) -> None:
        pending: list[tuple[int, Row, bool]] = []
        position = 0
        for line, record in records:
            for row, holds_weights in self.finder.iter_rows(record, {}):
                position += 1
                self.has_frames |= holds_weights
                pending.append((line or position, row, holds_weights))
                if len(pending) == _CHUNK_ROWS:
                    self._add_chunk(pending)
                    pending = []
        self._add_chunk(pending)

    def build(self) -> RawTable:
        leaf_counts = Counter(key.rpartition(".")[2] for key in self._indices)
        cells = [self._name_column(key, leaf_counts) for key in self._indices]
        skipped = ", ".join(f"{count:,} {description}" for description, count in self.finder.skipped.items())
        notes = [*self.notes, *([f"{self.path}: skipped {skipped}."] if skipped else [])]
        return RawTable(
            self.path,
            cells,
            chunks=self._chunks,
            is_sparse=True,
            section_index=self._indices.get(SECTION_KEY),
            notes=notes,
        )

    def _add_chunk(self, records: list[tuple[int, Row, bool]]) -> None:
        for key in filter(is_feature_name, set().union(*(row for _, row, holds_weights in records if holds_weights))):
            parts = key.split(".")
            self._weight_keys.update(".".join(parts[:end]) for end in range(1, len(parts)))
        rows = [(line, row) for line, row, holds_weights in records if holds_weights or self._is_lost_frame(line, row)]
        if len(rows) < len(records):
            self.finder.skipped["records without weights"] += len(records) - len(rows)
        if not rows:
            return
        self._row_count += len(rows)
        check_row_limit(self.path, self._row_count)
        lines, values = zip(*rows, strict=True)
        keys = list(filter(self._is_column, {key: None for row in values for key in row}))
        if len(self._indices.keys() | keys) > _MAX_COLUMNS:
            raise InputTooLargeError(f"{self.path} has over {_MAX_COLUMNS:,} keys. Write one object for each frame.")
        columns = [self._indices.setdefault(key, len(self._indices)) for key in keys]
        cells = pd.DataFrame(list(values), list(lines), keys, dtype=object).set_axis(columns, axis=1)
        weights = [self._indices[key] for key in keys if self.is_kept and is_feature_name(key.rpartition(".")[2])]
        self._chunks.append(create_chunk(cells, weights))

    def _is_lost_frame(self, line: int, row: Row) -> bool:
        """A record without weights is a frame if it has a validity flag, or null where other frames have weights."""
        for key in row.keys() & self._weight_keys:
            if row[key] is not None:
                raise UserError(f"{self.path}, line {line}: '{key}' is {row[key]}, not the weights. Correct the row.")
            return True
        return bool(self.is_kept) and any(map(is_tracking_name, row))

    def _is_column(self, key: str) -> bool:
        return not self.is_kept or key == SECTION_KEY or self.is_kept(key) or self.is_kept(key.rpartition(".")[2])

    def _name_column(self, key: str, leaf_counts: Counter[str]) -> str:
        """A nested value goes by its own key if that is unique, and its dotted key is not a known name itself."""
        parent, _, leaf = key.rpartition(".")
        is_other_flag = is_tracking_name(leaf) and get_column_key(parent.rpartition(".")[2]) not in _FACE_STATE_KEYS
        is_known = self.is_known(key) and not is_feature_name(leaf)
        return key if leaf_counts[leaf] > 1 or is_other_flag or is_known else leaf
