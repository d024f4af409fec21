"""Loads the columns of a log that its layout uses, chunk by chunk."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from lightning_fer.data.readers.columns import ColumnMapping
from lightning_fer.data.readers.raw_table import (
    RawTable,
    check_row_limit,
    create_empty_file_error,
    to_numbers,
    to_text,
)
from lightning_fer.data.tracking import compute_frame_signatures, find_lost_frames, parse_validity_flags


@dataclass
class LogCells:
    lines: np.ndarray  # the line number of each row
    fea: np.ndarray  # [rows, features] float32
    lost: np.ndarray  # by the weights alone
    signatures: np.ndarray
    text: dict[Any, np.ndarray]  # by column index
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, sheet: RawTable, layout: ColumnMapping, kept: Sequence[int]) -> "LogCells":
        roles = {source.column: role for role, sources in layout.sources.items() for source in sources}
        text_columns: list[Any] = list(dict.fromkeys([*roles, *kept]))
        check_row_limit(sheet.path, sheet.min_row_count)
        parts: list[dict[Any, np.ndarray]] = []
        row_count = 0
        for chunk in filter(len, sheet.iter_chunks(text_columns)):
            row_count += len(chunk)
            check_row_limit(sheet.path, row_count)
            for index in (index for index in roles if sheet.is_sparse and roles[index] == "valid"):
                flags = chunk[index].to_numpy(object)
                chunk[index] = np.where(flags != flags, True, flags)  # a row without the flag is not marked as lost
            parts.append(_parse_weights(chunk, layout) | {index: to_text(chunk[index]) for index in text_columns})
            last_rows = chunk[-50:]
        if not parts:
            raise create_empty_file_error(sheet.path)
        sheet.chunks.clear()
        arrays = {name: _concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
        notes = []
        if sheet.may_be_truncated and row_count > 1 and _is_last_row_truncated(last_rows, arrays, roles):
            arrays = {name: values[:-1] for name, values in arrays.items()}
            notes.append(f"{sheet.path} ends in the middle of a row, which is dropped.")
        lines, fea, lost, signatures = (arrays.pop(name) for name in ("lines", "fea", "lost", "signatures"))
        return cls(lines, fea, lost, signatures, arrays, notes)


def _parse_weights(chunk: pd.DataFrame, layout: ColumnMapping) -> dict[Any, np.ndarray]:
    weights = chunk.take(layout.weights, axis=1)
    if any(dtype.kind not in "fiu" for dtype in set(weights.dtypes)):
        weights = weights.apply(to_numbers)
    values = weights.to_numpy(np.float32)
    fea = np.zeros((len(chunk), len(layout.features)), np.float32)
    if layout.weights:
        present = [index for index, column in enumerate(layout.feature_indices) if column is not None]
        fea[:, present] = values[:, : len(present)]
    face = layout.select_face(values)
    is_lost = find_lost_frames(face) if layout.weights else np.zeros(len(chunk), bool)
    return {"lines": chunk.index.to_numpy(), "fea": fea, "lost": is_lost, "signatures": compute_frame_signatures(face)}


def _concatenate(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _is_last_row_truncated(rows: pd.DataFrame, arrays: dict[Any, np.ndarray], roles: dict[Any, str]) -> bool:
    """Whether the last row is incomplete. A missing final newline alone is common in complete files."""
    is_filled = rows.notna().to_numpy()
    last_column = int(np.flatnonzero(is_filled.any(0)).max(initial=0))
    role = roles.get(last_column)
    if not is_filled[-1, last_column] and (len(is_filled) == 1 or is_filled[-2, last_column]):
        return bool(role != "label" or not is_filled[-1, last_column - 1] or (arrays[last_column][:-1] != "").all())
    if not (np.isfinite(arrays["fea"][-1]).all() or arrays["lost"][-1]):
        return True
    if last_column not in arrays:
        return False
    *earlier, last = arrays[last_column]
    if role == "time":
        previous, current = to_numbers(pd.Series([earlier[-1], last], dtype=object))
        return current < previous or (current == np.inf and len(last) < len(earlier[-1]))
    is_prefix = last not in earlier and any(cell.startswith(last) for cell in set(earlier))
    is_invalid_flag = role == "valid" and bool(np.isnan(parse_validity_flags([last])[0]))
    return is_prefix or (last != earlier[-1] and earlier[-1].startswith(last)) or is_invalid_flag
