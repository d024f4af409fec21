"""Paired comparison of two models on the same samples."""

from itertools import product
from typing import Any

import pandas as pd

from lightning_fer.errors import UserError
from lightning_fer.evaluation.intervals import Statistic, bootstrap_intervals, jackknife_intervals
from lightning_fer.evaluation.predictions import ROW_KEY, Predictions

OUTCOMES = ("both", "only_a", "only_b", "neither")


def compare_models(a: Predictions, b: Predictions) -> dict[str, Any] | None:
    """Differences are a − b. With several seeds, they and the counts are means over the pairs of runs."""
    run_pairs = list(product(a.runs, b.runs))
    if {run.metadata.seed for run in a.runs} == {run.metadata.seed for run in b.runs}:
        run_pairs = [(first, second) for first, second in run_pairs if first.metadata.seed == second.metadata.seed]
    tables = {(first.metadata.seed, second.metadata.seed): _pair_rows(first, second) for first, second in run_pairs}
    if any(rows.empty for rows in tables.values()):
        return None
    frames = bool(a.metadata.frames or b.metadata.frames)
    rows = pd.concat(tables.values())
    gain = (rows["only_a"] - rows["only_b"]).to_numpy()
    counts = rows.groupby(["label", "view"])[list(OUTCOMES)].sum()
    if len(tables) == 1:
        intervals = bootstrap_intervals("difference", Statistic.from_mean(rows, gain), frames)
    else:
        counts = counts / len(tables)
        runs_a, runs_b = {}, {}
        for (seed_a, seed_b), table in tables.items():  # a single run is paired with each seed of the other model
            runs_a[seed_a if a.members else seed_b] = Statistic.from_mean(table, table["correct"].to_numpy())
            runs_b[seed_b if b.members else seed_a] = Statistic.from_mean(table, table["correct_b"].to_numpy())
        intervals = jackknife_intervals("difference", runs_a, frames, runs_b)
    return {
        "a": a.name,
        "b": b.name,
        "n": len(rows) // len(tables),
        **counts.sum().to_dict(),
        "oracle_accuracy": float(1 - rows["neither"].mean()),
        "difference": float(gain.mean()),
        "frames": frames,
        **intervals,
        "by_class_and_view": counts.reset_index().to_dict("records"),
    }


def _pair_rows(a: Predictions, b: Predictions) -> pd.DataFrame:
    """Return the common rows, with a column for each of OUTCOMES. A row without a view pairs with each view."""
    key = ROW_KEY if a.has_views and b.has_views else ["sample"]
    first, second = (run.table.assign(correct=run.is_correct) for run in (a, b))
    rows = first.merge(second, on=key, suffixes=("", "_b"))
    if b.has_views and not a.has_views:
        rows["view"] = rows["view_b"]
    rows["participant"] = rows["participant"].where(rows["participant"] != "", rows["participant_b"])
    correct_a, correct_b = rows["correct"], rows["correct_b"]
    masks = (correct_a & correct_b, correct_a & ~correct_b, ~correct_a & correct_b, ~correct_a & ~correct_b)
    return rows.assign(**{outcome: mask.astype(int) for outcome, mask in zip(OUTCOMES, masks, strict=True)})


def validate_matching_labels(models: list[Predictions]) -> None:
    labels = pd.concat(
        model.table.drop_duplicates("sample")[["sample", "label"]].assign(file=str(model.path)) for model in models
    ).drop_duplicates(["sample", "label"])
    conflicts = labels[labels.duplicated("sample", keep=False)]
    if len(conflicts):
        sample = conflicts["sample"].iloc[0]
        descriptions = (f"{row.label} in {row.file}" for row in conflicts[conflicts["sample"] == sample].itertuples())
        raise UserError(
            f"The files disagree on the labels of {conflicts['sample'].nunique():,} samples. For example, {sample} is "
            f"{' and '.join(descriptions)}. Score all models on the same data, with the same class names."
        )


def format_coverage_note(model: Predictions, reference: Predictions) -> str | None:
    """Describe the samples that only one of the two has, or return None if there are none."""
    if not (model.has_ids and reference.has_ids):
        return None
    compares_views = model.has_views and reference.has_views and not model.variant  # a variant may drop a view
    key, unit = (ROW_KEY, "images") if compares_views else (["sample"], "samples")
    keys, other_keys = (pd.MultiIndex.from_frame(run.table[key]).unique() for run in (model, reference))
    parts = [
        f"{len(extra):,} {unit} only in {name} (such as {' '.join(extra[0]).strip()})"
        for name, extra in ((model.name, keys.difference(other_keys)), (reference.name, other_keys.difference(keys)))
        if len(extra)
    ]
    if not parts:
        return None
    return (
        f"{model.name} and {reference.name} cover different samples: {', and '.join(parts)}. "
        "Each model is scored on all of its samples, and paired comparisons use the common samples."
    )
