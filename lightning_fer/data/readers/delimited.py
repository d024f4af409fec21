"""Delimited text, with any common separator, decimal commas, title lines, blank lines or a truncated last row."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fer.data.readers.raw_table import HEAD_ROWS, RawTable, UnrelatedFileError, find_header
from lightning_fer.errors import InputTooLargeError, UserError

MAX_BYTES = 8 * 2**30  # ten hours at 90 Hz are about 2 GiB
_SEPARATORS = ",;\t|"
_CHUNK_ROWS = 20_000
_HEADER_NAME_THRESHOLD = 30  # a line with more known column names ends the search for the header


@contextmanager
def wrap_read_errors(path: Path, max_bytes: int = MAX_BYTES) -> Iterator[None]:
    """Check the file size against `max_bytes`, and convert I/O, decoding and parser errors to UserError."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputTooLargeError(f"{path} is larger than {max_bytes / 2**30:g} GiB. Split it into several files.")
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise UserError(f"{path} is not a regular table ({str(error).strip()}). Fix that line.") from error


class TextFile(io.TextIOWrapper):
    """UTF-8 text file whose `read` strips the NUL bytes that a crashed writer leaves."""

    def __init__(self, path: Path, errors: str = "strict") -> None:
        super().__init__(path.open("rb"), encoding="utf-8-sig", errors=errors)
        self.last_character = "\n"

    def read(self, size: int | None = -1) -> str:
        while (raw := super().read(size)) and not raw.strip("\0"):
            pass
        text = raw.replace("\0", "")
        self.last_character = text[-1:] or self.last_character
        return text


def read_first_lines(path: Path) -> list[str]:
    """Invalid bytes are replaced, so that the header tells whether a file in another encoding is a log."""
    with wrap_read_errors(path), TextFile(path, "replace") as file:
        return [line.replace("\0", "") for line in islice(iter(lambda: file.readline(2**17), ""), HEAD_ROWS)]


@dataclass
class DelimitedTable(RawTable):
    separator: str = ","
    decimal: str = "."

    @classmethod
    def open(cls, path: Path, lines: list[str], is_known: Callable[[str], bool]) -> "DelimitedTable":
        """Detect the format from `lines`, the start of the file. Without a header, the first wide line is row 1."""
        if not any(line.strip() for line in lines):
            raise UnrelatedFileError(f"{path} is empty. Remove it, or record again.", "have no rows")
        splits: list[tuple[int, str, list[str]]] = []
        with wrap_read_errors(path):
            candidates = ((row, mark) for row, line in enumerate(lines) for mark in _SEPARATORS if mark in line)
            for line_index, separator in candidates:
                cells = [cell.strip() for cell in next(csv.reader([lines[line_index]], delimiter=separator))]
                splits.append((line_index, separator, cells))
                if (
                    len(splits) < 9
                    and len(cells) > _HEADER_NAME_THRESHOLD
                    and sum(map(is_known, cells)) > _HEADER_NAME_THRESHOLD
                ):
                    break
        if not splits:
            reason = "are not separated by commas, semicolons or tabs"
            raise UnrelatedFileError(f"{path} has no columns. Separate them by commas, semicolons or tabs.", reason)
        header = find_header([cells for _, _, cells in splits], is_known)
        if header is None:  # commas come last, because they may be decimal marks
            max_width = max(len(cells) for _, _, cells in splits)
            wide_splits = [split for split in splits if 2 * sum(map(bool, split[2])) >= max_width - 2] or splits
            line_index, separator, cells = min(wide_splits, key=lambda split: (split[1] == ",", split[0]))
        else:
            line_index, separator, cells = splits[header]
        skipped_lines = line_index + (header is not None)
        decimal = "," if separator != "," and re.search(r"\d,\d", "".join(lines[skipped_lines:])) else "."
        return cls(path, cells, header is not None, skipped_lines, separator=separator, decimal=decimal)

    def iter_chunks(self, text: Collection[int]) -> Iterator[pd.DataFrame]:
        width = len(self.cells)
        with wrap_read_errors(self.path), TextFile(self.path) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.ParserWarning)  # rows with extra values are rejected below
            reader: Any = pd.read_csv(
                file,
                sep=self.separator,
                decimal=self.decimal,
                header=None,
                names=range(width + 1),
                index_col=False,
                skiprows=self.skipped_lines,
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                # With `dtype` instead of `converters`, a short file takes twice as long.
                converters=dict.fromkeys(text, lambda cell: cell or None),
                chunksize=_CHUNK_ROWS,
                low_memory=False,
            )
            for chunk in reader:
                chunk.index += self.skipped_lines + 1
                if chunk[width].notna().any():
                    raise UserError(
                        f"{self.path}, line {chunk[width].first_valid_index()}: more values than the {width} "
                        "columns. If the numbers have decimal commas, separate the columns by semicolons."
                    )
                yield self._drop_non_data_rows(chunk)
                if len(chunk) < _CHUNK_ROWS:
                    break
            self.may_be_truncated = file.last_character not in "\r\n"

    def _drop_non_data_rows(self, chunk: pd.DataFrame) -> pd.DataFrame:
        """Drop empty rows, and headers that a logger repeats when it restarts."""
        first_column = chunk[0]
        if self.has_header and first_column.dtype.kind not in "fiu":
            is_header = first_column.to_numpy(object) == self.cells[0]
            chunk = (
                chunk[~(is_header & (chunk[1].astype(str).str.strip() == self.cells[1]))] if is_header.any() else chunk
            )
        return chunk.dropna(how="all") if first_column.hasnans else chunk
