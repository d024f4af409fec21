"""Records a stream as a CSV log, and prompts the participant for each class in order."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_fer.errors import UserError
from lightning_fer.live.receivers import Frame
from lightning_fer.schema import FEA_NAMES, ROUND_COLUMN

ROUND_COUNT = 3  # one each for training, validation and test
_PREPARATION_FRACTION = 2 / 3  # time to change expression, as a fraction of `hold`


class PromptSchedule:
    """The prompt schedule. It advances only while the face is tracked, so that every class is recorded."""

    def __init__(self, classes: Sequence[str], hold: float) -> None:
        self.classes, self.hold = classes, hold
        self.round = 1
        self.label = self.request = ""  # `label` is empty between two expressions
        self._elapsed = 0.0
        self._previous_time: float | None = None  # None if the previous frame was not tracked

    def advance(self, time: float, is_tracked: bool) -> bool:
        """Returns whether there is more to record."""
        self._elapsed += time - self._previous_time if is_tracked and self._previous_time is not None else 0
        self._previous_time = time if is_tracked else None
        prompt_index, phase = divmod(self._elapsed / self.hold, 1 + _PREPARATION_FRACTION)
        completed_rounds, class_index = divmod(int(prompt_index), len(self.classes))
        if completed_rounds < ROUND_COUNT:
            name = self.classes[class_index]
            self.round = completed_rounds + 1
            self.label = name if phase >= _PREPARATION_FRACTION else ""
            self.request = f"Round {self.round} of {ROUND_COUNT}: {'hold' if self.label else 'now show'} {name}"
        return completed_rounds < ROUND_COUNT


class Recorder:
    """Writes line-buffered CSV, so that no row is lost if the process is killed."""

    def __init__(self, path: Path, participant: str | None, prompts: PromptSchedule | None) -> None:
        if path.suffix.lower() != ".csv":
            raise UserError(f"--out must be a .csv file, got {path}. Name it like recording.csv.")
        self.path, self.prompts, self.row_count = path, prompts, 0
        self._participant_column = {"participant": participant} if participant else {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("x", buffering=1, encoding="utf-8", newline="")
        except OSError as error:
            reason = "a recording is never replaced" if path.exists() else error.strerror
            raise UserError(f"Cannot write {path}: {reason}. Choose another --out.") from error
        self._writer = csv.writer(self._file, lineterminator="\n")

    def add(self, time: float, frame: Frame) -> None:
        metadata = {"time": f"{time:.6f}", **self._participant_column, "valid": str(frame is not None).lower()}
        metadata |= {ROUND_COLUMN: str(self.prompts.round), "label": self.prompts.label} if self.prompts else {}
        # Nine significant digits round-trip any float32.
        weights = [""] * len(FEA_NAMES) if frame is None else [f"{weight:.9g}" for weight in frame.tolist()]
        try:
            if not self.row_count:
                self._writer.writerow([*metadata, *FEA_NAMES])
            self._writer.writerow([*metadata.values(), *weights])
        except OSError as error:
            raise UserError(
                f"Cannot write {self.path}: {error.strerror}. Its first {self.row_count:,} rows are saved."
            ) from error
        self.row_count += 1

    def close(self) -> None:
        with suppress(OSError):  # `add` has already raised the write error
            self._file.close()
        if not self.row_count:
            self.path.unlink()
