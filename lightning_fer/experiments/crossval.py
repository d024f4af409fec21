"""The `crossval` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

from lightning_fer.data.config import DataConfig
from lightning_fer.data.examples import Examples
from lightning_fer.data.labeling import assign_splits, format_missing_participant_error, validate_samples
from lightning_fer.data.leakage import compute_data_digest
from lightning_fer.data.reading import read_samples
from lightning_fer.data.samples import Samples
from lightning_fer.data.splits import group_by_split, sample_holdout_splits
from lightning_fer.errors import UserError
from lightning_fer.evaluation.predictions import PREDICTIONS_FILE, read_predictions, write_predictions
from lightning_fer.experiments.baselines import check_training_row_count
from lightning_fer.experiments.experiment import Experiment, list_seeds
from lightning_fer.experiments.plan import Plan
from lightning_fer.experiments.resources import Resources
from lightning_fer.experiments.scheduler import Scheduler, raise_for_failures
from lightning_fer.experiments.variants import plan_variants
from lightning_fer.reporting.report import write_experiment_report
from lightning_fer.runs.settings import compute_recipe_digest
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import validate_output_path, write_json
from lightning_fer.utils.output_directory import PREDICTIONS, REPORT, OutputDirectory
from lightning_fer.utils.text import get_natural_sort_key


def crossval(
    config: list[str] | str,
    data: DataConfig,
    out: Path | None = None,
    folds: int | Literal["loo"] | None = None,
    image: str = "image",
    fea: str = "mlp",
    grids: str = "baselines",
    overrides: dict[str, Any] | None = None,
    seed: int = 42,
    calibrate: int | None = None,
    thin: int = 1,
    allow_leakage: bool = False,
    other_study: bool = False,
    trainer: dict[str, Any] | None = None,
    jobs: int = -1,
    seeds: int = 1,
    variants: str | None = None,
) -> None:
    """Test each participant once, with a model that was trained and validated on other participants.

    Args:
        config: A config, a YAML file, a baseline such as svm, or a list of them.
        data: The data. Its split is ignored, and --data.split_seed seeds the fold assignment.
        out: The output directory for the runs and the report. By default checkpoints/crossval/<config>.
        folds: The fold count, or loo for leave-one-participant-out. By default 5, or the folds in --data.columns.fold.
        image: The config of the image model that a fusion trains in each fold.
        fea: The config of the FEA model that a fusion trains in each fold.
        grids: The config of the baselines.
        overrides: Options of `fit` by config or pattern, as in {mlp: {model.lr: 0.01}}.
        seed: The first seed of the training.
        calibrate: Calibrate each test participant on this many examples of each class, which are then not scored.
        thin: Use every n-th training and validation row in the baselines' grid search.
        allow_leakage: Allow evaluation on participants that a fine-tuned model's initial checkpoint was trained on.
        other_study: Treat participant IDs that match training IDs as different participants.
        trainer: Trainer options for all runs. With --trainer.devices 4, they use four GPUs.
        jobs: CPU cores to use, or -1 for all. With 1, one model trains at a time, in this process.
        seeds: Train each network this many times, on the same folds.
        variants: A YAML file that maps display names to overrides, each of which runs beside the unchanged
            configs. Or one of camera_views, face_regions, gaze, augmentation and learning_curve.
    """
    seed_range = list_seeds(seed, seeds)
    scheduler = Scheduler(Resources.from_options(trainer or {}, jobs))
    names = [config] if isinstance(config, str) else config
    plan = Plan.from_names(names, image, fea, grids, overrides or {}, trainer or {})
    out = out or Path("checkpoints/crossval", Path(names[0]).stem)
    validate_output_path(out, data.root)
    for kind in (REPORT, "folds", "ablation") if variants else (REPORT, "folds"):
        OutputDirectory(out, kind, split="crossval").check()
    variant_plans = plan_variants(plan, variants, data, out)
    plan.set_leakage_options(allow_leakage, other_study)
    if calibrate is not None and calibrate < 1:
        raise UserError(f"--calibrate must be 1 or more, got {calibrate}.")
    if calibrate is not None and not any(stage.can_calibrate for stage in plan.stages):
        raise UserError("--calibrate needs a config that can be calibrated, such as fea_plus.")
    if folds and data.columns.fold:
        raise UserError("--data.columns.fold defines the folds. Omit --folds.")
    samples = validate_samples(
        assign_splits(read_samples(data, plan.required_modalities), replace(data, seal_test=False), recorded={})
    )
    if (samples.table["participant"] == "").any():
        raise UserError(format_missing_participant_error(samples))
    print_lines(*samples.notes)
    splits = create_folds(samples, plan, folds or 5, data.split_seed)
    max_train_rows = max(samples.table["participant"].isin(split["train"]).sum() for split in splits)
    check_training_row_count(max_train_rows if plan.grids else 0, thin)
    training_counts = [len(split["train"]) for split in splits]
    _check_participant_counts(plan, data, min(training_counts))
    fold_sources = [replace(data, split=split, seal_test=False) for split in splits]
    experiment = Experiment(plan, variant_plans, fold_sources, seed_range, out)
    tasks = experiment.run(scheduler, "test", thin, calibrate)
    participant_count = data.train_participants or float(np.mean(training_counts))
    pool_predictions = partial(_pool_predictions, data_digest=compute_data_digest(samples))
    if sources := experiment.collect_predictions(participant_count, pool_predictions):
        with OutputDirectory(out, "folds").stage_files() as staging:
            write_json(staging / "folds.json", splits)
        print_lines("")
        write_experiment_report(sources, out, jobs)
    raise_for_failures(tasks)


def _check_participant_counts(plan: Plan, data: DataConfig, min_training_count: int) -> None:
    """The stages are checked on the first fold only, and another fold may have fewer training participants."""
    for stage in plan.stages:
        if (count := stage.get_data_options(data)["train_participants"] or 0) > min_training_count:
            raise UserError(
                f"{stage.title}: --data.train_participants is {count}, but a fold has only {min_training_count} "
                "training participants. Lower it, or raise --folds."
            )


def create_folds(samples: Samples, plan: Plan, folds: int | str, seed: int) -> list[dict[str, list]]:
    """Return the participants of each split, for each fold. Participants who lack an input are always in train."""
    all_participants = set(samples.table["participant"].unique())
    eligible = all_participants.intersection(
        *(
            Examples.from_samples(samples, inputs).drop_incomplete().table["participant"].unique()
            for inputs in plan.inputs
        )
    )
    participants = np.array(sorted(eligible))
    predefined_folds = _get_predefined_folds(samples.table, participants)
    fold_count = len(predefined_folds) or (folds if isinstance(folds, int) else len(participants))
    if not 2 <= fold_count <= len(participants) or len(participants) < 3:
        raise UserError(
            f"Cannot create {fold_count} folds from the {len(participants)} participants who have all inputs. "
            "Use at least 3 participants, and set --folds between 2 and the participant count."
        )
    splits: list[dict[str, list]] = []
    for train, test in predefined_folds or KFold(fold_count, shuffle=True, random_state=seed).split(participants):
        table = samples.table[samples.table["participant"].isin(participants[train])]
        if missing := set(samples.table["label"].unique()) - set(table["label"].unique()):
            raise UserError(
                f"Only {', '.join(participants[test])} have samples of the class {min(missing)}, so their fold cannot "
                f"learn it. Exclude the class, as in --data.label_map '{{{min(missing)}: null}}'."
            )
        assignment = dict.fromkeys(all_participants, "train") | sample_holdout_splits(
            table, ["validation"], seed + len(splits)
        )
        assignment |= dict.fromkeys(participants[test].tolist(), "test")
        splits.append(group_by_split(assignment))
    return splits


def _get_predefined_folds(table: pd.DataFrame, participants: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the train and test masks over `participants`, for each value of the fold column."""
    if (table["fold"] == "").all():
        return []
    pairs = table.drop_duplicates(["participant", "fold"])
    invalid = pairs[pairs["participant"].duplicated(keep=False) | (pairs["fold"] == "")]
    if len(invalid):
        file, participant = invalid[["file", "participant"]].iloc[0]
        names = " and ".join(fold or "none" for fold in invalid["fold"][invalid["participant"] == participant])
        raise UserError(f"{file}: participant {participant} has the folds {names}. Assign each participant one fold.")
    folds = pairs.set_index("participant")["fold"][participants].to_numpy()
    return [(folds != fold, folds == fold) for fold in sorted(set(folds), key=get_natural_sort_key)]


def _pool_predictions(directories: list[Path], out: Path, data_digest: str) -> Path:
    """Write one model's out-of-fold predictions, with metadata averaged over the folds. Return their directory."""
    folds = [read_predictions(directory / PREDICTIONS_FILE) for directory in directories]
    metadata = [fold.metadata for fold in folds]
    row_counts = [len(fold.table) for fold in folds]
    importance = pd.concat(pd.DataFrame(item.importance) for item in metadata).groupby(level=0, sort=False).mean()
    accuracies: list[Any] = [item.validation_accuracy for item in metadata]
    pooled_metadata = replace(
        metadata[0],
        split="crossval",
        data=data_digest,
        recipe=compute_recipe_digest({"folds": [compute_recipe_digest(item.settings) for item in metadata]}),
        validation_accuracy=None if None in accuracies else float(np.mean(accuracies)),
        accuracy_without={
            name: float(np.average([item.accuracy_without[name] for item in metadata], weights=row_counts))
            for name in metadata[0].accuracy_without
        },
        importance=importance.round(4).to_dict(),
        leaked=sorted({name for item in metadata for name in item.leaked}),
        matching_ids=sorted({name for item in metadata for name in item.matching_ids}),
        **dict[str, Any](checkpoint=None, history=[], distribution={}, custom_metrics={}),
    )
    probabilities = pd.concat(fold.probabilities for fold in folds)
    output_directory = out / "pooled" / pooled_metadata.name
    with OutputDirectory(output_directory, PREDICTIONS).stage_files() as staging:
        table = pd.concat((fold.table for fold in folds), ignore_index=True)
        write_predictions(staging, table, probabilities.to_numpy(), list(probabilities))
        pooled_metadata.write(staging)
    return output_directory
