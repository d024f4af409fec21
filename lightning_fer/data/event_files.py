"""Finds each log's events table. A table belongs to the log whose name it has."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from lightning_fer.data.paths import iter_name_keys
from lightning_fer.errors import UserError
from lightning_fer.utils.text import get_participant_key


class EventFiles:
    """The tables that --data.events matches. Its * stands for a log's name."""

    def __init__(self, pattern: str, root: Path) -> None:
        self.pattern = Path(pattern).expanduser()
        self._is_single = "*" not in str(self.pattern)
        self._is_beside_log = not self._is_single and len(self.pattern.parts) == 1
        self._root = root if root.is_dir() else root.parent
        self._index_tables = cache(self._index_tables)  # type: ignore[method-assign]

    def __contains__(self, file: Path) -> bool:
        if self._is_single:
            return file.name == self.pattern.name and self.pattern.exists() and file.samefile(self.pattern)
        tables = self._index_tables(file.parent if self._is_beside_log else None).get(self._get_name(file), ())
        return any(map(file.samefile, tables))

    def group_logs(self, participants_by_log: Mapping[str, list[str]]) -> dict[Path, list[str]]:
        """Map each events table to its logs."""
        if self._is_single:
            return {self.pattern: list(participants_by_log)}
        logs_by_table: dict[Path, list[str]] = {}
        for log, participants in participants_by_log.items():
            logs_by_table.setdefault(self._find_table(Path(log), participants), []).append(log)
        return logs_by_table

    def _find_table(self, log: Path, participants: list[str]) -> Path:
        tables_by_name = self._index_tables(log.parent if self._is_beside_log else None)
        # Its name without the last parts, as BIDS inherits; its only participant; or a table that has no name.
        participant_keys = map(get_participant_key, participants if len(participants) == 1 else ())
        for name in (*iter_name_keys(log.stem), *participant_keys, ""):
            tables = tables_by_name.get(name, [])
            if not self._is_beside_log and (len(tables) > 1 or not name):
                tables = [table for table in tables if table.parent.samefile(log.parent)] or (tables if name else [])
            if len(tables) > 1:
                raise UserError(f"{log} has two events tables, {tables[0]} and {tables[1]}. Narrow --data.events.")
            if tables:
                return tables[0]
        expected = self.pattern.with_name(self.pattern.name.replace("*", log.stem, 1))
        location = log.with_name(expected.name) if self._is_beside_log else expected
        raise UserError(f"{log} has no events table. Add {location}, or exclude the log with --data.pattern.")

    def _index_tables(self, directory: Path | None) -> dict[str, list[Path]]:
        """A pattern with directories starts from the working directory, or else from --data.root."""
        anchor = self.pattern.anchor
        bases = [directory] if directory else [Path(anchor)] if anchor else [Path(), self._root]
        relative_pattern = str(self.pattern.relative_to(anchor))
        tables: dict[str, list[Path]] = {}
        for table in next(filter(None, (sorted(base.glob(relative_pattern)) for base in bases)), ()):
            tables.setdefault(self._get_name(table), []).append(table)
        return tables

    def _get_name(self, table: Path) -> str:
        """The part of the file name that the wildcards match, as a key."""
        prefix, *_, suffix = [*self.pattern.name.split("*"), ""][: max(2, self.pattern.name.count("*") + 1)]
        name = table.name.removeprefix(prefix).removesuffix(suffix) if suffix else table.stem.removeprefix(prefix)
        return get_participant_key(name.strip("_-. ")) if "*" in self.pattern.name else ""
