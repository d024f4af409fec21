"""`predict` with a model for each participant: that of their fold, or one that is calibrated to them, or both."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from lightning import Trainer

from lightning_fer.data.config import DataConfig
from lightning_fer.data.events import Event
from lightning_fer.data.modules import ExpressionData
from lightning_fer.data.preparation import PreparedData
from lightning_fer.data.readers.rows import KEPT_PREFIX
from lightning_fer.data.samples import Samples
from lightning_fer.engine.calibrate import select_calibration_samples
from lightning_fer.engine.evaluate import check_prediction_limit, prepare_inference, reads_videos
from lightning_fer.engine.folds import assign_folds
from lightning_fer.engine.predict import PredictOptions
from lightning_fer.errors import UserError
from lightning_fer.inference.backend import Backend, predict_examples
from lightning_fer.inference.torch_backend import TorchBackend
from lightning_fer.reporting.trials import find_event_rows, name_trials
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.loading import load_model
from lightning_fer.training.personal import find_personal_network
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.text import format_truncated_list, get_column_key, map_distinct_values, normalize_class_name


class CalibrationTrials:
    """The trials that `--calibrate COLUMN=VALUE` selects. The column is of the events, or without events of the log."""

    def __init__(self, selector: str, source: DataConfig) -> None:
        column, _, value = selector.partition("=")
        if not (column and value):
            raise UserError(
                f"--calibrate must be COLUMN=VALUE for `predict`, got {selector}. "
                "Name the calibration trials by a column of the events, as in --calibrate phase=calibration."
            )
        self.selector, self.source = selector, source
        self.column_key, self.value = get_column_key(column), normalize_class_name(value)
        self.log_columns = [] if source.events else [column]

    def select_samples(self, prepared: PreparedData) -> dict[str, Samples]:
        """Return each participant's tracked and labeled calibration frames."""
        samples = prepared.samples
        labels = samples.table["label"].where(self._mask_rows(samples.table, samples.events), "")
        selected = select_calibration_samples(samples.assign_columns(label=labels), prepared.classes, self.source)
        groups = selected.table.groupby("participant").indices
        if missing := [name or "(no ID)" for name in samples.table["participant"].unique() if name not in groups]:
            raise UserError(
                f"{self.source.root} has no tracked, labeled trial with {self.selector} for participant "
                f"{format_truncated_list(missing)}. Check --calibrate, and give each participant such trials."
            )
        if "" in groups and samples.table["file"].nunique() > 1:
            raise UserError(f"--calibrate needs participant IDs, which {self.source.root} lacks. Pass --data.pattern.")
        return {str(name): selected.take(rows) for name, rows in groups.items()}

    def exclude_from(self, prepared: PreparedData) -> PreparedData:
        """Return `prepared` without these trials, on which a calibrated model is biased."""
        examples, events = prepared.examples["predict"], prepared.samples.events
        is_calibration = self._mask_rows(examples.table, events)
        if is_calibration.all():
            raise UserError(f"Every row of {self.source.root} has {self.selector}, so none is left. Check --calibrate.")
        print_lines(f"{is_calibration.sum():,} rows with {self.selector} calibrate the model, and are not predicted.")
        samples = replace(prepared.samples, events=[event for event in name_trials(events) if not self._matches(event)])
        return replace(prepared, samples=samples, examples={"predict": examples.take(~is_calibration)})

    def _matches(self, event: Event) -> bool:
        cells = ((get_column_key(name), normalize_class_name(cell)) for name, cell in event.cells.items())
        return (self.column_key, self.value) in cells

    def _mask_rows(self, table: pd.DataFrame, events: Sequence[Event]) -> np.ndarray:
        mask = np.zeros(len(table), bool)
        for rows in find_event_rows(table, list(filter(self._matches, events))):
            mask[rows] = True
        for name in table.columns if self.log_columns else ():
            if name.startswith(KEPT_PREFIX) and get_column_key(name.removeprefix(KEPT_PREFIX)) == self.column_key:
                mask |= map_distinct_values(table[name], normalize_class_name) == self.value
        if not mask.any():
            raise UserError(
                f"--calibrate {self.selector} matches no frame of {self.source.events or self.source.root}. "
                "Name one of its columns, and a value in that column."
            )
        return mask


def predict_study(
    model: Classifier,
    data: ExpressionData,
    trainer: Trainer,
    checkpoints: Sequence[Checkpoint],
    trusted: Collection[str],
    options: PredictOptions,
    calibrate: str | None,
) -> None:
    """`checkpoints` has one for each fold, or a single one. `model` and `data` are configured by the first."""
    check_prediction_limit(trainer)
    if trainer.world_size > 1:
        raise UserError("A `crossval` directory and --calibrate predict on one device. Leave out --trainer.devices.")
    trials = None if calibrate is None else CalibrationTrials(calibrate, data.source)
    cards = [checkpoint.card for checkpoint in checkpoints]
    device = str(trainer.strategy.root_device)
    backends = [TorchBackend(load_model(checkpoint, trusted), device) for checkpoint in checkpoints]
    if trials:
        find_personal_network(backends[0].model)
    if reads_videos(data, cards[0]):
        if trials:
            raise UserError("--calibrate takes logs, and not videos. Run `calibrate`, and predict with its model.")
        videos, prepared = options.prepare_videos(backends[0])
        folds = _assign_models(cards, prepared, data.source.root)
        prepared, probabilities = videos.predict({name: backends[index] for name, index in folds.items()})
    else:
        kept_columns = [*options.keep, *(trials.log_columns if trials else ())]
        prepare_inference(model, data, checkpoints[0], "predict", options.output_path, kept_columns)
        prepared = data.prepared
        options.check(prepared)
        folds = _assign_models(cards, prepared, data.source.root)
        calibration_samples = trials.select_samples(prepared) if trials else {}
        prepared = trials.exclude_from(prepared) if trials else prepared
        examples = prepared.examples["predict"]
        probabilities = np.full((len(examples), len(prepared.classes)), np.nan, np.float32)
        participant_codes, participants = pd.factorize(examples.table["participant"])
        for code, name in enumerate(participants):
            backend: Backend = backends[folds[name]]
            backend = backend.calibrated(calibration_samples[name]) if trials else backend
            probabilities[participant_codes == code] = predict_examples(
                backend, examples.take(participant_codes == code)
            )
    _record_leakage(prepared, cards, folds)
    options.write(prepared, probabilities)


def _assign_models(cards: Sequence[ModelCard], prepared: PreparedData, root: str) -> dict[str, int]:
    participants = prepared.samples.table["participant"].unique()
    return assign_folds(cards, participants, root) if len(cards) > 1 else dict.fromkeys(participants, 0)


def _record_leakage(prepared: PreparedData, cards: Sequence[ModelCard], folds: dict[str, int]) -> None:
    """Check each participant against their own model only."""
    leaked, matching_ids = list[str](), list[str]()
    for index, card in enumerate(cards):
        prepared.find_leakage(prepared.samples, card)
        leaked += [name for name in prepared.leaked if folds.get(name, 0) == index]
        matching_ids += [name for name in prepared.matching_ids if folds.get(name, 0) == index]
    prepared.leaked, prepared.matching_ids = sorted(leaked), sorted(matching_ids)
