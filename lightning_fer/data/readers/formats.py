"""Open a table file with the reader for its format."""

from pathlib import Path

from lightning_fer.data.readers import bids
from lightning_fer.data.readers.delimited import DelimitedTable, read_first_lines
from lightning_fer.data.readers.game import GameLog, is_game_log
from lightning_fer.data.readers.raw_table import HEAD_ROWS, IsName, RawTable
from lightning_fer.data.readers.records import open_json
from lightning_fer.data.readers.workbook import open_workbook

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", *_JSON_SUFFIXES}


def open_table(
    path: Path,
    is_known: IsName,
    is_value: IsName | None = None,
    is_row_text: IsName | None = None,
    prompts_are_labels: bool = False,
) -> RawTable:
    """`is_known` recognizes column names, to locate the header row.

    In a log, `is_value` recognizes the names of weights, and `is_row_text` a cell that makes a row without them.
    """
    if path.suffix.lower() == ".xlsx":
        return open_workbook(path, is_known, is_value)
    lines = read_first_lines(path)
    if path.suffix.lower() in _JSON_SUFFIXES or "".join(lines[:1]).startswith('{"'):
        return open_json(path, is_known, is_value, is_row_text)
    if path.name.endswith(bids.SUFFIX):
        table = bids.open_motion(path)
    else:
        table = GameLog(path, prompts_are_labels) if is_game_log(lines) else DelimitedTable.open(path, lines, is_known)
    if len(lines) == HEAD_ROWS:  # later lines can be longer, by their timestamps or after lost tracking
        table.min_row_count = path.stat().st_size / max(map(len, lines[table.skipped_lines :] or lines)) / 1.1
    return table
