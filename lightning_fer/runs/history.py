"""A run's scores by epoch. Early stopping, the schedule and the best epoch follow from them, also after a resume."""

import math
from dataclasses import dataclass
from typing import Any, Literal

Row = dict[str, Any]  # epoch (from 0), phase (from 1), lr, and the logged scores
Mode = Literal["min", "max"]

_COLLAPSE_THRESHOLD = 0.05  # of validation accuracy


@dataclass(frozen=True)
class TrainingHistory:
    rows: tuple[Row, ...] = ()  # one for each validated epoch
    selection_metric: str = "val_accuracy"  # it selects the best epoch
    weights_epoch: int | None = None  # the epoch whose validation scores are those of the current weights
    selection_mode: Mode | None = None  # by default, only val_loss is minimized

    @property
    def validation_accuracy(self) -> float | None:
        return next((row["val_accuracy"] for row in reversed(self.rows) if row["epoch"] == self.weights_epoch), None)

    @property
    def final_row(self) -> Row:
        """That of the weights that training ends with: SWA's average, or else the best epoch."""
        return self.rows[-1] if self.rows[-1].get("averaged") else self.find_best_row()

    def get_selection_score(self, row: Row) -> float:
        """Higher is better. An epoch that has diverged is the worst."""
        score = row[self.selection_metric]
        if score is None or row.get("val_loss", 0) is None:
            return -math.inf
        is_minimized = self.selection_mode == "min" if self.selection_mode else self.selection_metric == "val_loss"
        return -score if is_minimized else score

    def find_best_row(self, phase: int | None = None) -> Row:
        """A tie goes to the later phase, and within a phase to the first epoch."""
        rows = (row for row in self.rows if phase in (None, row["phase"]))
        return max(rows, key=lambda row: (self.get_selection_score(row), row["phase"]))

    def find_phase_start_row(self) -> Row:
        """The epoch from which a new phase starts: the last phase's best, unless that phase has collapsed."""
        latest, best = self.find_best_row(self.rows[-1]["phase"]), self.find_best_row()
        return best if round(best["val_accuracy"] - latest["val_accuracy"], 9) > _COLLAPSE_THRESHOLD else latest

    def count_epochs_without_improvement(self, monitor: str, mode: Mode) -> int:
        values = [row[monitor] for row in self.rows]
        return len(values) - 1 - values.index(min(values) if mode == "min" else max(values))

    def to_dict(self) -> dict[str, Any]:
        selection = {"best_by": self.selection_metric, "best_mode": self.selection_mode}
        return {"history": list(self.rows), "epoch": self.weights_epoch} | selection

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "TrainingHistory":
        return cls(tuple(entry["history"]), entry["best_by"], entry["epoch"], entry.get("best_mode"))
