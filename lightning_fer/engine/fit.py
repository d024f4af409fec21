"""Finds the run directory for the data and settings, and starts, resumes or skips its training."""

import hashlib
import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_fer.callbacks.checkpoint import RunCheckpoint, create_best_checkpoint
from lightning_fer.data.leakage import compute_data_digest, compute_format_1_digest
from lightning_fer.data.modules import ExpressionData
from lightning_fer.engine.config import Config, get_settings
from lightning_fer.engine.trainer import print_rank_zero
from lightning_fer.errors import UserError
from lightning_fer.evaluation.metadata import get_library_versions
from lightning_fer.runs.checkpoint import (
    Checkpoint,
    compute_weights_digest,
    read_card,
    read_checkpoint_file,
    write_checkpoint,
)
from lightning_fer.runs.directories import Run, acquire_next_version, acquire_run_directory
from lightning_fer.runs.model_card import RunInfo
from lightning_fer.runs.settings import Settings, strip_runtime_options
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.loading import wrap_checkpoint_errors
from lightning_fer.utils.devices import describe_device
from lightning_fer.utils.distributed import init_process_group, run_on_rank_zero
from lightning_fer.utils.files import validate_output_path, write_text


def train(
    model: Classifier,
    data: ExpressionData,
    trainer: Trainer,
    config: Config,
    versions_directory: Path,
    out: Path | None = None,
    resume: Checkpoint | None = None,
    skip_finished: bool = False,
) -> Path | None:
    """Train into `out`, or a version in `versions_directory`. Returns the run directory, or None if unfinished."""
    if resume:
        out = out or resume.path.parent
        with wrap_checkpoint_errors(resume.path):
            model.restore(resume.card, resume.weights)
    validate_output_path(out or versions_directory, data.source.root)
    data.setup_for_model("fit", model.card, config=config["data"])
    model.configure_model(data)
    settings = compute_run_settings(model, data, config, resume)
    if not resume:
        model.update_card(
            name=config["name"],
            config=strip_runtime_options(config, model.runtime_options),
            run=RunInfo(settings.values),
        )
    card = model.card
    if card.synthetic or data.prepared.samples.origin == "synthetic":
        print_rank_zero(SYNTHETIC_NOTICE)
    if model.trains_backbone and (trainer.max_epochs or 0) > (model.epoch_limit or math.inf):
        print_rank_zero(
            f"The phases end after {model.epoch_limit} epochs, before max_epochs. For more, set --model.epochs."
        )
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        trainer.fit(model, data)
        print_rank_zero("The fast_dev_run succeeded. Nothing was saved.")
        return None

    acquired_runs: list[Run] = []  # empty except on rank 0

    def acquire_run() -> tuple[Path, bool]:
        acquired_runs.append(
            acquire_run_directory(out, settings)
            if out
            else acquire_next_version(versions_directory, settings, skip_finished)
        )
        return acquired_runs[0].directory, acquired_runs[0].finished

    init_process_group(trainer)
    run_directory, is_finished = run_on_rank_zero(trainer, acquire_run)
    if is_finished:
        print_rank_zero(f"{card.name} has already finished with these data and settings: {run_directory}")
        return run_directory
    with acquired_runs[0] if acquired_runs else nullcontext() as run:
        _run_fit(model, data, trainer, config, run_directory, resume)
        if run:
            run.record(finished=model.card.run.finished)
    if not model.card.run.finished:
        print_rank_zero(f"--trainer.max_time is up. The same command resumes the run in {run_directory}")
        return None
    final_row = model.card.history.final_row
    epoch_text = "for the averaged weights" if final_row.get("averaged") else f"in epoch {final_row['epoch']}"
    metric = model.card.history.selection_metric
    score_texts = {"val_accuracy": "Best validation accuracy", "val_loss": "Lowest validation loss, at an accuracy of"}
    score_text = score_texts.get(metric, f"Best {metric}, at a validation accuracy of")
    print_rank_zero(f"{score_text} {final_row['val_accuracy']:.2%}, {epoch_text}. The run is in {run_directory}")
    return run_directory


def compute_run_settings(
    model: Classifier, data: ExpressionData, config: Config, resume: Checkpoint | None = None
) -> Settings:
    """The options in `config`, and digests of the data and weights that they reference."""
    config["data"]["init_args"]["features"] = data.source.features or model.card.custom_features
    settings = get_settings(config)
    training_samples = data.prepared.samples.select_splits("train", "validation")
    settings.values["data"] = compute_data_digest(training_samples)
    settings.legacy_values["data"] = compute_format_1_digest(training_samples)
    ancestors = {f"{name} model": part.get_learned_weights() for name, part in getattr(model, "parts", {}).items()}
    ancestors |= {"init_from": model.initial_checkpoint.weights} if model.initial_checkpoint else {}
    settings.values |= {f"{name} content": compute_weights_digest(weights) for name, weights in ancestors.items()}
    if "weights" in model.runtime_options and (weights := config["model"].get("init_args", {}).get("weights")):
        try:
            content = Path(weights).expanduser().read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {weights}: {error.strerror}. Check --model.weights.") from error
        settings.values["weights content"] = hashlib.sha256(content).hexdigest()[:16]
    if resume:
        stored = resume.card.run.settings
        # The checkpoint holds its ancestors' weights, so their paths need not be given again.
        settings.values = {key: stored[key] for key in stored if key.endswith(" content")} | settings.values
        if changes := settings.describe_changes(stored):
            raise UserError(
                f"{resume.path} was trained with other data or settings: {changes}. "
                "Resume it unchanged, or start a new run from its weights with --model.init_from."
            )
    return settings


def _run_fit(
    model: Classifier,
    data: ExpressionData,
    trainer: Any,
    config: Config,
    run_directory: Path,
    resume: Checkpoint | None,
) -> None:
    resume_path = run_directory / "last.ckpt" if (run_directory / "last.ckpt").is_file() else resume and resume.path
    if resume_path:
        content = read_checkpoint_file(resume_path)
        card = read_card(content, resume_path)
        if card.run.finished and resume_path.parent != run_directory:
            raise UserError(f"{resume_path.parent} has finished. To train it further, use --model.init_from.")
        if card.run.finished:  # but was killed before it updated run.json, or best.ckpt is missing
            model.card = card
            if trainer.is_global_zero and not (run_directory / "best.ckpt").exists():
                best_checkpoint = create_best_checkpoint(card, content["state_dict"], content["snapshots"])
                write_checkpoint(best_checkpoint, run_directory / "best.ckpt")
            return
        print_rank_zero(f"Resuming {resume_path.parent} after epoch {card.history.weights_epoch}.")
        del content
    device = describe_device(trainer.strategy.root_device, trainer.world_size)
    model.update_card(run=replace(model.card.run, device=device, versions=get_library_versions()))
    if trainer.is_global_zero and not (run_directory / "config.yaml").exists():
        write_text(run_directory / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, RunCheckpoint):
            callback.directory = run_directory
        elif isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str(run_directory.absolute() / "checkpoints")
    trainer.fit(model, data, ckpt_path=resume_path.absolute() if resume_path else None)
