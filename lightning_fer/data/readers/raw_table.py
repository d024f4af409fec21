"""The common interface of all table formats: named columns, read in chunks."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_fer.errors import InputTooLargeError, UserError
from lightning_fer.utils.text import MISSING_VALUES, get_column_key

HEAD_ROWS = 200  # leading rows that are searched for a header
MAX_FRAMES = 3_500_000  # in one file. Ten hours at 90 Hz are 3.24 million
_MISSING_SPELLINGS = frozenset(filter(None, MISSING_VALUES))
IsName = Callable[[str], bool]


class UnrelatedFileError(UserError):
    """The file holds no face data. In a directory, it is skipped for its `reason`."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def create_empty_file_error(path: Path) -> UnrelatedFileError:
    return UnrelatedFileError(f"{path} has no rows. Remove it, or record again.", "have no rows")


def check_row_limit(path: Path, row_count: float, limit: int = MAX_FRAMES) -> None:
    if row_count > limit:
        raise InputTooLargeError(f"{path} has more than {limit:,} rows. Split it into several files.")


@dataclass
class RawTable:
    path: Path
    cells: list[str]  # of the header, or else of the first row
    has_header: bool = True
    skipped_lines: int = 0  # lines before the first row
    may_be_truncated: bool = False  # the last row may be truncated
    chunks: list[pd.DataFrame] = field(default_factory=list)  # of a format that is loaded at once. May lack columns
    is_sparse: bool = False  # NaN marks a column that the row's sheet or object lacks, and None an empty cell
    min_row_count: float = 0  # estimated from the file size, before the rows are read
    section_index: int | None = None  # the column that names each row's list or sheet, if the file has several
    time_index: int | None = None  # the column that the format declares as the time in seconds
    sampling_rate: float | None = None  # in Hz, if the format declares one instead
    notes: list[str] = field(default_factory=list)  # what the file holds besides these rows

    @classmethod
    def from_frame(cls, path: Path, table: pd.DataFrame, **details: Any) -> "RawTable":
        rows = table.set_axis(range(table.shape[1]), axis=1)
        return cls(path, [str(name).strip() for name in table], chunks=[rows], **details)

    def iter_chunks(self, text: Collection[int]) -> Iterator[pd.DataFrame]:
        """Yield rows indexed by line number, with positional columns. Columns in `text` are not parsed as numbers."""
        for chunk in self.chunks:
            yield chunk.reindex(columns=range(len(self.cells)))

    def find(self, *names: str) -> int | None:
        """Return the column index of the first of `names` in the header. An exact match beats a normalized one."""
        keys = list(map(get_column_key, self.cells)) if self.has_header else []
        for name in names:
            name_key = get_column_key(name)
            if name_key in keys:
                matches = [index for index, key in enumerate(keys) if key == name_key]
                matches = [index for index in matches if self.cells[index] == name] or matches
                if len(matches) > 1:
                    raise UserError(f"{self.path} has two columns named {name}. Remove or rename one.")
                return matches[0]
        return None

    def as_text(self) -> pd.DataFrame:
        """Load the whole table as strings, with named columns. For small tables."""
        rows = pd.concat(self.iter_chunks(range(len(self.cells))))
        return pd.DataFrame({name: to_text(rows[index]) for index, name in enumerate(self.cells) if name}, rows.index)


def create_chunk(cells: pd.DataFrame, value_columns: list[int]) -> pd.DataFrame:
    """Convert the `value_columns` of object `cells` to float32, which takes an eighth of the memory."""
    try:
        values = cells[value_columns].to_numpy().astype(np.float32)
    except (OverflowError, TypeError, ValueError):  # the log's validation reports the cell
        return cells
    others = cells.drop(columns=value_columns).copy()  # a view would keep all of the cells in memory
    return pd.concat([others, pd.DataFrame(values, cells.index, value_columns)], axis=1)


def to_text(cells: pd.Series) -> np.ndarray:
    codes, unique_values = pd.factorize(cells.to_numpy(object))  # an empty cell gets the code -1
    return np.array([*map(str.strip, map(str, unique_values)), ""], object)[codes]


def clear_missing_values(text: np.ndarray) -> np.ndarray:
    """Replace each of MISSING_VALUES with an empty string."""
    spellings = _MISSING_SPELLINGS.intersection(text)
    return np.where(np.isin(text, list(spellings)), "", text) if spellings else text


def to_numbers(cells: pd.Series) -> pd.Series:
    """Convert to numbers, with NaN for a missing value and inf for a non-numeric one."""
    if cells.dtype.kind in "fiu":
        return cells
    text = pd.Series(to_text(cells), cells.index, str)
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
    return numbers.mask(numbers.isna() & ~text.isin(MISSING_VALUES), np.inf)


def find_header(rows: list[list[str]], is_known: IsName) -> int | None:
    """Return the index of the row with the most known names, or else of the first widest row if it is all text."""
    known_counts = [sum(is_known(cell) for cell in cells if cell[:1].isalpha() or cell[:1] in "#_") for cells in rows]
    if max(known_counts) > 1:
        return known_counts.index(max(known_counts))
    widths = [sum(map(bool, cells)) for cells in rows]
    first = widths.index(max(widths))
    return first if all(cell[:1].isalpha() for cell in rows[first] if cell) else None
