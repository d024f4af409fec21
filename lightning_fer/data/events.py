"""Event tables: match events to recordings, and label the frames that they cover."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_fer.data.config import Columns, DataConfig
from lightning_fer.data.event_files import EventFiles
from lightning_fer.data.readers.columns import DEFAULT_COLUMN_NAMES
from lightning_fer.data.readers.formats import open_table
from lightning_fer.data.readers.raw_table import clear_missing_values
from lightning_fer.data.resolver import Agreement, Source, list_column_sources
from lightning_fer.data.samples import Samples
from lightning_fer.data.sequences import MAX_GAP_S
from lightning_fer.data.timestamps import TimeParser, parse_floats
from lightning_fer.errors import UserError
from lightning_fer.utils.text import (
    canonicalize_values,
    format_truncated_list,
    get_column_key,
    get_participant_key,
    normalize_class_name,
)

_ROLE_NAMES = {
    "onset": ("onset", "start", "start_time", "onset_time"),
    "duration": ("duration",),
    "offset": ("offset", "end", "stop", "end_time", "offset_time"),
    "file": ("file", "recording", "clip", "file_name"),
    "label": DEFAULT_COLUMN_NAMES["label"],
    "participant": DEFAULT_COLUMN_NAMES["participant"],
    "trial_type": ("trial_type",),  # BIDS's name for a condition, which is the label if there is no other
}
_TOLERANCE_S = 1e-6  # for floating-point error: 0.1 + 0.2 must not exceed 0.3
_MAX_UNCOVERED_S = 1.0  # an event may exceed its recording by this much, or by half of its duration
_Key = tuple[str, str]  # a recording's file and participant


@dataclass(frozen=True)
class Event:
    cells: dict[str, str]  # the cells of its row, by column
    location: str  # file and line in the events table
    label: str
    file: str  # its recording
    participant: str
    start: float = np.nan  # seconds, inclusive. NaN if it covers the whole recording
    end: float = np.nan  # seconds, exclusive


class FrameIndex:
    """The times of one recording, sorted once, so that finding an event's frames does not scan them all."""

    def __init__(self, seconds: np.ndarray) -> None:
        self._order = np.argsort(seconds, kind="stable")
        self._sorted = seconds[self._order]
        self._seconds = seconds
        timed = np.flatnonzero(~np.isnan(seconds))
        self._restarts = timed[1:][np.diff(seconds[timed]) < -MAX_GAP_S]
        self.first, self.last = self._sorted[0], self._sorted[len(timed) - 1]

    def find_frames(self, event: Event) -> np.ndarray:
        """Return the indices of the frames that `event` covers, in ascending order."""
        if np.isnan(event.start):
            return np.arange(len(self._order))
        start, end = self._sorted.searchsorted([event.start - _TOLERANCE_S, event.end - _TOLERANCE_S])
        return np.sort(self._order[start:end])

    def describe_restart(self, frames: np.ndarray) -> str:
        """Return the time ranges before and after a restart of the time between `frames`, or an empty string."""
        first, last = self._restarts.searchsorted(frames[[0, -1]], "right") if len(frames) else (0, 0)
        if first == last:
            return ""
        parts = np.split(self._seconds, self._restarts)
        return " and again ".join(
            f"from {np.nanmin(parts[i]):.3f} to {np.nanmax(parts[i]):.3f} s" for i in (first, last)
        )


def apply_events(samples: Samples, source: DataConfig, strict: bool = True) -> Samples:
    """Label `samples` from `source.events`. If `strict`, a typed label column must be in the logs or in the events."""
    table = samples.table
    recordings: dict = table.groupby(["file", "participant"], sort=False).indices
    seconds = table["time"].to_numpy()
    indices = {key: FrameIndex(seconds[rows]) for key, rows in recordings.items()}
    participants_by_log: dict[str, list[str]] = {}
    for file, participant in recordings:
        participants_by_log.setdefault(file, []).append(participant)
    event_files = EventFiles(source.events or "", Path(source.root).expanduser())
    optional_roles = ("participant",) if strict and not (table["label"] != "").any() else ("participant", "label")
    agreement = Agreement()
    events: list[Event] = []
    for path, files in event_files.group_logs(participants_by_log).items():
        table_indices = {(file, name): indices[file, name] for file in files for name in participants_by_log[file]}
        events += _EventTable(path, source, optional_roles, agreement, samples).match_events(table_indices)
    samples.problems.extend(agreement.find_conflicts())
    if files_without_events := sorted(participants_by_log.keys() - {event.file for event in events}):
        samples.notes.append(f"No event is in {format_truncated_list(files_without_events, 5)}.")

    labels = table["label"].to_numpy(object, copy=True)
    participants = table["participant"].to_numpy(object, copy=True)
    event_indices = np.full(len(table), -1)  # of the event that labels each frame
    for event_index, event in enumerate(events):
        key = (event.file, event.participant) if (event.file, event.participant) in indices else (event.file, "")
        rows = recordings[key][indices[key].find_frames(event)]
        participants[rows] = event.participant
        if event.label:
            conflicts = rows[(labels[rows] != "") & (labels[rows] != event.label)]
            if conflicts.size:
                earlier_index = event_indices[conflicts[0]]
                label_source = events[earlier_index].location if earlier_index >= 0 else "the log's label column"
                samples.problems.append(
                    f"{event.file}: the frame at {seconds[conflicts[0]]:.3f} s is {event.label} by {event.location}, "
                    f"and {labels[conflicts[0]]} by {label_source}. Give each frame one label."
                )
            labels[rows] = event.label
            event_indices[rows] = event_index
    samples.events.extend(events)
    return samples.assign_columns(label=labels, participant=participants, event=event_indices)


class _EventTable:
    """Adds its problems, notes and decisions to `samples`."""

    def __init__(
        self, path: Path, source: DataConfig, optional_roles: tuple[str, ...], agreement: Agreement, samples: Samples
    ) -> None:
        known = {get_column_key(name) for names in _ROLE_NAMES.values() for name in names}
        sheet = open_table(path, lambda cell: get_column_key(cell) in known)
        columns = Columns(label=source.columns.label, participant=source.columns.participant)
        sources = list_column_sources(sheet, replace(source, columns=columns), _ROLE_NAMES, optional_roles)
        sources["label"] = sources["label"] or sources["trial_type"]
        has_times = [bool(sources["onset"]), bool(sources["duration"] or sources["offset"])]
        if not all(has_times) and (any(has_times) or not sources["file"]):
            raise UserError(
                f"{path} is not an events table. Add the columns onset, and duration or offset. "
                "To label whole recordings, give it only the columns file and label."
            )
        self.path, self.samples, self.rows = path, samples, sheet.as_text()
        self.cells: dict[str, np.ndarray] = {}
        samples.notes.extend(sheet.notes)
        for role in (role for role in sources if sources[role]):
            values = {candidate: self._get_column(sheet.cells[candidate.column or 0]) for candidate in sources[role]}
            best = agreement.choose(role, values, path) if role in ("label", "participant") else None
            self.cells[role] = values[best or sources[role][0]]
            if best and role == "label":
                samples.decisions[role, str(Source(best.rank, f"{best.name} of the events"))] += 1

    def match_events(self, recordings: Mapping[_Key, FrameIndex]) -> list[Event]:
        """Assign each row to one of `recordings`."""
        is_timed = "onset" in self.cells
        if is_timed and (untimed := [file for file, _ in recordings if file not in self.samples.time_parsers]):
            raise UserError(f"{untimed[0]} has no time column, which events need. Name it in --data.columns.time.")
        self._validate_recording_columns(recordings)
        rows_by_recording, unmatched_names = self._group_rows(recordings)
        candidates: dict[int, list[Event]] = {}  # by row
        records = self.rows.to_dict("records")
        names = canonicalize_values(
            [self._get_cell("participant", row) for row in range(len(records))],
            get_participant_key,
            {participant for _, participant in recordings},
        )
        for (file, participant), rows in rows_by_recording.items():
            intervals = self._parse_intervals(rows, self.samples.time_parsers[file]) if is_timed else [()] * len(rows)
            for row, interval in zip(rows, intervals, strict=True):
                location = f"{self.path}, line {self.rows.index[row]}"
                label = normalize_class_name(self._get_cell("label", row))
                name = participant or ("" if is_timed else names[row])
                candidates.setdefault(row, []).append(Event(records[row], location, label, file, name, *interval))  # type: ignore[arg-type]
        if unmatched_names:
            listed = format_truncated_list(sorted(unmatched_names), 5)
            self.samples.notes.append(f"{self.path} also has events of {listed}, who are not in the data.")
        problem_count = len(self.samples.problems)
        if is_timed:
            events = self._select_timed_events(candidates, recordings)
            covers_frames = any(len(recordings[event.file, event.participant].find_frames(event)) for event in events)
        else:
            events = self._select_whole_events(candidates)
            covers_frames = bool(events)
        if not covers_frames and len(self.samples.problems) == problem_count:
            self.samples.problems.append(
                f"No event of {self.path} covers a frame. Use the log's participants and time base."
            )
        return events

    def _get_column(self, name: str) -> np.ndarray:
        return clear_missing_values(self.rows[name].to_numpy(object))

    def _get_cell(self, role: str, row: int) -> str:
        return self.cells[role][row] if role in self.cells else ""

    def _validate_recording_columns(self, recordings: Mapping[_Key, FrameIndex]) -> None:
        if len(recordings) > 1 and not self.cells.keys() & {"participant", "file"}:
            raise UserError(
                f"{self.path} does not say which of {len(recordings)} recordings its events are in. Add a participant "
                "column, or give each log its own table, as in --data.events '*_events.tsv'."
            )
        is_ambiguous = len(recordings) > 1 or len(set(self.cells.get("participant", ()))) > 1
        anonymous = [file for file, participant in recordings if not participant]
        if is_ambiguous and "file" not in self.cells and anonymous:
            raise UserError(f"{self.path} needs participant IDs, but {anonymous[0]} has none. Pass --data.pattern.")

    def _group_rows(self, recordings: Mapping[_Key, FrameIndex]) -> tuple[dict[_Key, list[int]], set[str]]:
        """Return the rows that name each recording, by its participant and the end of its path, and unknown names."""
        by_name: dict[tuple[str, str | None], list[_Key]] = {}  # None stands for any participant
        for key in recordings:
            parts = Path(key[0]).as_posix().split("/")
            paths = ["/".join(parts[start:]) for start in range(len(parts))]
            for name in {"", *paths, *(path.rpartition(".")[0] for path in paths)}:
                by_name.setdefault((name, get_participant_key(key[1])), []).append(key)
                by_name.setdefault((name, None), []).append(key)
        rows_by_recording: dict[_Key, list[int]] = {}
        unmatched_names = set()
        for row in range(len(self.rows)):
            file, participant = self._get_cell("file", row).replace("\\", "/"), self._get_cell("participant", row)
            participant_keys = (get_participant_key(participant), "") if participant else (None,)
            keys = [key for participant_key in participant_keys for key in by_name.get((file, participant_key), ())]
            for key in keys:
                rows_by_recording.setdefault(key, []).append(row)
            if not keys:
                unmatched_names.add(participant or file)
        return rows_by_recording, unmatched_names

    def _parse_intervals(self, rows: list[int], time_parser: TimeParser) -> np.ndarray:
        """Return [rows, 2] in seconds. If the log has dates, a number is seconds from its first row."""

        def read(role: str) -> np.ndarray:
            cells = self.cells[role][rows]
            if time_parser.is_numeric:
                return time_parser.read(cells)
            numbers = parse_floats(cells)
            return np.where(np.isnan(numbers), time_parser.read(np.where(np.isnan(numbers), cells, "")), numbers)

        start = read("onset")
        if "duration" not in self.cells:
            return np.column_stack([start, read("offset")])
        durations = self.cells["duration"][rows]
        return np.column_stack(
            [start, start + parse_floats(np.where(durations == "", "0", durations)) * time_parser.unit]
        )

    def _select_whole_events(self, candidates: dict[int, list[Event]]) -> list[Event]:
        events: dict[_Key, Event] = {}
        for event, *others in (candidates[row] for row in sorted(candidates)):
            if others and others[0].file != event.file:
                problem = f"matches both {event.file} and {others[0].file}. Add its directory to the name"
            elif (earlier := events.setdefault((event.file, event.participant), event)) is not event:
                problem = f"repeats the recording of {earlier.location}. Keep one row, or add onsets and durations"
            else:
                events |= {(other.file, other.participant): other for other in others}
                continue
            self.samples.problems.append(f"{event.location} {problem}.")
        return list(events.values())

    def _select_timed_events(
        self, candidates: dict[int, list[Event]], indices: Mapping[_Key, FrameIndex]
    ) -> list[Event]:
        events, skipped_lines = [], []
        for row in sorted(candidates):
            spans = [(event, indices[event.file, event.participant]) for event in candidates[row]]
            overlaps = [
                (event, index) for event, index in spans if event.end >= index.first and event.start <= index.last
            ]
            event, index = (overlaps or spans)[0]
            precedes_recording = not overlaps and event.start < 0 and event.end < index.first
            if precedes_recording or not self.cells["onset"][row]:  # BIDS allows both
                skipped_lines.append(self.rows.index[row])
            elif len(overlaps) > 1:
                files = f"{event.file} and {overlaps[1][0].file}"
                self.samples.problems.append(
                    f"{event.location} matches both {files}. Add a column 'file' with the log's name."
                )
            elif problem := _describe_misfit(event, index, bool(overlaps)):
                self.samples.problems.append(f"{event.location}: {problem}")
            else:
                events.append(event)
        if skipped_lines:
            self.samples.notes.append(
                f"{self.path}: skipped the events without an onset or before the recording, on lines "
                f"{format_truncated_list(skipped_lines, 5)}."
            )
        return events


def _describe_misfit(event: Event, index: FrameIndex, overlaps: bool) -> str:
    if not event.end >= event.start:
        return "expected an onset with a duration or a later offset. Correct the row."
    interval = f"the event from {event.start:.3f} to {event.end:.3f} s"
    uncovered_s = max(0, event.end - index.last) + max(0, index.first - max(event.start, 0))
    if not overlaps or uncovered_s > max(_MAX_UNCOVERED_S, (event.end - event.start) / 2):
        return (
            f"{interval} is {'mostly ' * overlaps}outside {event.file}, which runs from {index.first:.3f} to "
            f"{index.last:.3f} s. Use the log's time origin and unit."
        )
    if ranges := index.describe_restart(index.find_frames(event)):
        return (
            f"{interval} is ambiguous, because the time of {event.file} runs {ranges}. "
            "Save each part as its own log, or name a time that does not restart in --data.columns.time."
        )
    return ""
