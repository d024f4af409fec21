"""The table, the figures and the summary lines of an ablation."""

from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_fer.evaluation.results import Entry, Results
from lightning_fer.reporting import captions
from lightning_fer.reporting.captions import SPLIT_NAMES
from lightning_fer.reporting.figures import LEGEND_OPTIONS, create_row_axes
from lightning_fer.reporting.style import BLUE, GRAY, GREEN, ORANGE, SKY, VERMILION, create_figure, truncate_label
from lightning_fer.reporting.table_formats import Table
from lightning_fer.reporting.tables import (
    format_interval,
    format_percent,
    format_seed_score,
    list_mark_notes,
    mark_name,
)

_CURVE_COLORS = (BLUE, ORANGE, GREEN, VERMILION, SKY)
_CURVE_MARKERS = "osD^vP"


def build_ablation_table(results: Results) -> Table:
    """Each model has a row for its base and one for each variant that changes it."""
    scores = {
        "Validation": "validation_accuracy",
        SPLIT_NAMES[results.split]: "accuracy",  # overwrites "Validation" if that is the split
        "Macro F1": "macro_f1",
        "Clip accuracy": "clip_accuracy",
    }
    interval_key, interval_units = _select_interval(results)
    rows, display_names = [], {}
    for row in results.ablation:
        name, base = row["model"], results.models[row["base"] or row["model"]]
        rows.append(
            [
                mark_name(base["name"], base),
                row["variant"],
                str(_count_seeds(results, name)),
                *(format_seed_score(results, name, key) for key in scores.values()),
                format_percent(row["difference"], "+"),
                format_interval(row[interval_key]),
            ]
        )
        display_names[rows[-1][0]] = mark_name(base["display_name"], base)
    table = Table("Ablation, in %", ["Model", "Variant", "Seeds", *scores, "Difference", "95% CI"], rows, names=2)
    table.display_names, table.is_grouped = display_names, True
    for _, indices in groupby(range(len(rows)), key=lambda index: rows[index][0]):
        table.mark_best(scores, list(indices))
    table.drop_empty_columns()
    has_seeds = any(_count_seeds(results, row["model"]) > 1 for row in results.ablation)
    interval_note = f"Its 95% confidence interval (CI) resamples {interval_units} (jackknife)."
    table.caption = captions.join_sentences(
        "Scores are the mean ± standard deviation over seeds." if has_seeds else "",
        f"Difference is the variant's {SPLIT_NAMES[results.split].lower()} accuracy minus the base's, on the same "
        "samples, in percentage points.",
        interval_note if "95% CI" in table.columns else "",
        "" if has_seeds else "Each model was trained once, so the variation between seeds is unknown.",
        *list_mark_notes(table),
    )
    data = captions.describe_data(results, (results.models[row["model"]] for row in results.ablation))
    bold_note = captions.BOLD_NOTE if len(display_names) == 1 else "Each model's best scores are in bold."
    table.latex_caption = f"Ablation: accuracy and macro F1 {data}, in %. {table.caption} {bold_note}"
    return table


def format_ablation_summary(results: Results) -> list[str]:
    """Count the variants whose interval excludes zero."""
    key, units = _select_interval(results)
    if not (intervals := [row[key] for row in results.ablation if row[key]]):
        return []
    better_count, worse_count = sum(low > 0 for low, _ in intervals), sum(high < 0 for _, high in intervals)
    return [
        f"Variants against their base, by 95% intervals over {units}: {better_count} better, {worse_count} worse, "
        f"and {len(intervals) - better_count - worse_count} that could be chance."
    ]


def plot_differences(results: Results) -> Figure | None:
    if not (rows := [row for row in results.ablation if row["difference"] is not None]):
        return None
    figure, axes = create_row_axes([row["model"] for row in rows], "Accuracy minus the base's (percentage points)")
    key, _ = _select_interval(results)
    axes.axvline(0, c=GRAY, lw=1)
    for index, row in enumerate(rows):
        if row[key]:
            axes.hlines(index, *100 * np.array(row[key]), BLUE, lw=2)
        axes.plot(100 * row["difference"], index, "o", c="black", mfc="white")
    return figure


def plot_learning_curve(results: Results) -> Figure | None:
    """Plot the variants that set only --data.train_participants, and their base."""
    curves: dict[str, list[Entry]] = {}
    for row in results.ablation:
        if row["train_participants"] and row["base"]:
            curves.setdefault(row["base"], []).append(row)
    if not (curves := {name: rows for name, rows in curves.items() if len(rows) > 1}):
        return None
    figure = create_figure(5.5, 3.3)
    axes = figure.subplots()
    handles: list[Any] = []
    for index, rows in enumerate(curves.values()):
        rows.sort(key=lambda row: row["train_participants"])
        means = [100 * results.models[row["model"]]["accuracy"] for row in rows]
        deviations = [
            100 * results.seeds[row["model"]]["accuracy"]["sd"] if row["model"] in results.seeds else np.nan
            for row in rows
        ]
        color, marker = _CURVE_COLORS[index % len(_CURVE_COLORS)], _CURVE_MARKERS[index % len(_CURVE_MARKERS)]
        counts = [row["train_participants"] for row in rows]
        handles.append(axes.errorbar(counts, means, deviations, color=color, marker=marker, ms=4, lw=1.2, capsize=2))
    axes.set(xlabel="Training participants", ylabel=f"{SPLIT_NAMES[results.split]} accuracy (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid()
    labels = [truncate_label(results.models[name]["display_name"]) for name in curves]
    figure.legend(handles, labels, **LEGEND_OPTIONS | {"ncols": 2})
    return figure


def _count_seeds(results: Results, name: str) -> int:
    return len(results.seeds[name]["seeds"]) if name in results.seeds else 1


def _select_interval(results: Results) -> tuple[str, str]:
    """Return the key of the interval to show, and what it resamples. Too few participants leave only the samples."""
    key, unit = "difference_ci_participants", "participant"
    if not any(row[key] for row in results.ablation):
        key, unit = "difference_ci", captions.get_sample_unit(results)
    has_seeds = any(row["model"] in results.seeds for row in results.ablation)
    return key, f"{unit}s and seeds" if has_seeds else f"{unit}s"
