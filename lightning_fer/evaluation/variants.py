"""Names and notes for several runs of one config in the same report."""

from dataclasses import replace
from typing import Any

from lightning_fer.evaluation.predictions import Predictions
from lightning_fer.runs.settings import strip_seed_settings

_MAX_SETTINGS_IN_NAME = 4


def disambiguate_names(models: list[Predictions]) -> list[Predictions]:
    """Suffix duplicate model names with the settings that differ, or else with the path components that differ."""
    distinctions = {}
    for group in _group_by_name(models):
        labels = _format_differing_settings(group)
        for model, label in zip(group, labels, strict=True):
            parts = [label] if label and labels.count(label) == 1 else [label, _get_distinct_path(model, group)]
            distinctions[id(model)] = ", ".join(filter(None, parts))
    return [replace(model, distinction=distinctions.get(id(model), "")) for model in models]


def format_variant_notes(models: list[Predictions]) -> list[str]:
    return [
        f"These are {len(group)} variants of {group[0].name}, compared on the test set, so the best score is "
        "optimistically biased. Choose among them with `validate` or `tune`, and then `test` only that one."
        for group in _group_by_name([model for model in models if model.metadata.split == "test"])
        if len({model.metadata.recipe for model in group} - {None}) > 1
    ]


def _group_by_name(models: list[Predictions]) -> list[list[Predictions]]:
    groups: dict[str, list[Predictions]] = {}
    for model in models:
        groups.setdefault(model.name, []).append(model)
    return [group for group in groups.values() if len(group) > 1]


def _format_differing_settings(group: list[Predictions]) -> list[str]:
    settings = [model.metadata.settings for model in group]
    names = dict.fromkeys(name for run in settings for name in run if all(settings))  # older results have none
    if any(model.members for model in group):  # a mean over seeds has no seed to compare
        names = dict.fromkeys(strip_seed_settings(names))
    differing = [name for name in names if any(run.get(name) != settings[0].get(name) for run in settings)]
    options = [name for name in differing if "." in name or name == "seed_everything"] or differing  # else digests
    suffixes = [name.rpartition(".")[2].removesuffix("_everything") for name in options]
    short_names = {
        name: suffix if suffixes.count(suffix) == 1 else name for name, suffix in zip(options, suffixes, strict=True)
    }
    return [
        ", ".join(
            f"{short_names[name]} {_format_value(run.get(name, 'default'))}" for name in options[:_MAX_SETTINGS_IN_NAME]
        )
        for run in settings
    ]


def _format_value(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    if isinstance(value, float):
        return f"{value:.3g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value).replace("'", "")


def _get_distinct_path(model: Predictions, group: list[Predictions]) -> str:
    shared = set.intersection(*(set(run.path.resolve().parts) for run in group))
    return "/".join(part for part in model.path.resolve().parts if part not in shared) or str(model.path)
