"""Reader for a directory of table files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_fer.data.directories import is_synthetic
from lightning_fer.data.paths import get_relative_name, infer_participant
from lightning_fer.data.readers.raw_table import UnrelatedFileError
from lightning_fer.data.readers.rows import KEPT_PREFIX, LogReader, ParsedLog
from lightning_fer.data.samples import COLUMNS, Samples
from lightning_fer.errors import UserError
from lightning_fer.schema import FEA_NAMES
from lightning_fer.utils.text import format_truncated_list, get_column_key

_MAX_LISTED_RECORDINGS = 3  # more recordings are summarized in one note


def read_tables(
    files: Sequence[Path], root: Path, reader: LogReader, path_fields: Mapping[Path, Mapping[str, str]] = {}
) -> Samples:
    """Read `files` as samples. A file without face data is skipped, and any other unreadable one is a problem."""
    logs = []
    problems = []
    skipped = {}
    for file in files:
        name = get_relative_name(file, root).removesuffix(file.suffix)
        try:
            logs.append(reader.read(file, name, path_fields.get(file, {}), infer_participant(file, root), file == root))
        except UnrelatedFileError as error:
            skipped[file] = error
        except UserError as error:
            problems.append(str(error))
    if not logs:
        return Samples.of(pd.DataFrame(), np.zeros((0, 0)), problems=problems, skipped_files=skipped)
    problems += reader.agreement.find_conflicts()
    features = tuple(reader.features or FEA_NAMES)
    names = dict.fromkeys(name for log in logs for name in log.columns)
    table = pd.DataFrame({name: _concatenate_column(logs, name) for name in names}, copy=False)
    table["file"] = np.repeat(np.array([str(log.path) for log in logs], object), list(map(len, logs)))
    blocks = [log.fea if log.layout.weights else np.zeros((len(log), len(features)), np.float32) for log in logs]
    column_keys = set(map(get_column_key, names))
    if missing := [name for name in reader.keep if get_column_key(KEPT_PREFIX + name) not in column_keys]:
        problems.append(f"{root} has no column {format_truncated_list(missing)}. {reader.missing_keep_remedy}.")
    return Samples.of(
        table,
        blocks[0] if len(logs) == 1 else np.concatenate(blocks),
        features=features,
        origin="synthetic" if any(map(is_synthetic, {file.parent for file in files})) else "other",
        frames=any(log.is_recording for log in logs),
        time_parsers={str(log.path): log.time_parser for log in logs if log.time_parser},
        problems=problems + [problem for log in logs for problem in log.problems],
        skipped_files=skipped,
        decisions=Counter(decision for log in logs for decision in log.decisions.items()),
        notes=_truncate_notes([note for log in logs for note in log.notes]) + _describe_recordings(logs, root),
    )


def _concatenate_column(logs: list[ParsedLog], name: str) -> np.ndarray:
    default = COLUMNS.get(name, "")
    dtype = object if default == "" else None
    parts = [log.columns[name] if name in log.columns else np.full(len(log), default, dtype) for log in logs]
    return np.concatenate(parts)


def _truncate_notes(notes: list[str]) -> list[str]:
    return notes if len(notes) <= 5 else [*notes[:4], f"And {len(notes) - 4:,} more notes like these."]


def _describe_recordings(logs: list[ParsedLog], root: Path) -> list[str]:
    timings: dict[str, tuple[float, float]] = {}  # file name → duration in seconds and frame rate in Hz
    for log in logs:
        if log.time_parser:
            codes = pd.factorize(log.columns["participant"])[0]
            order = np.argsort(codes, kind="stable")
            steps = np.diff(log.columns["time"][order])[np.diff(codes[order]) == 0]
            if (duration := (steps := steps[steps >= 0]).sum()) > 0:
                timings[get_relative_name(log.path, root)] = duration, len(steps) / duration
    if len(timings) <= _MAX_LISTED_RECORDINGS:
        return [f"{name}: {_format_duration(seconds)} at {rate:.3g} Hz." for name, (seconds, rate) in timings.items()]
    seconds, rates = np.array(list(timings.values())).T
    rate_range = " to ".join(dict.fromkeys(f"{rate:.3g}" for rate in (rates.min(), rates.max())))
    return [f"{len(timings):,} recordings: {_format_duration(seconds.sum())} in all, at {rate_range} Hz."]


def _format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:,.1f} min"
