"""Gathering the predictions of all ranks, in the order of the data."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lightning_fer.data.loader import Batch
from lightning_fer.errors import UserError
from lightning_fer.evaluation.predictions import write_predictions
from lightning_fer.utils.distributed import all_gather_items
from lightning_fer.utils.output_directory import PREDICTIONS, OutputDirectory


class PredictionWriter(BasePredictionWriter):
    """Gathers the probabilities of `predict`, `test` or `validate`, and writes predictions.csv.

    Without `output_directory`, it only sets `probabilities`: [examples, classes], NaN where there is no prediction.
    """

    probabilities: np.ndarray

    def __init__(self, output_directory: str | Path | None = None) -> None:
        super().__init__("batch")
        self.output_directory = output_directory
        self._warning_filters = ExitStack()
        self._local_predictions: list[tuple[Tensor, Tensor]] = []

    def on_predict_epoch_start(self, *_: Any) -> None:
        self._warning_filters.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Couldn't infer the batch indices")  # our batches include their row indices

    def teardown(self, *_: Any, **__: Any) -> None:
        self._warning_filters.close()

    on_exception = teardown

    def write_on_batch_end(
        self, trainer: Trainer, model: Any, prediction: Tensor, _: Any, batch: Batch, *__: Any
    ) -> None:  # type: ignore[override]
        if model.datamodule is None:
            raise UserError("PredictionWriter needs one of lightning_fer's DataModules, which names the samples.")
        self._local_predictions.append((batch["row"].cpu(), prediction.cpu()))

    def on_test_batch_end(self, trainer: Trainer, model: Any, logits: Any, batch: Batch, *_: Any) -> None:  # type: ignore[override]
        if trainer.state.fn != "fit":
            self.write_on_batch_end(trainer, model, logits.softmax(1), None, batch)

    def on_predict_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.state.fn == "fit":
            return
        rows, gathered = map(torch.cat, zip(*all_gather_items(trainer, self._local_predictions), strict=True))
        self._local_predictions.clear()
        *_, examples = model.datamodule.prepared.examples.values()
        self.probabilities = np.full((len(examples), gathered.shape[1]), np.nan, np.float32)
        self.probabilities[rows.numpy()] = gathered.numpy()
        if self.output_directory is not None and trainer.is_global_zero:
            with OutputDirectory(Path(self.output_directory).expanduser(), PREDICTIONS).stage_files() as staging:
                write_predictions(staging, examples.table, self.probabilities, model.classes, timed=trainer.predicting)

    on_validation_batch_end = on_test_batch_end  # type: ignore[assignment]
    on_test_end = on_validation_end = on_predict_end  # type: ignore[assignment]
