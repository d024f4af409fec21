"""Saving a run between epochs, so that a killed process loses little progress."""

import csv
import io
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_fer.callbacks.history import HistoryCallback, get_callbacks
from lightning_fer.errors import DivergenceError
from lightning_fer.runs.checkpoint import CARD_KEY, create_weights_checkpoint, read_checkpoint_file, write_checkpoint
from lightning_fer.runs.history import Row
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.utils.files import write_text

if TYPE_CHECKING:
    from lightning_fer.training.classifier import Classifier

# On a GPU an epoch takes less time than its checkpoint, so epochs that end sooner after a save are not saved.
MIN_SAVE_INTERVAL_S = 5.0


def create_best_checkpoint(
    card: ModelCard, weights: dict[str, Any], snapshots: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    epoch = card.history.final_row["epoch"]
    card = replace(card, history=replace(card.history, weights_epoch=epoch))
    return create_weights_checkpoint(card, weights | snapshots[epoch], epoch)


class AtomicIO(TorchCheckpointIO):
    """Writes in the background and in order. Lightning's own can swallow a PermissionError, and is not atomic."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._pending: list[Future] = []

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """`storage_options` replace entries of the checkpoint."""
        content = checkpoint | (storage_options or {})
        # Training continues during the write. The card and snapshots are immutable, and the rest is copied to the host.
        immutable = {key: content[key] for key in (CARD_KEY, "snapshots") if key in content}
        mutable = {key: value for key, value in content.items() if key not in immutable}
        copied = apply_to_collection(mutable, Tensor, lambda tensor: tensor.to("cpu", copy=True))
        self.submit_write(write_checkpoint, copied | immutable, Path(path))

    def submit_write(self, write: Callable, *arguments: Any) -> None:
        previous = self._pending[-1] if self._pending else None

        def write_after_previous() -> None:
            if previous is not None:
                previous.result()  # raises if that write failed
            write(*arguments)

        self._pending.append(self._executor.submit(write_after_previous))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        self.teardown()
        return read_checkpoint_file(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        self.teardown()
        super().remove_checkpoint(path)

    def teardown(self) -> None:
        """Wait for all pending writes, and raise the first error."""
        pending, self._pending = self._pending, []
        for future in pending:
            future.result()


class RunCheckpoint(Checkpoint):
    """Writes best.ckpt, metrics.csv and last.ckpt. A run resumes from last.ckpt, which is written last."""

    directory: Path

    def __init__(self) -> None:
        self._saved_best_epoch: int | None = None
        self._is_timed_out = False
        self._last_save_time = -math.inf

    def on_train_epoch_end(self, trainer: Trainer, model: "Classifier") -> None:
        timers = get_callbacks(trainer, Timer)
        reached_max_steps = 0 <= trainer.max_steps <= trainer.global_step
        is_last = reached_max_steps or (trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs)
        is_timer_expired = any((timer.time_remaining() or 1) <= 0 for timer in timers)
        self._is_timed_out = trainer.should_stop and not is_last and trainer.strategy.broadcast(is_timer_expired)
        # `on_train_end` saves the final epoch. An epoch that `max_time` has interrupted is not saved.
        if self._is_timed_out:
            should_save = trainer.is_last_batch
        else:
            is_due = trainer.strategy.broadcast(time.monotonic() - self._last_save_time >= MIN_SAVE_INTERVAL_S)
            should_save = is_due and not (is_last or trainer.should_stop)
        if should_save:
            self._save(trainer, model)

    def on_train_end(self, trainer: Trainer, model: "Classifier") -> None:
        if not self._is_timed_out:
            model.update_card(run=replace(model.card.run, finished=True))
            self._save(trainer, model)

    def on_save_checkpoint(self, trainer: Trainer, model: "Classifier", checkpoint: dict[str, Any]) -> None:
        """Apply `max_time` to each command separately. Lightning would restore the elapsed time on resuming."""
        checkpoint["callbacks"].pop(Timer.__name__, None)

    def on_exception(self, trainer: Trainer, model: "Classifier", exception: BaseException) -> None:
        """The best epoch before a divergence may be later than the last save."""
        if isinstance(exception, DivergenceError) and model.card.history.rows:
            self._save_best(trainer, model)
            trainer.strategy.checkpoint_io.teardown()

    def _save(self, trainer: Trainer, model: "Classifier") -> None:
        trainer.strategy.checkpoint_io.teardown()  # waits for the previous save
        self._save_best(trainer, model)
        # Writing a frozen backbone each time would take longer than training the head.
        head_only = model.card.parts and not model.card.run.finished
        options = {"state_dict": model.get_learned_weights(), "frozen_weights_in_best": True} if head_only else None
        trainer.save_checkpoint(self.directory / "last.ckpt", weights_only=False, storage_options=options)
        self._last_save_time = time.monotonic()

    def _save_best(self, trainer: Any, model: "Classifier") -> None:
        card = model.card
        if not trainer.is_global_zero:
            return
        best_epoch = card.history.final_row["epoch"]
        if best_epoch != self._saved_best_epoch or card.run.finished:  # the final save adds the complete history
            snapshots = get_callbacks(trainer, HistoryCallback)[0].snapshots
            content = create_best_checkpoint(card, model.state_dict(), snapshots)
            trainer.strategy.save_checkpoint(content, self.directory / "best.ckpt")
            self._saved_best_epoch = best_epoch
        trainer.strategy.checkpoint_io.submit_write(_write_history, self.directory / "metrics.csv", card.history.rows)


def _write_history(path: Path, history: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for row in history for name in row), lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    write_text(path, text.getvalue())
