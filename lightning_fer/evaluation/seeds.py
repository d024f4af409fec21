"""Runs that differ only in their seed: one model whose scores are their mean, and their ensemble."""

from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from lightning_fer.evaluation.predictions import ROW_KEY, Predictions
from lightning_fer.runs.settings import strip_seed_settings

_SUMMARIZED_SCORES = ("validation_accuracy", "accuracy", "macro_f1", "clip_accuracy")


def merge_seeds(runs: list[Predictions]) -> list[Predictions]:
    """Replace runs that differ only in their seed by one model that has them as `members`."""
    groups: dict[object, list[Predictions]] = {}
    for run in runs:
        metadata = run.metadata
        # Each seed draws its own calibration samples.
        data = None if metadata.protocol == "calibrated" else metadata.data
        key = run.name, run.experiment_directory, metadata.recipe, metadata.protocol, metadata.split, data
        groups.setdefault(key if metadata.recipe else id(run), []).append(run)
    return [model for group in groups.values() for model in ([_merge_runs(group)] if _are_seeds(group) else group)]


def create_ensemble(model: Predictions) -> Predictions | None:
    """Average the probabilities of the seeds. Return None unless `model` has several, scored on the same rows."""
    if not (model.members and _are_aligned(model.members)):
        return None
    mean: Any = sum(run.probabilities for run in model.members if run.probabilities is not None) / len(model.members)
    metadata = replace(
        model.metadata,
        **dict[str, Any](validation_accuracy=None, history=[], accuracy_without={}, importance={}, custom_metrics={}),
    )
    table = model.table.assign(predicted=mean.idxmax(axis=1))
    return replace(model, metadata=metadata, table=table, probabilities=mean, members=[], is_ensemble=True)


def compute_seed_statistics(model: Predictions, run_scores: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean and sample standard deviation (n − 1) of `run_scores`, which has an entry for each member."""
    summary: dict[str, Any] = {"seeds": [run.metadata.seed for run in model.members]}
    for name in _SUMMARIZED_SCORES:
        values = [(vars(run.metadata) | scores)[name] for run, scores in zip(model.members, run_scores, strict=True)]
        summary[name] = None if None in values else {"mean": fmean(values), "sd": stdev(values), "values": values}
    return summary


def average_values(values: list[Any]) -> Any:
    """Average numbers, also in nested dicts and lists. Equal values keep their type, and None propagates."""
    first = values[0]
    if all(value == first for value in values):
        return first
    if None in values:
        return None
    if isinstance(first, dict):
        shared_keys = [key for key in first if all(key in value for value in values)]
        return {key: average_values([value[key] for value in values]) for key in shared_keys}
    if isinstance(first, list):
        return [average_values(list(items)) for items in zip(*values, strict=True)]
    return fmean(values)


def _are_seeds(group: list[Predictions]) -> bool:
    has_distinct_seeds = len({run.metadata.seed for run in group}) == len(group) > 1
    return has_distinct_seeds and (_are_aligned(group) or group[0].metadata.protocol == "calibrated")


def _are_aligned(runs: list[Predictions]) -> bool:
    return all(run.probabilities is not None and run.table[ROW_KEY].equals(runs[0].table[ROW_KEY]) for run in runs)


def _merge_runs(members: list[Predictions]) -> Predictions:
    first = members[0]
    averaged = ("validation_accuracy", "accuracy_without", "importance", "custom_metrics")
    metadata = replace(
        first.metadata,
        seed=None,
        checkpoint=None,
        settings=strip_seed_settings(first.metadata.settings),
        leaked=sorted({name for run in members for name in run.metadata.leaked}),
        **{name: average_values([getattr(run.metadata, name) for run in members]) for name in averaged},
    )
    return replace(first, metadata=metadata, members=members)
