"""The content of a report, which is serialized as `metrics.json`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

from lightning_fer.data.ids import parse_id
from lightning_fer.errors import UserError
from lightning_fer.evaluation.ablation import compare_variants, find_base
from lightning_fer.evaluation.comparisons import compare_models, format_coverage_note, validate_matching_labels
from lightning_fer.evaluation.metadata import SECTIONS
from lightning_fer.evaluation.names import format_display_name
from lightning_fer.evaluation.paper import get_published_scores
from lightning_fer.evaluation.predictions import Predictions
from lightning_fer.evaluation.scores import compute_scores
from lightning_fer.evaluation.seeds import create_ensemble, merge_seeds
from lightning_fer.evaluation.selection import choose_pairs, choose_reference, select_best_on_validation
from lightning_fer.evaluation.variants import disambiguate_names, format_variant_notes
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.utils.text import format_truncated_list

Entry = dict[str, Any]


@dataclass
class Results:
    split: str
    synthetic: bool
    notes: list[str]
    selected: str | None  # the model with the best validation accuracy
    reference: str
    models: dict[str, Entry]  # each model's scores and metadata
    comparisons: list[Entry]
    seeds: dict[str, Entry]  # the statistics of each model that has several
    ablation: list[Entry]

    @classmethod
    def from_predictions(
        cls,
        files: list[Predictions],
        reference: str | None = None,
        pairs: Sequence[tuple[str, str]] = (),
        names: Sequence[str] = (),
    ) -> "Results":
        validate_matching_labels(files)
        runs = _apply_custom_names(files, names) if names else merge_seeds(files)
        models = _sort_models(disambiguate_names(runs))
        reported = [*models, *filter(None, map(create_ensemble, models))]
        if duplicates := [name for name, count in Counter(model.name for model in reported).items() if count > 1]:
            raise UserError(f"Two models would be named '{duplicates[0]}'. Rename one with `report --names`.")
        bases = [model for model in models if not model.variant] or models
        baseline = _get_model(reference, reported) if reference else choose_reference(bases)
        model_pairs = [(_get_model(a, reported), _get_model(b, reported)) for a, b in pairs]
        splits = {model.metadata.split for model in models}
        selected = select_best_on_validation(bases)
        entries = {model.name: _create_entry(model, reported) for model in reported}
        seeds = {name: statistics for name, entry in entries.items() if (statistics := entry.pop("seed_statistics"))}
        for name, statistics in seeds.items():
            statistics["ensemble"] = f"{name} ensemble" if f"{name} ensemble" in entries else None
        return cls(
            split=splits.pop() if len(splits) == 1 else "mixed",
            synthetic=any(model.metadata.synthetic for model in models),
            notes=_collect_notes(models, baseline) + format_variant_notes(runs),
            selected=selected.name if selected else None,
            reference=baseline.name,
            models=entries,
            comparisons=list(filter(None, starmap(compare_models, model_pairs or choose_pairs(bases, baseline)))),
            seeds=seeds,
            ablation=compare_variants(models),
        )

    @property
    def has_views(self) -> bool:
        return any(model["by_view"] for model in self.models.values())

    def select_models_with(self, key: str) -> dict[str, Entry]:
        return {name: model for name, model in self.models.items() if model[key]}


def _sort_models(models: list[Predictions]) -> list[Predictions]:
    """By section, and then in the given order, with each variant after its base."""
    indices = {id(model): index for index, model in enumerate(models)}

    def get_sort_key(model: Predictions) -> tuple[int, int]:
        base = (model.variant and find_base(model, models)) or model
        return list(SECTIONS).index(model.metadata.section), indices[id(base)]

    return sorted(models, key=get_sort_key)


def _apply_custom_names(files: list[Predictions], names: Sequence[str]) -> list[Predictions]:
    """A name for each file reports the seeds of a model separately."""
    models = merge_seeds(files)
    if len(set(names)) != len(names) or len(names) not in (len(models), len(files)):
        paths = "; ".join(" and ".join(str(run.path) for run in model.runs) for model in models)
        raise UserError(f"--names needs {len(models)} different names, one for each of these models: {paths}.")
    named = models if len(names) == len(models) else files
    return [replace(model, custom_name=name) for model, name in zip(named, names, strict=True)]


def _create_entry(model: Predictions, models: list[Predictions]) -> Entry:
    counterparts = (
        other.name
        for other in models
        if other.metadata.name == model.metadata.uncalibrated_name
        and [run.metadata.seed for run in other.runs] == [run.metadata.seed for run in model.runs]
        and (other.metadata.data, other.metadata.settings, other.variant, other.is_ensemble)
        == (model.metadata.data, model.metadata.settings, model.variant, model.is_ensemble)
    )
    return (
        compute_scores(model)
        | model.metadata.to_dict()
        | {
            "name": model.name,
            "display_name": model.format_name(format_display_name(model.metadata.name)),
            "uncalibrated_name": next(counterparts, None),
            "variant": model.variant and model.variant.name,
            "is_ensemble": model.is_ensemble,
            "unit": "reenactment" if parse_id(model.table["sample"].iloc[0]) else "sample",
            "paper": get_published_scores(model),
        }
    )


def _get_model(name: str, models: list[Predictions]) -> Predictions:
    for model in models:
        if model.name == name:
            return model
    raise UserError(f"There is no model '{name}'. Choose from: {', '.join(model.name for model in models)}.")


def _collect_notes(models: list[Predictions], reference: Predictions) -> list[str]:
    notes = [SYNTHETIC_NOTICE] if any(model.metadata.synthetic for model in models) else []
    with_views = next((model for model in models if model.has_views), reference)
    for model in models:
        if model.metadata.leaked:
            notes.append(
                f"Leakage: {model.name} was trained on the participants {', '.join(model.metadata.leaked)}, "
                "so its scores are optimistically biased."
            )
        if model.metadata.matching_ids:
            notes.append(
                f"This data counts as another study: its participants "
                f"{format_truncated_list(model.metadata.matching_ids)} are treated as "
                f"different from the training participants of {model.name} with the same IDs."
            )
        if model.metadata.partial:
            notes.append(f"Partial result: {model.name} was scored on only some batches of the data.")
        if not model.has_ids and len(models) > 1:
            notes.append(f"{model.name} has no sample IDs, so it is not paired with other models.")
        if model.excluded_row_count:
            notes.append(
                f"{model.name}: {model.excluded_row_count:,} rows without a label or a prediction are excluded."
            )
        counterparts = [reference, with_views] if model.has_views else [reference]
        if model.variant:
            counterparts = [find_base(model, models) or reference]
        if note := next(filter(None, (format_coverage_note(model, other) for other in counterparts)), None):
            notes.append(note)
    return notes
