"""The paired difference of each variant from its base, and `ablation.json`, which lists an ablation's runs."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from lightning_fer.errors import UserError
from lightning_fer.evaluation.intervals import jackknife_intervals
from lightning_fer.evaluation.predictions import PREDICTIONS_FILE, Predictions, PredictionSource, Variant
from lightning_fer.evaluation.scores import create_accuracy_statistic
from lightning_fer.utils.files import read_json, write_json
from lightning_fer.utils.output_directory import OutputDirectory

ABLATION_FILE = "ablation.json"
BASE_NAME = "Base"
_FORMAT = 1
_PARTICIPANT_OPTION = "data.train_participants"


def compare_variants(models: list[Predictions]) -> list[dict[str, Any]]:
    """Return the rows of the ablation table: each model that has variants, followed by those variants."""
    groups: dict[object, list[Predictions]] = {}
    for model in (model for model in models if model.variant):
        groups.setdefault((model.metadata.name, model.experiment_directory), []).append(model)
    rows = []
    for group in groups.values():
        base = find_base(group[0], models)
        if base:
            rows.append(_create_row(base, base, group[0].variant))
        rows += [_create_row(model, base, model.variant) for model in group]
    return rows


def find_base(model: Predictions, models: list[Predictions]) -> Predictions | None:
    """Return the unchanged model of the same experiment, or None if its runs have failed."""
    candidates = (other for other in models if not other.variant and other.metadata.name == model.metadata.name)
    return next((other for other in candidates if other.experiment_directory == model.experiment_directory), None)


def _create_row(model: Predictions, base: Predictions | None, variant: Variant | None) -> dict[str, Any]:
    assert variant is not None
    overrides = {} if model is base else variant.overrides
    count = overrides.get(_PARTICIPANT_OPTION, variant.base_participants)
    is_on_curve = overrides.keys() <= {_PARTICIPANT_OPTION}
    row = {
        "model": model.name,
        "base": base.name if base else None,
        "variant": BASE_NAME if model is base else variant.name,
        "overrides": overrides,
        "train_participants": float(count) if count and is_on_curve else None,
        **dict.fromkeys(("difference", "difference_ci", "difference_ci_participants")),
    }
    return row if base is None or model is base else row | compute_paired_difference(model, base)


def compute_paired_difference(model: Predictions, base: Predictions) -> dict[str, Any]:
    """Compare the mean accuracies on the common samples. Each model is scored on its own views of them."""
    model_samples, base_samples = (pd.concat(run.table["sample"] for run in side.runs) for side in (model, base))
    common_samples = set(model_samples) & set(base_samples)
    if not common_samples:
        return {}
    statistics, accuracies = [], []
    for side in (model, base):
        runs = [replace(run, table=run.table[run.table["sample"].isin(common_samples)]) for run in side.runs]
        statistics.append({run.metadata.seed: create_accuracy_statistic(run) for run in runs})
        accuracies.append(fmean(run.is_correct.mean() for run in runs))
    intervals = jackknife_intervals("difference", statistics[0], bool(model.metadata.frames), statistics[1])
    return {"difference": accuracies[0] - accuracies[1], **intervals}


def write_ablation_file(directory: Path, sources: Sequence[PredictionSource]) -> None:
    """Without variants in `sources`, this only removes the file of an earlier ablation."""
    runs = [
        {"directory": path.parent.relative_to(directory).as_posix(), "variant": variant and asdict(variant)}
        for path, variant, _ in sources
    ]
    with OutputDirectory(directory, "ablation").stage_files() as staging:
        if any(source.variant for source in sources):
            write_json(staging / ABLATION_FILE, {"format": _FORMAT, "runs": runs})


def read_ablation_file(directory: Path) -> list[PredictionSource]:
    path = directory / ABLATION_FILE
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise UserError(f"{path} is not from this version of lightning-fer. Upgrade, or move the file away.")
    try:
        return [
            PredictionSource(
                directory / run["directory"] / PREDICTIONS_FILE, run["variant"] and Variant(**run["variant"]), directory
            )
            for run in content["runs"]
        ]
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Delete it, and repeat the command that wrote it.") from error
