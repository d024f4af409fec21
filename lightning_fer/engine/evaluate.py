"""Runs validation, testing and prediction with a Trainer, and writes the results."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Trainer

from lightning_fer.data.directories import is_video
from lightning_fer.data.inputs import IMAGE, INPUTS, SEQUENCE, get_modalities, has_image_input
from lightning_fer.data.leakage import compute_data_digest
from lightning_fer.data.modules import SCORED_SPLITS, ExpressionData
from lightning_fer.engine.trainer import get_prediction_writer, print_rank_zero
from lightning_fer.errors import UserError
from lightning_fer.evaluation.importance import compute_permutation_importance
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.evaluation.predictions import write_predictions
from lightning_fer.inference.torch_backend import TorchBackend
from lightning_fer.inference.video import find_videos
from lightning_fer.runs.checkpoint import Checkpoint, compute_weights_digest
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.runs.settings import compute_recipe_digest
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.loading import wrap_checkpoint_errors
from lightning_fer.training.metrics import create_default_metrics, list_score_names
from lightning_fer.utils.distributed import destroy_process_group, init_process_group, run_on_rank_zero
from lightning_fer.utils.files import create_unique_directory, validate_output_path
from lightning_fer.utils.output_directory import PREDICTIONS, REPORT, OutputDirectory

if TYPE_CHECKING:
    from lightning_fer.engine.predict import PredictOptions


def evaluate(
    model: Classifier,
    data: ExpressionData,
    trainer: Trainer,
    checkpoint: Checkpoint,
    stage: str,
    name: str,
    out: Path | None = None,
    skip_finished: bool = False,
) -> Path:
    """`stage` is validate or test. Returns the output directory."""
    base_path = out or checkpoint.get_default_output_path(SCORED_SPLITS[stage])
    if out:
        for kind in (PREDICTIONS, REPORT):
            OutputDirectory(out, kind, get_input_paths(data), split=SCORED_SPLITS[stage]).check()
    prepare_inference(model, data, checkpoint, stage, base_path)
    metadata = create_metadata(model, data, name, SCORED_SPLITS[stage])
    init_process_group(trainer)
    paths = [out] if out else sorted(base_path.parent.glob(f"{glob.escape(base_path.name)}*"))
    existing = run_on_rank_zero(trainer, lambda: skip_finished and next(filter(metadata.is_stored_in, paths), None))
    if existing:
        return existing
    getattr(trainer, stage)(model, data, verbose=False)
    probabilities = get_prediction_writer(trainer).probabilities

    def write_results() -> Path:
        prefix = "test" if stage == "test" else "val"
        _add_scoring_results(metadata, model, data, probabilities, prefix)
        metadata.custom_metrics = _get_custom_metrics(model, trainer, prefix)
        if metadata.partial and out and PredictionMetadata.is_complete_in(out):
            raise UserError(f"{out} holds a complete result, and this one is partial. Choose another --out.")
        directory = out or create_unique_directory(
            base_path.with_name(f"partial-{base_path.name}") if metadata.partial else base_path, metadata.can_write_to
        )
        is_scored = ~np.isnan(probabilities[:, 0])
        with OutputDirectory(directory, PREDICTIONS, get_input_paths(data)).stage_files() as staging:
            write_predictions(
                staging,
                data.prepared.examples[metadata.split].table[is_scored],
                probabilities[is_scored],
                model.classes,
            )
            metadata.write(staging)
        return directory

    return run_on_rank_zero(trainer, write_results)


def get_input_paths(data: ExpressionData) -> list[Path]:
    return [Path(path).expanduser() for path in (data.source.root, data.source.events) if path]


def predict(
    model: Classifier, data: ExpressionData, trainer: Any, checkpoint: Checkpoint, options: "PredictOptions"
) -> None:
    check_prediction_limit(trainer)
    if reads_videos(data, checkpoint.card):
        if trainer.world_size > 1:
            raise UserError("A video is read from start to end, on one device. Leave out --trainer.devices.")
        with wrap_checkpoint_errors(checkpoint.path):
            model.restore(checkpoint.card, checkpoint.weights)
        options.run(TorchBackend(model, str(trainer.strategy.root_device)))
        return
    prepare_inference(model, data, checkpoint, "predict", options.output_path, options.keep)
    options.check(data.prepared)
    init_process_group(trainer)
    trainer.predict(model, data, return_predictions=False)
    destroy_process_group()  # the other ranks would time out while rank 0 writes
    if trainer.is_global_zero:
        options.write(data.prepared, get_prediction_writer(trainer).probabilities)


def check_prediction_limit(trainer: Any) -> None:
    if not (isinstance(trainer.limit_predict_batches, float) and trainer.limit_predict_batches == 1):
        raise UserError("`predict` does not support --trainer.limit_predict_batches. Pass a shorter file.")


def reads_videos(data: ExpressionData, card: ModelCard) -> bool:
    """A DataModule with its own `read` reads a directory itself, whatever it contains."""
    has_custom_reader = type(data).read is not ExpressionData.read
    return is_video(data.source.root) or (not has_custom_reader and bool(find_videos(data.source, card.inputs)))


def prepare_inference(
    model: Classifier,
    data: ExpressionData,
    checkpoint: Checkpoint,
    stage: str,
    out: Path,
    kept_columns: Sequence[str] = (),
) -> None:
    """Restore the model and set up the data, so that all checks run before a directory is created."""
    with wrap_checkpoint_errors(checkpoint.path):
        model.restore(checkpoint.card, checkpoint.weights)
    # A ModelCheckpoint's file is written during training, so its card does not show whether the run has finished.
    is_run_file = checkpoint.path.name in ("best.ckpt", "last.ckpt") and checkpoint.path.with_name("run.json").exists()
    if is_run_file and not checkpoint.card.run.finished:
        print_rank_zero(f"Note: the run of {checkpoint.path} has not finished. Its `fit` command resumes it.")
    validate_output_path(out, data.source.root)
    data.setup_for_model(stage, model.card, kept_columns)
    model.configure_model(data)


def create_metadata(model: Classifier, data: ExpressionData, name: str, split: str) -> PredictionMetadata:
    card = model.card
    prepared = data.prepared
    scores_views_separately = IMAGE.name in data.inputs or IMAGE.modality not in get_modalities(data.inputs)
    return PredictionMetadata(
        name=name,
        split=split,
        origin=prepared.samples.origin,
        trained_on_synthetic=card.synthetic,
        data=compute_data_digest(prepared.samples.select_splits(split)),
        checkpoint=compute_weights_digest(model.state_dict()),
        recipe=compute_recipe_digest(card.run.settings) if card.run.settings else None,
        settings=card.run.settings,
        leaked=prepared.leaked,
        matching_ids=prepared.matching_ids,
        frames=prepared.samples.frames,
        inputs=list(data.inputs),
        section="sequences" if SEQUENCE.name in data.inputs else "beyond" if model.beyond_paper else "paper",
        protocol="paper" if scores_views_separately else "all_views",
        validation_accuracy=card.history.validation_accuracy,
        validation_fitted=card.provenance.fitted_on_validation,
        parameters=sum(parameter.numel() for parameter in model.parameters()) or None,
        seed=card.config.get("seed_everything"),
        device=card.run.device,
        versions=card.run.versions,
        history=list(card.history.rows),
        distribution=prepared.samples.count_classes(),
    )


def _get_custom_metrics(model: Classifier, trainer: Trainer, prefix: str) -> dict[str, float]:
    """The finite scores that a subclass has added, through `create_metrics` or `self.log`."""
    default_names = list_score_names(create_default_metrics(len(model.classes)), model.classes, prefix)
    default_names += [f"{prefix}_accuracy_without_{name}" for name in model.inputs]
    scores = {name: value.item() for name, value in trainer.callback_metrics.items()} | model.scores
    return {
        name.removeprefix(f"{prefix}_"): score
        for name, score in scores.items()
        if name not in default_names and np.isfinite(score)
    }


def _add_scoring_results(
    metadata: PredictionMetadata, model: Classifier, data: ExpressionData, probabilities: np.ndarray, prefix: str
) -> None:
    """Set `partial`, `accuracy_without` and `importance` in `metadata`."""
    if not np.isfinite(next(score for name, score in model.scores.items() if name.endswith("_loss"))):
        raise UserError(
            f"{metadata.name} gives NaN or infinite outputs on this data. Check its weights and the features."
        )
    is_scored = ~np.isnan(probabilities[:, 0])
    metadata.partial = not is_scored.all()
    score_names = {name: f"{prefix}_accuracy_without_{name}" for name in model.inputs}
    metadata.accuracy_without = {name: model.scores[key] for name, key in score_names.items() if key in model.scores}
    if not has_image_input(model.inputs):
        model.cpu().eval()

        @torch.inference_mode()
        def predict_labels(fea: np.ndarray) -> np.ndarray:
            return model(torch.from_numpy(fea)).argmax(1).numpy()

        examples = data.prepared.examples[metadata.split].take(is_scored)
        model_input = INPUTS[model.inputs[0]]
        max_rows = 1000 if model_input is SEQUENCE else 4000  # a sequence takes 30 times the time and memory
        rows = np.arange(len(examples))
        if model_input is SEQUENCE:
            rows = np.random.default_rng(0).permutation(rows)[:max_rows]
        values = model_input.load(examples, rows)
        labels = examples.get_targets(model.card.classes)[rows]
        metadata.importance = compute_permutation_importance(
            predict_labels, values, labels, model.card.features, model.card.classes, max_rows
        )
