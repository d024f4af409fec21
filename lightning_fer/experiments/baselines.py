"""The `baselines` command: the paper's scikit-learn models."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import skops.io
import torch
from scipy.optimize import minimize_scalar

from lightning_fer.data.config import DataConfig
from lightning_fer.data.leakage import compute_data_digest, compute_format_1_digest
from lightning_fer.data.modules import FeaData
from lightning_fer.data.preparation import PreparedData
from lightning_fer.engine.evaluate import evaluate
from lightning_fer.engine.trainer import TRAINER_DEFAULTS, create_trainer, suppress_lightning_warnings
from lightning_fer.errors import UserError
from lightning_fer.evaluation.metadata import get_library_versions
from lightning_fer.experiments.grid_search import ESTIMATORS, SEED, LabeledArrays, list_candidates, run_grid_search
from lightning_fer.reporting.report import write_report_for_directories
from lightning_fer.runs import pipelines
from lightning_fer.runs.checkpoint import Checkpoint, create_card_entry, write_checkpoint
from lightning_fer.runs.directories import acquire_next_version
from lightning_fer.runs.history import TrainingHistory
from lightning_fer.runs.model_card import ModelCard, RunInfo
from lightning_fer.runs.settings import Settings, strip_runtime_options
from lightning_fer.training.loading import load_model
from lightning_fer.utils.config_files import read_config
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import validate_output_path, write_atomically, write_json, write_text
from lightning_fer.utils.hyperparameters import get_class_path, to_serializable
from lightning_fer.utils.output_directory import REPORT, OutputDirectory
from lightning_fer.utils.process_pool import check_job_count

Grids = dict[str, dict[str, list]]
EvaluationSplit = Literal["validation", "test"]

MAX_ROWS = 20_000  # training rows: an SVM's fit time is quadratic in them, and the paper has 964
_RECOMMENDED_ROWS = 3000


def baselines(
    data: DataConfig,
    out: Path = Path("checkpoints/baselines"),
    config: str = "baselines",
    models: list[str] | None = None,
    split: EvaluationSplit = "test",
    thin: int = 1,
    jobs: int = -1,
) -> None:
    """Search the grids on the validation set, and score each best model. Finished searches are skipped.

    Args:
        data: The data.
        out: Output directory for the runs and the report.
        config: The grids: baselines, baselines_small, or a YAML file like them.
        models: A subset of the grids, as in [svm, random_forest].
        split: The split to score. With validation, no test file is read.
        thin: Search on every n-th training and validation row of each class. All rows are scored.
        jobs: Processes to use. -1: one for each core.
    """
    check_job_count(jobs)
    validate_output_path(out, data.root)
    OutputDirectory(out, REPORT, split=split).check()
    grids = read_grids(config, models)
    source = replace(data, seal_test=data.seal_test or split == "validation")
    write_report_for_directories(run_baselines(grids, source, out, split, thin, jobs), out, jobs)


def read_grids(config: str, models: list[str] | None = None) -> Grids:
    grids = read_config(config)
    if unknown := [name for name in models or grids if name not in ESTIMATORS or name not in grids]:
        raise UserError(
            f"{config} has no grid for a baseline '{unknown[0]}'. The baselines are {', '.join(ESTIMATORS)}."
        )
    grids = {name: grids[name] or {} for name in models or grids}
    for name, grid in grids.items():
        list_candidates(name, grid)
    return grids


def check_training_row_count(row_count: int, thin: int) -> None:
    if thin < 1:
        raise UserError("--thin must be 1 or more.")
    if row_count / thin > MAX_ROWS:
        raise UserError(
            f"The baselines would search on {row_count // thin:,} training rows, which takes days. The limit is "
            f"{MAX_ROWS:,}. Adjacent frames are similar, so pass --thin {math.ceil(row_count / _RECOMMENDED_ROWS)}."
        )


def run_baselines(
    grids: Grids, source: DataConfig, runs_directory: Path, split: str, thin: int = 1, jobs: int = -1
) -> list[Path]:
    """Returns the prediction directory of each baseline."""
    suppress_lightning_warnings()
    data = FeaData(**to_serializable(source))
    data.setup("fit")
    prepared = data.prepared
    check_training_row_count(len(prepared.examples["train"]), thin)
    training_samples = prepared.samples.select_splits("train", "validation")
    shared_settings: dict[str, Any] = {
        "data": compute_data_digest(training_samples),
        "features": list(training_samples.features),
    }
    if thin > 1:
        shared_settings["thin"] = thin
    if source.train_participants is not None:  # the digest covers all training participants
        shared_settings["train_participants"] = sorted(prepared.examples["train"].table["participant"].unique())
    output_directories = []
    for name, grid in grids.items():
        settings = Settings(
            shared_settings | {"grid": grid}, legacy_values={"data": compute_format_1_digest(training_samples)}
        )
        with acquire_next_version(runs_directory / name, settings, reuse_finished=True) as run:
            if run.finished:
                print_lines(f"{name} has already finished with these data and settings: {run.directory}")
            else:
                _search_and_save(
                    _create_card(name, prepared, source, settings), grid, prepared, run.directory, thin, jobs
                )
                run.record(finished=True)
        checkpoint = Checkpoint.read(run.directory)
        model = load_model(checkpoint)
        trainer = create_trainer(TRAINER_DEFAULTS | {"accelerator": "cpu"}, model, fitting=False)
        stage = "test" if split == "test" else "validate"
        output_directories.append(evaluate(model, data, trainer, checkpoint, stage, name, skip_finished=True))
    return output_directories


def _create_card(name: str, prepared: PreparedData, source: DataConfig, settings: Settings) -> ModelCard:
    data = {"class_path": get_class_path(FeaData), "init_args": to_serializable(source)}
    return ModelCard(
        name=name,
        config=strip_runtime_options({"seed_everything": SEED, "data": data}),
        classes=prepared.classes,
        features=list(prepared.samples.features),
        provenance=prepared.provenance,
        run=RunInfo(settings.values, finished=True, device="CPU", versions=get_library_versions()),
    )


def _search_and_save(
    card: ModelCard, grid: dict, prepared: PreparedData, run_directory: Path, thin: int, jobs: int
) -> None:
    train, validation = (_get_sorted_arrays(prepared, split, thin) for split in ("train", "validation"))
    if missing_classes := set(prepared.classes) - set(prepared.examples["train"].table["label"].unique()):
        raise UserError(
            f"No training sample of {', '.join(missing_classes)} has an FEA. Drop it with --data.label_map."
        )
    result = run_grid_search(card.name, grid, train, validation, jobs)
    best_accuracy = float(result.candidates["validation_accuracy"].max())
    model_config, weights = pipelines.convert_pipeline(result.pipeline)
    history = TrainingHistory(({"epoch": 0, "phase": 1, "val_accuracy": best_accuracy},), weights_epoch=0)
    card = replace(card, config=card.config | {"model": model_config}, history=history)
    model = load_model(Checkpoint(run_directory, card, weights))
    fea, labels = map(torch.from_numpy, validation)
    logits = model(fea)
    if not _is_equivalent(result.pipeline, validation[0], logits):
        raise UserError(
            f"{card.name} with {result.best_parameters} cannot be stored as a model. Take that option out of the grid."
        )
    if "network.sharpness" in weights:  # one temperature for an SVM, which changes no prediction
        optimum = minimize_scalar(
            lambda x: torch.nn.functional.cross_entropy(x * logits.double(), labels).item(), bounds=(0.1, 10)
        )
        weights["network.sharpness"].fill_(optimum.x)
    with write_atomically(run_directory / pipelines.FILE) as temporary_path:
        stored = {"format": 1, "pipeline": result.pipeline, "sharpness": float(weights.get("network.sharpness", 1))}
        stored |= {name: getattr(card, name) for name in ("classes", "features", "synthetic")}
        skops.io.dump(stored, temporary_path, compression=8)
    write_checkpoint({"state_dict": weights, "epoch": 0} | create_card_entry(card), run_directory / "best.ckpt")
    write_text(run_directory / "candidates.csv", result.candidates.to_csv(index=False))
    summary = {"parameters": result.best_parameters, "validation_accuracy": best_accuracy, "synthetic": card.synthetic}
    write_json(run_directory / "winner.json", summary | {"versions": card.run.versions})
    unconverged_count = (~result.candidates["converged"]).sum()
    convergence_note = f" ({unconverged_count} did not converge)" if unconverged_count else ""
    parameters = ", ".join(f"{name}={value}" for name, value in result.best_parameters.items())
    print_lines(
        f"{card.name}: of {len(result.candidates):,} candidates{convergence_note}, "
        f"the best has {best_accuracy:.2%} validation accuracy: {parameters}"
    )


def _get_sorted_arrays(prepared: PreparedData, split: str, thin: int) -> LabeledArrays:
    """Sorted by sample ID, because the row order can change the best candidate."""
    examples = prepared.examples[split]
    examples = examples.take((examples.table.groupby("label").cumcount() % thin == 0).to_numpy())
    order = examples.table["sample"].argsort().to_numpy()
    return examples.fea[order], examples.get_targets(prepared.classes)[order]


def _is_equivalent(pipeline: Any, fea: np.ndarray, logits: torch.Tensor) -> bool:
    """Whether `logits` match the pipeline's predictions. float32 rounding can flip a nearly tied SVM vote."""
    if hasattr(pipeline, "predict_proba"):
        return np.allclose(pipeline.predict_proba(fea.astype(float)), logits.softmax(1), atol=1e-3)
    return (pipeline.predict(fea.astype(float)) != logits.argmax(1).numpy()).sum() <= 1 + len(fea) // 200
