"""One progress bar for a whole command. Lightning's bar for each epoch costs more than an MLP's epoch."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from lightning_fer.utils.console import create_progress_bar


class RunProgressBar(ProgressBar):
    bar: tqdm | None = None
    _is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        total = max(trainer.max_epochs or 0, 0) or None
        bar_format = "{l_bar}{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]" if total else None
        self._open_bar(pl_module.card.name, total=total, initial=trainer.current_epoch, bar_format=bar_format)
        self._epochs_per_batch = 0.999999 / trainer.num_training_batches  # rounding must not exceed the total

    def on_train_batch_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.update(self._epochs_per_batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.bar is not None and pl_module.card.history.rows:
            self.bar.set_postfix_str(f"validation {pl_module.card.history.rows[-1]['val_accuracy']:.1%}", refresh=False)

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._open_bar(pl_module.card.name, total=sum(trainer.num_test_batches), unit="batch")

    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._open_bar(pl_module.card.name, total=sum(trainer.num_predict_batches), unit="batch")

    def on_test_batch_end(self, *_: Any) -> None:  # type: ignore[override]
        if self.bar is not None:
            self.bar.update()

    on_predict_batch_end = on_test_batch_end  # type: ignore[assignment]

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None

    on_exception = teardown

    def _open_bar(self, name: str, **options: Any) -> None:
        self.bar = create_progress_bar(None, name, **options) if self._is_enabled else None
