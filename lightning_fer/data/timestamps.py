"""Convert a log's time column to seconds."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_fer.errors import UserError

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ticks": 1e-7, "ns": 1e-9, "days": 86_400.0, "min": 60.0}
# The frame rates of face trackers, then a wider range for slow loggers and streamers that repeat frames.
_RATE_RANGES_HZ = ((5, 200), (1.5, 360))
# The years 2001 to 2100: in Unix time, in .NET's and Windows' ticks, and in a spreadsheet's days.
_EPOCH_RANGES = [
    *((unit, 1e9 / UNITS[unit], 4.1e9 / UNITS[unit]) for unit in ("s", "ms", "us", "ns")),
    ("ticks", 6.31e17, 6.63e17),
    ("ticks", 1.26e17, 1.58e17),
    ("days", 36_900, 73_000),
]
_MAX_INTERVAL_S = 600  # with longer intervals, the magnitude of the values does not determine the unit
_MAX_RESOLUTION_S = 0.9  # a coarser time that several frames share cannot place them
_FRAME_RATES = (24, 25, 30, 48, 50, 60, 72, 90, 100, 120)
_TIME_OF_DAY = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)|(\d+):(\d+):(\d+)[:;](\d+(?:\.\d+)?)")


class NonIncreasingTimeError(UserError):
    """The message completes "the column ..."."""


class UnknownUnitError(UserError):
    pass


@dataclass(frozen=True)
class TimeParser:
    """`read` converts cells to seconds, or NaN if invalid. Numbers keep their origin; dates count from the first."""

    read: Callable[[np.ndarray], np.ndarray]
    unit: float = 1.0  # seconds per unit of a numeric value, such as an event's duration
    name: str = "s"  # of the unit or format
    rate: float = np.nan  # frames per second

    @property
    def is_numeric(self) -> bool:
        return self.name in UNITS

    @property
    def has_tracker_rate(self) -> bool:
        return _RATE_RANGES_HZ[-1][0] <= self.rate <= _RATE_RANGES_HZ[-1][1]

    @classmethod
    def from_cells(cls, cells: np.ndarray, participants: np.ndarray, unit_name: str | None = None) -> "TimeParser":
        """Detect the format, and any unit not given. Raise NonIncreasingTimeError unless the times increase."""
        is_filled = cells != ""
        values = parse_floats(cells)
        is_text = np.isnan(values[is_filled]).sum() * 2 > is_filled.sum()
        if is_text:
            text = cells[is_filled]
            is_time_of_day = _TIME_OF_DAY.fullmatch(text[0])
            read = _make_time_of_day_parser(text) if is_time_of_day else _make_date_parser(text)
            values = read(cells)
            if np.isnan(values[is_filled]).all():
                raise NonIncreasingTimeError(f"holds no numbers or dates, but '{text[0]}'")
        interval, repeats = _measure_intervals(values, participants)
        if is_text:
            parser = cls(read, name="time of day" if is_time_of_day else "date", rate=repeats / interval)
        else:
            finite = values[np.isfinite(values)]
            single_row_unit = next(iter(_find_epoch_units(finite)), "s") if np.isnan(interval) else None
            name = unit_name or single_row_unit or _infer_unit(finite, interval, repeats)
            if not name:
                raise UnknownUnitError(
                    f"cannot infer the unit of the time column (median interval {interval:g}). Set --data.time_unit to "
                    f"one of {', '.join(UNITS)}, or name another column in --data.columns.time."
                )
            unit, zero = UNITS[name], finite.min() if name == "days" else 0
            parser = cls(lambda cells: (parse_floats(cells) - zero) * unit, unit, name, repeats / (interval * unit))
        if repeats > 1.5 and repeats / parser.rate > _MAX_RESOLUTION_S:
            raise NonIncreasingTimeError(f"is too coarsely rounded, to {repeats / parser.rate:.3g} s")
        return parser


def _measure_intervals(values: np.ndarray, participants: np.ndarray) -> tuple[float, float]:
    """Return the median positive interval within a participant, and the frames per distinct time, or else NaN."""
    valid = np.flatnonzero(np.isfinite(values))
    codes = pd.factorize(participants[valid])[0]
    order = np.argsort(codes, kind="stable")
    intervals = np.diff(values[valid[order]])[np.diff(codes[order]) == 0]
    increase_count, decrease_count = (intervals > 0).sum(), (intervals < 0).sum()
    if decrease_count > max(1, increase_count / 2):  # the time may restart with each trial
        raise NonIncreasingTimeError(f"decreases in {decrease_count:,} of {len(intervals):,} rows")
    if not increase_count:
        if len(intervals) > 1:
            raise NonIncreasingTimeError("is constant")
        return np.nan, np.nan
    return float(np.median(intervals[intervals > 0])), (intervals >= 0).sum() / increase_count


def parse_floats(cells: np.ndarray) -> np.ndarray:
    """Convert to floats, with NaN for each cell that is not a finite number."""
    try:
        values = cells.astype(float)
    except ValueError:
        values = pd.to_numeric(pd.Series(cells, dtype=str).str.replace(",", "."), errors="coerce").to_numpy(float)
    return np.where(np.isfinite(values), values, np.nan)


def _find_epoch_units(values: np.ndarray) -> list[str]:
    middle = values[len(values) // 2] if len(values) else 0
    return [unit for unit, first, last in _EPOCH_RANGES if first < middle < last]


def _infer_unit(values: np.ndarray, interval: float, repeats: float) -> str | None:
    """Infer the unit from the frame rate and the magnitude of `values`. `repeats` is frames per distinct timestamp."""
    epoch_units = _find_epoch_units(values)
    if epoch_units and repeats > 1.5:  # the intervals of a rounded epoch timestamp can match any other unit
        return epoch_units[0]
    units = [unit for unit in UNITS if unit != "min" and (unit != "days" or unit in epoch_units)]
    for min_rate, max_rate in _RATE_RANGES_HZ:
        candidates = [unit for unit in units if min_rate <= repeats / (interval * UNITS[unit]) <= max_rate]
        for unit in epoch_units:
            if unit in candidates or (interval * UNITS[unit] < _MAX_INTERVAL_S and unit != "days"):
                return unit
        if candidates:
            return candidates[0] if len(candidates) == 1 else None
    return next(iter(epoch_units), None)


def _make_time_of_day_parser(cells: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """[h:]m:s.f, h:m:s:ms, or a timecode's h:m:s:frames."""

    def extract_fields(cells: np.ndarray) -> pd.DataFrame:
        return pd.Series(cells, dtype=str).str.replace(",", ".").str.extract(f"^(?:{_TIME_OF_DAY.pattern})$")

    groups = extract_fields(cells)
    last_field = groups[6].dropna()
    subdivisions = 1000  # of a second: milliseconds, or a timecode's frames
    highest = last_field.astype(float).max()
    if len(last_field) and highest < _FRAME_RATES[-1] and not last_field.str.fullmatch(r"\d{3}").all():
        has_wrapped = (last_field.astype(float).diff() < 0).any()  # else the highest frame has not been seen
        subdivisions = next(rate for rate in _FRAME_RATES if rate > highest and (has_wrapped or rate >= 60))

    def to_seconds(cells: np.ndarray) -> np.ndarray:
        fields = extract_fields(cells).astype(float)
        timecode = 3600 * fields[3] + 60 * fields[4] + fields[5] + fields[6] / subdivisions
        return (3600 * fields[0].fillna(0) + 60 * fields[1] + fields[2]).fillna(timecode).to_numpy()

    period = 3600 if groups[0].isna().all() and last_field.empty else 86_400
    start = to_seconds(cells[:1])[0]

    def read(cells: np.ndarray) -> np.ndarray:
        seconds = to_seconds(cells) - start
        valid = ~np.isnan(seconds)
        seconds[valid] = np.unwrap(np.r_[0, seconds[valid]], period=period)[1:]  # past midnight
        return seconds.round(9)

    return read


def _make_date_parser(cells: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Parse with the date format that gives the fewest failures, then the shortest span: 01/02 is ambiguous."""

    def parse(cells: np.ndarray, options: dict) -> pd.Series:
        text = pd.Series(cells, dtype=str).str.replace(r"[_ T](\d\d)-(\d\d)-(\d\d)", r" \1:\2:\3", regex=True)
        text = text.str.replace(r"(\d:\d\d:\d\d)[:,_-](\d{3,})$", r"\1.\2", regex=True)
        with warnings.catch_warnings(action="ignore"):  # pandas warns of each guess
            return pd.to_datetime(text, errors="coerce", utc=True, **options)

    def score_format(options: dict) -> tuple:
        dates = parse(cells[:: len(cells) // 1000 + 1], options)
        return dates.isna().sum(), dates.max() - dates.min()

    candidates: list[dict] = [{"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True}]
    options = min(candidates, key=score_format)
    start = parse(cells, options).min()
    return lambda cells: (parse(cells, options) - start).dt.total_seconds().to_numpy()
