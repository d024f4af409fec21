"""Long-format tables: one row per blendshape, with a name column and a value column."""

import numpy as np
import pandas as pd

from lightning_fer.data.readers.raw_table import IsName, RawTable, check_row_limit, to_numbers, to_text
from lightning_fer.data.timestamps import parse_floats
from lightning_fer.errors import UserError

MAX_ROWS = 20_000_000  # an hour at 90 Hz
_MAX_COLUMNS = 16
_MAX_NAMES = 500
_VALUE_COLUMN_NAMES = ("weight", "value", "score", "activation", "intensity")


def pivot_long_format(sheet: RawTable, is_weight: IsName, time_names: list[str]) -> RawTable:
    """Pivot a long-format table to one row per frame. Return any other table unchanged."""
    if len(sheet.cells) > _MAX_COLUMNS or not sheet.has_header or any(map(is_weight, sheet.cells)):
        return sheet
    columns = range(len(sheet.cells))
    first_rows = next(sheet.iter_chunks(columns), pd.DataFrame(columns=columns))[:200]
    name_index = next((index for index in columns if _names_weights(to_text(first_rows[index]), is_weight)), None)
    if name_index is None:
        return sheet
    value_index = sheet.find(*_VALUE_COLUMN_NAMES)
    if value_index is None:
        value_index = name_index + 1 if name_index + 1 in columns else name_index - 1
    if np.isfinite(to_numbers(first_rows[value_index])).mean() < 0.5:  # a list of the names, such as BIDS's channels
        return sheet
    lines, values, cells = _load_columns(sheet, value_index)
    codes, names = cells.pop(name_index)
    if len(names) > _MAX_NAMES:
        raise UserError(f"{sheet.path} names over {_MAX_NAMES} weights. Keep only the rows of the face.")
    frames = _number_frames_by_context(codes, [column for column, _ in cells.values()])
    if frames is None:
        time_codes, time_cells = cells.get(sheet.find(*time_names), (np.zeros_like(codes), np.array([""], object)))  # type: ignore[arg-type]
        frames = _number_frames_by_order(sheet, codes, time_codes, time_cells)
    frame_count = int(frames.max()) + 1
    if frame_count * len(names) > 4 * len(codes) + 10**6:
        raise UserError(f"{sheet.path}: most frames lack most of the weights. Write every weight for each frame.")
    weights = np.full((frame_count, len(names)), np.nan, np.float32)
    weights[frames, codes] = values
    starts = np.unique(frames, return_index=True)[1]
    context = {sheet.cells[index]: distinct[column[starts]] for index, (column, distinct) in cells.items()}
    table = pd.concat([pd.DataFrame(context, lines[starts]), pd.DataFrame(weights, lines[starts], names)], axis=1)
    sizes = np.bincount(frames)
    is_cut = np.zeros(frame_count, bool)
    is_cut[[0, -1]] = (sizes < np.median(sizes))[[0, -1]] if frame_count > 2 else (sizes < sizes.max())[[0, -1]]
    notes = [f"{sheet.path} starts or ends in the middle of a frame, which is dropped."] if is_cut.any() else []
    section_index = None if sheet.section_index is None else list(cells).index(sheet.section_index)
    details = {"skipped_lines": sheet.skipped_lines, "section_index": section_index, "notes": sheet.notes + notes}
    return RawTable.from_frame(sheet.path, table[~is_cut], may_be_truncated=sheet.may_be_truncated, **details)


def _names_weights(cells: np.ndarray, is_weight: IsName) -> bool:
    """A table that is sorted by name starts with one name only."""
    names = set(cells)
    return sum(map(is_weight, names)) >= max(1, min(3, len(names)))


def _load_columns(
    sheet: RawTable, value_index: int
) -> tuple[np.ndarray, np.ndarray, dict[int, tuple[np.ndarray, np.ndarray]]]:
    """Return the line numbers, the values, and each other column as codes and their distinct cells."""
    check_row_limit(sheet.path, sheet.min_row_count, MAX_ROWS)
    text_columns = [index for index in range(len(sheet.cells)) if index != value_index]
    parts: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {index: [] for index in text_columns}
    lines, values = [], []
    for chunk in sheet.iter_chunks(text_columns):
        lines.append(chunk.index.to_numpy(np.int32))
        check_row_limit(sheet.path, sum(map(len, lines)), MAX_ROWS)
        values.append(to_numbers(chunk[value_index]).to_numpy(np.float32))
        for index in text_columns:
            codes, distinct = pd.factorize(to_text(chunk[index]))
            parts[index].append((codes.astype(np.int32), distinct))
    cells = {}
    for index in text_columns:
        chunks = parts.pop(index)
        global_codes, distinct = pd.factorize(np.concatenate([distinct for _, distinct in chunks]))
        offsets = np.cumsum([0, *(len(distinct) for _, distinct in chunks)])
        local_codes = np.concatenate([codes + offset for (codes, _), offset in zip(chunks, offsets, strict=False)])
        cells[index] = global_codes.astype(np.int32)[local_codes], distinct
    return np.concatenate(lines), np.concatenate(values), cells


def _number_frames_by_context(codes: np.ndarray, context: list[np.ndarray]) -> np.ndarray | None:
    """Group the rows by their time and other columns, in any order. None if that does not give whole frames."""
    name_count, frame_count = int(codes.max()) + 1, int(np.bincount(codes).max())
    first_rows = np.unique(codes, return_index=True)[1]
    frames = np.zeros(len(codes), np.int64)
    for column in sorted(context, key=np.max, reverse=True):  # the time first, and further columns only if it repeats
        distinct_count = int(column.max()) + 1
        if distinct_count > frame_count + 1 or (column == column[first_rows][codes]).all():
            continue  # it describes each row, or each weight
        frames = pd.factorize(frames * distinct_count + column)[0]
        if frames.max() > frame_count:
            return None
        is_filled = np.zeros((frames.max() + 1, name_count), bool)
        is_filled[frames, codes] = True
        if is_filled.sum() == len(codes):
            return frames
    return None


def _number_frames_by_order(
    sheet: RawTable, codes: np.ndarray, time_codes: np.ndarray, time_cells: np.ndarray
) -> np.ndarray:
    """Without a time that is equal within a frame, a frame starts at the name before which time advances most."""
    if len(codes) < 2 or (codes[1:] == codes[:-1]).mean() > 0.5:  # sorted by name
        if len(set(np.bincount(codes))) > 1:
            raise UserError(f"{sheet.path} has more rows of some weights than of others. Give each frame its time.")
        return pd.Series(codes).groupby(codes).cumcount().to_numpy()
    times = parse_floats(time_cells)
    steps = np.diff(time_codes) != 0 if np.isnan(times).any() else np.abs(np.diff(times[time_codes]))
    mean_steps = pd.Series(steps).groupby(codes[1:]).mean()
    first_code = int(mean_steps.idxmax()) if mean_steps.max() > 1.5 * mean_steps.get(0, 0) else 0
    positions = (codes - first_code) % (codes.max() + 1)
    return np.r_[0, (positions[1:] <= positions[:-1]).cumsum()]
