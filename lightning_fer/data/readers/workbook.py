"""Excel workbooks (.xlsx), read row by row."""

import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fer.data.readers.delimited import wrap_read_errors
from lightning_fer.data.readers.raw_table import (
    HEAD_ROWS,
    IsName,
    RawTable,
    create_chunk,
    create_empty_file_error,
    find_header,
)
from lightning_fer.errors import InputTooLargeError, UserError
from lightning_fer.utils.text import format_truncated_list, get_column_key

MAX_BYTES = 2**28  # about an hour at 90 Hz
_MAX_UNPACKED_BYTES = 2**31
_MAX_COLUMNS = 2_000  # a cell further right is a stray one
_CHUNK_ROWS = 2_000
_SECTION_NAME = "sheet"
_Rows = Iterator[tuple[int, tuple[Any, ...]]]  # row number and cells


def open_workbook(path: Path, is_known: IsName, is_value: IsName | None) -> RawTable:
    """Return the rows of all sheets that have a column for which `is_value` holds, or else the most known columns."""
    import openpyxl

    with wrap_read_errors(path, MAX_BYTES), warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                    raise InputTooLargeError(f"{path} unpacks to over 2 GiB. Save it as CSV.")
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
                return _read_sheets(path, workbook.worksheets, is_known, is_value)
        except UserError:
            raise
        except Exception as error:  # a damaged file can fail in any way
            raise UserError(f"{path} is not a readable workbook ({error}). Save it again, as .xlsx or CSV.") from error


def _read_sheets(path: Path, worksheets: list[Any], is_known: IsName, is_value: IsName | None) -> RawTable:
    sheets = {sheet.title: opened for sheet in worksheets if (opened := _open_sheet(path, sheet, is_known))}
    if not sheets:
        raise create_empty_file_error(path)
    known_counts = {name: sum(map(is_known, header.cells)) for name, (header, _) in sheets.items()}
    names = [name for name in sheets if is_value and sum(map(is_value, sheets[name][0].cells)) > 2]
    if not names:
        widths = {name: 0 if known_counts[name] else len(header.cells) for name, (header, _) in sheets.items()}
        best = max((known_counts[name], widths[name]) for name in sheets)
        names = [name for name in sheets if (known_counts[name], widths[name]) == best]
    first = sheets[names[0]][0]
    table = RawTable(path, [], first.has_header, first.skipped_lines, is_sparse=True)
    indices: dict[tuple[str, int], int] = {}  # column key and its occurrence in a sheet → column index
    chunks_by_sheet = {}
    for name in names:
        header, rows = sheets[name]
        columns = _align_columns(header, table, indices)
        weights = [column for column in columns if is_value and is_value(table.cells[column])]
        chunks_by_sheet[name] = [create_chunk(chunk, weights) for chunk in _iter_chunks(rows, columns)]
    if len(names) > 1:
        table.section_index = len(table.cells)
        table.cells.append(_SECTION_NAME)
    for name, chunks in chunks_by_sheet.items():
        for chunk in chunks:
            chunk[len(indices)] = name
            table.chunks.append(chunk)
    if skipped := [name for name in sheets if name not in names]:
        table.notes.append(f"{path}: skipped the sheets {format_truncated_list(skipped)}, which hold other columns.")
    if not table.chunks:
        raise create_empty_file_error(path)
    return table


def _open_sheet(path: Path, sheet: Any, is_known: IsName) -> tuple[RawTable, _Rows] | None:
    """Return the header, and the rows from its first column on. None for an empty sheet."""
    sheet.reset_dimensions()  # or one stray cell makes every row as wide as the sheet
    rows = ((number, cells[:_MAX_COLUMNS]) for number, cells in enumerate(sheet.iter_rows(values_only=True), 1))
    filled_rows = (row for row in rows if any(map(_to_cell_text, row[1])))
    head = list(islice(filled_rows, HEAD_ROWS))
    if not head:
        return None
    texts = [list(map(_to_cell_text, cells)) for _, cells in head]
    header = find_header(texts, is_known)
    names = texts[header or 0]
    filled = [index for index, name in enumerate(names) if name]
    columns = slice(filled[0], filled[-1] + 1 if header is not None else max(map(len, texts)))
    body = chain(head[0 if header is None else header + 1 :], filled_rows)
    cells = (names + [""] * columns.stop)[columns]
    return (
        RawTable(path, cells, header is not None, head[header or 0][0]),
        ((number, row[columns]) for number, row in body if any(map(_to_cell_text, row[columns]))),
    )


def _align_columns(header: RawTable, table: RawTable, indices: dict[tuple[str, int], int]) -> list[int]:
    """Return the index in `table` of each column of a sheet, and add the columns that earlier sheets lack."""
    occurrences: Counter[str] = Counter()
    columns = []
    for cell in header.cells:
        key = get_column_key(cell) if header.has_header else ""
        occurrences[key] += 1
        columns.append(indices.setdefault((key, occurrences[key]), len(indices)))
        if len(indices) > len(table.cells):
            table.cells.append(cell)
    return columns


def _iter_chunks(rows: _Rows, columns: list[int]) -> Iterator[pd.DataFrame]:
    while block := dict(islice(rows, _CHUNK_ROWS)):
        cells = [(*row, *[None] * (len(columns) - len(row))) for row in block.values()]
        yield pd.DataFrame(cells, list(block), columns, dtype=object)


def _to_cell_text(value: Any) -> str:
    return "" if value is None else str(value).strip()
