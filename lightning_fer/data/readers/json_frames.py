"""Finds the frames in parsed JSON.

A frame is an object that holds the weights. What lies inside it is columns, and what lies around it is context,
which each of its frames inherits. A record without weights is metadata.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fer.data.readers.raw_table import IsName
from lightning_fer.errors import UserError
from lightning_fer.schema import FEA_COUNT_WITH_TONGUE, FEA_NAMES

Row = dict[str, Any]  # scalars, by dotted key
SECTION_KEY = "list"  # the column that names the list, or the key, that a frame is stored under
_CONTAINERS = (dict, list)
_PARTICIPANT_LISTS = ("people", "participants", "subjects")  # in these lists, "id" is the participant ID
_MAX_WEIGHT_GROUPS = 4  # an object with more children that hold weights is a mapping of frames
_MAX_FLATTENED_ITEMS = 16  # a longer list in a frame, such as of landmarks, gives no columns


class _Kind(Enum):
    OTHER = auto()
    FRAME = auto()  # holds weights, directly or in nested objects
    COLLECTION = auto()  # contains frames in a list, or under keys


class FrameFinder:
    """An object holds weights if `is_value` accepts one of its keys, or `is_row_text` one of its strings."""

    def __init__(self, path: Path, is_value: IsName, is_row_text: Callable[[str], bool] | None = None) -> None:
        self.path, self.is_value, self.is_row_text = path, is_value, is_row_text
        self.skipped: Counter[str] = Counter()  # description → count
        self._vector_names: dict[int, tuple[str, ...]] = dict.fromkeys(
            (len(FEA_NAMES), FEA_COUNT_WITH_TONGUE), FEA_NAMES
        )
        self._find_value_key = lru_cache(256)(lambda keys: next(filter(is_value, keys), ""))

    def iter_rows(self, node: Any, context: Row, section: str = "") -> Iterator[tuple[Row, bool]]:
        """Yield each record in `node` with its context, and whether it holds weights."""
        if type(node) is list and not self._is_vector(node):
            for child in node:
                yield from self.iter_rows(child, context, section)
            return
        node = node if type(node) is dict else {"weights" if type(node) is list else "value": node}
        if self._is_columnar(node):
            yield from self._iter_column_rows(node, context, section)
            return
        kinds = self._classify_children(node)
        frame_keys = [key for key in kinds if kinds[key] is _Kind.FRAME]
        nested = [key for key in kinds if kinds[key] is _Kind.COLLECTION] + (
            frame_keys if _are_keys(frame_keys) else []
        )
        row = dict(context)
        if not nested:
            self._flatten(node, "", row)
            yield row, bool(frame_keys) or self._has_values(node)
            return
        self._check_outer_weights(node, [key for key in frame_keys if key not in nested], nested)
        for key in (key for key in kinds if kinds[key] is _Kind.OTHER and _is_record_list(node[key])):
            self.skipped[f"records without weights in '{key}'"] += len(node[key])
        self._flatten({key: node[key] for key in node.keys() - nested}, "", row)
        row = {key: value for key, value in row.items() if self.is_row_text or not self._is_weight_column(key)}
        if section.lower() in _PARTICIPANT_LISTS and "id" in node:
            row.setdefault("participant", node["id"])
        for key in sorted(nested, key=dict(zip(node, range(len(node)), strict=True)).__getitem__):
            path = f"{row[SECTION_KEY]}.{key}" if SECTION_KEY in row else key
            yield from self.iter_rows(node[key], row | {SECTION_KEY: path} if len(nested) > 1 else row, key)

    def _classify(self, node: Any) -> _Kind:
        if type(node) is list:
            if self._is_vector(node):
                return _Kind.FRAME
            has_frames = _is_record_list(node) and any(self._classify(child) is not _Kind.OTHER for child in node)
            return _Kind.COLLECTION if has_frames else _Kind.OTHER
        if type(node) is not dict:
            return _Kind.OTHER
        if self._is_columnar(node):
            return _Kind.COLLECTION
        kinds = self._classify_children(node)
        frame_keys = [key for key in kinds if kinds[key] is _Kind.FRAME]
        if _Kind.COLLECTION in kinds.values() or _are_keys(frame_keys):
            return _Kind.COLLECTION
        return _Kind.FRAME if frame_keys or self._has_values(node) else _Kind.OTHER

    def _classify_children(self, node: dict[str, Any]) -> dict[str, _Kind]:
        children = {key: child for key, child in node.items() if type(child) in _CONTAINERS}
        for child in children.values():  # a list of names, as in a schema record, orders the lists of that length
            is_text = type(child) is list and all(type(name) is str for name in child)
            if is_text and sum(map(self.is_value, child)) > 2:
                self._vector_names[len(child)] = tuple(child)
        return {key: self._classify(child) for key, child in children.items()}

    def _has_values(self, node: dict[str, Any]) -> bool:
        if self.is_row_text:
            return any(type(value) is str and self.is_row_text(value) for value in node.values())
        return bool(self._find_value_key(tuple(node)))

    def _is_weight_column(self, key: str) -> bool:
        return key.rpartition(".")[2] in FEA_NAMES

    def _is_vector(self, node: list[Any]) -> bool:
        names = self._vector_names.get(len(node))
        if names is None or type(node[0]) in _CONTAINERS:
            return False
        return type(node[0]) is not str if names is FEA_NAMES else node[0] != names[0]

    def _is_columnar(self, node: dict[str, Any]) -> bool:
        """Whether each weight has a list of its values, or an object of them by row index, as pandas writes it."""
        column = node.get(self._find_value_key(tuple(node)))
        if type(column) is dict:
            return next(iter(column), "")[:1].isdigit()
        return type(column) is list and not _is_record_list(column)

    def _iter_column_rows(self, node: dict[str, Any], context: Row, section: str) -> Iterator[tuple[Row, bool]]:
        first_column = node[self._find_value_key(tuple(node))]
        columns = {key: value for key, value in node.items() if type(value) is type(first_column)}
        if uneven := [key for key in columns if len(columns[key]) != len(first_column) and self.is_value(key)]:
            raise UserError(f"{self.path} has columns of different lengths, such as {uneven[0]}. Write it again.")
        columns = {key: column for key, column in columns.items() if len(column) == len(first_column)}
        context = dict(context)
        self._flatten({key: node[key] for key in node.keys() - columns}, "", context)
        for values in pd.DataFrame(columns, dtype=object).to_numpy().tolist():
            yield from self.iter_rows(dict(zip(columns, values, strict=True)), context, section)

    def _check_outer_weights(self, node: dict[str, Any], frame_keys: list[str], nested: list[str]) -> None:
        """Weights beside the frames, such as a neutral face, are no frame. A bare list of numbers could be either."""
        for frame_key in (key for key in frame_keys if not self.is_row_text and len(node[key]) > 2):
            for key in nested:
                if type(node[key]) is list and type(node[key][0]) is list:
                    raise UserError(
                        f"{self.path} has lists of {len(node[key][0])} numbers in '{key}', beside the weights in "
                        f"'{frame_key}'. Either could be the frames: remove one."
                    )
            self.skipped[f"values beside the frames, in '{frame_key}'"] += 1

    def _flatten(self, node: dict[str, Any], prefix: str, row: Row) -> None:
        """Add the scalars of `node` to `row`. A list of 63 or 70 numbers is the Quest Pro's weights in API order."""
        for key, value in node.items():
            if type(value) is dict:
                self._flatten(value, f"{prefix}{key}.", row)
            elif type(value) is not list:
                row[prefix + key] = value
            elif self._is_vector(value):
                row.update(zip(_add_prefix(f"{prefix}{key}.", self._vector_names[len(value)]), value, strict=False))
            elif 0 < len(value) <= _MAX_FLATTENED_ITEMS:
                self._flatten({str(index): child for index, child in enumerate(value)}, f"{prefix}{key}.", row)
            else:
                row[prefix + key] = f"a list of {len(value)} values" if value else None


@lru_cache(64)
def _add_prefix(prefix: str, names: tuple[str, ...]) -> list[str]:
    return [prefix + name for name in names]


def _is_record_list(node: Any) -> bool:
    return type(node) is list and any(type(child) in _CONTAINERS for child in node[:8])


def _are_keys(frame_keys: list[str]) -> bool:
    """Whether the children that hold weights are frames by time, index or name, and not parts of one frame."""
    return len(frame_keys) > _MAX_WEIGHT_GROUPS or any(key[:1].isdigit() for key in frame_keys)
