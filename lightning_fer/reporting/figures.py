"""The figures of a report."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_fer.evaluation.comparisons import OUTCOMES
from lightning_fer.evaluation.results import Entry, Results
from lightning_fer.reporting.captions import SPLIT_NAMES, has_participant_groups
from lightning_fer.reporting.style import BLUE, GRAY, GREEN, ORANGE, SKY, create_figure, truncate_label
from lightning_fer.reporting.tables import mark_name

LEGEND_OPTIONS: dict[str, Any] = {"loc": "outside upper right", "ncols": 4, "columnspacing": 1.2, "fontsize": 8.5}
_MAX_ANNOTATED_CLASSES = 15  # larger confusion matrices show no counts


def plot_accuracy(results: Results) -> Figure:
    figure, axes = _create_model_axes(results.models)
    handles = {}
    for row, model in enumerate(results.models.values()):
        for key, label, color, width in (
            ("accuracy_ci_participants", "95% CI by participant", SKY, 1.5),
            ("accuracy_ci", "95% CI by sample", BLUE, 4),
        ):
            if model[key] and not (model["frames"] and key == "accuracy_ci"):
                handles[label] = axes.hlines(row, *100 * np.array(model[key]), color, lw=width)
        if model["validation_accuracy"] is not None and results.split != "validation":
            (handles["Validation"],) = axes.plot(100 * model["validation_accuracy"], row, "D", c=ORANGE, ms=4.5)
        (handles[SPLIT_NAMES[results.split]],) = axes.plot(100 * model["accuracy"], row, "o", c="black", mfc="white")
    figure.legend(list(handles.values())[::-1], list(handles)[::-1], **LEGEND_OPTIONS)
    return figure


def plot_participants(results: Results) -> Figure | None:
    if not (models := {name: model for name, model in results.models.items() if has_participant_groups(model)}):
        return None
    figure, axes = _create_model_axes(models)
    for row, model in enumerate(models.values()):
        scores = [100 * entry["accuracy"] for entry in model["by_participant"].values()]
        (participant_marker,) = axes.plot(scores, [row] * len(scores), "o", c=BLUE, alpha=0.45, mew=0)
        (overall_marker,) = axes.plot(100 * model["accuracy"], row, "|", c="black", ms=13, mew=1.5)
    figure.legend([participant_marker, overall_marker], ["One participant", "All"], **LEGEND_OPTIONS)
    return figure


def plot_confusion(model: Entry) -> Figure:
    counts = np.array(model["confusion"])
    classes = list(map(truncate_label, model["classes"]))
    side = min(1.6 + 0.38 * len(classes), 16)
    figure = create_figure(side + 0.2, side)
    axes = figure.subplots()
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    axes.pcolormesh(*[np.arange(len(classes))] * 2, fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts) if len(classes) <= _MAX_ANNOTATED_CLASSES else ():
        color = "white" if fractions[row, column] > 0.55 else "black"
        color = color if count else GRAY
        axes.text(column, row, f"{count:.0f}", ha="center", va="center", color=color, size=8, in_layout=False)
    axes.set_xticks(range(len(classes)), classes, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlabel="Predicted", ylabel="Label", title=truncate_label(model["name"]), ylim=(len(classes) - 0.5, -0.5))
    return figure


def plot_reliability(results: Results) -> Figure | None:
    if not (models := results.select_models_with("reliability")):
        return None
    columns = min(len(models), 4)
    rows = math.ceil(len(models) / columns)
    figure = create_figure(0.5 + 2.1 * columns, 0.5 + 1.9 * rows)
    for index, (name, model) in enumerate(models.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        bins = pd.DataFrame(model["reliability"])
        axes.plot([0, 100], [0, 100], ":", c=GRAY)
        points = 100 * bins["confidence"], 100 * bins["accuracy"]
        axes.plot(*points, c=BLUE, lw=1)
        axes.scatter(*points, 6 + 120 * bins["n"] / model["n"], BLUE, clip_on=False)
        axes.set(xticks=[0, 50, 100], yticks=[0, 50, 100], xlim=(0, 102), ylim=(0, 102))
        axes.set_title(truncate_label(name), size=8)
        axes.set_xlabel("Confidence (%)" if index + columns >= len(models) else "")
        axes.set_ylabel("Accuracy (%)" if index % columns == 0 else "")
    return figure


def plot_agreement(pair: Entry) -> Figure:
    """The paper's Fig. 4: a stacked bar for each class and view."""
    counts = pd.DataFrame(pair["by_class_and_view"])
    class_indices, classes = pd.factorize(counts["label"])
    view_indices, views = pd.factorize(counts["view"], sort=True)
    width = 0.8 / len(views)
    x = class_indices + (view_indices - (len(views) - 1) / 2) * width
    figure = create_figure(min(max(7, 0.6 * len(classes)), 30), 3.3)
    axes = figure.subplots()
    tops = counts[list(OUTCOMES)].cumsum(axis=1)
    bars = []
    for outcome, color in zip(OUTCOMES, (BLUE, ORANGE, SKY, "#D9DBDF"), strict=True):
        bars.append(axes.bar(x, counts[outcome], 0.94 * width, tops[outcome] - counts[outcome], color=color))
        font_color = "white" if outcome == "both" else "black"
        for center, top, count in zip(x, tops[outcome], counts[outcome], strict=True):
            if count > tops.max(axis=None) / 18:  # smaller segments cannot fit a label
                label = f"{count:.0f}"
                axes.text(
                    center, top - count / 2, label, ha="center", va="center", size=7.5, c=font_color, in_layout=False
                )
    axes.set_xticks(range(len(classes)), list(map(truncate_label, classes)))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(ylabel="Samples", xlabel=f"Bars of each class: {', '.join(views)}" if len(views) > 1 else "")
    labels = ["Both correct", f"Only {truncate_label(pair['a'])}", f"Only {truncate_label(pair['b'])}", "Neither"]
    figure.legend([bar[0] for bar in bars], labels, **LEGEND_OPTIONS)
    return figure


def plot_distribution(results: Results) -> Figure | None:
    """The paper's Fig. 3: samples by class and split, for the first model that has a distribution."""
    if (model := next(iter(results.select_models_with("distribution").values()), None)) is None:
        return None
    table = pd.DataFrame(model["distribution"]).fillna(0).astype(int).sort_index()
    figure = create_figure(min(max(7, 0.6 * len(table)), 30), 2.8)
    axes = figure.subplots()
    width = 0.8 / table.shape[1]
    label_options: dict[str, Any] = {"rotation": 90, "padding": 2} if table.max(axis=None) >= 1000 else {}
    for index, (split, color) in enumerate(zip(table, (BLUE, ORANGE, GREEN), strict=False)):
        x = np.arange(len(table)) + (index - (table.shape[1] - 1) / 2) * width
        axes.bar_label(axes.bar(x, table[split], width, color=color, label=split), size=7, **label_options)
    axes.set_xticks(range(len(table)), list(map(truncate_label, table.index)))
    axes.set_ylabel("Samples")
    axes.margins(y=0.15)
    figure.legend(**LEGEND_OPTIONS)
    return figure


def plot_training_curves(model: Entry) -> Figure | None:
    """Plot accuracy and loss by epoch, omitting metrics that the model did not log."""
    if len(model["history"]) < 2:
        return None
    history = pd.DataFrame(model["history"]).set_index("epoch")
    starts = history.index[history["phase"].diff() != 0]
    is_weighted = model["versions"].get("lightning-fer") == "0.1.0"
    train_label = "Training (class-weighted loss)" if is_weighted else "Training"
    handles = {}
    figure = create_figure(7, 2.5)
    for axes, key, scale, label in zip(
        figure.subplots(1, 2), ("accuracy", "loss"), (100, 1), ("Accuracy (%)", "Loss"), strict=True
    ):
        for column, name, color in ((f"train_{key}", train_label, BLUE), (f"val_{key}", "Validation", ORANGE)):
            if column in history and history[column].notna().any():
                (handles[name],) = axes.plot(scale * history[column].dropna().astype(float), c=color, lw=1.2)
        for start in starts if len(starts) > 1 else ():
            axes.axvline(start - 0.5, c=GRAY, lw=0.6, ls=":")
            phase = history["phase"][start]
            axes.text(start - 0.5, 1, phase, transform=axes.get_xaxis_transform(), size=7, va="bottom")
        axes.set(xlabel="Epoch (phases on top)" if len(starts) > 1 else "Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.legend(list(handles.values()), list(handles), **LEGEND_OPTIONS)
    return figure


def create_row_axes(names: list[str], x_label: str) -> tuple[Figure, Any]:
    """Return a figure with a row for each of `names`, from the top."""
    figure = create_figure(8, 1.1 + 0.25 * len(names))
    axes = figure.subplots()
    axes.set_yticks(range(len(names)), list(map(truncate_label, names)))
    axes.set(xlabel=x_label, ylim=(len(names) - 0.4, -0.6))
    axes.grid()
    return figure, axes


def _create_model_axes(models: dict[str, Entry]) -> tuple[Figure, Any]:
    return create_row_axes([mark_name(name, model) for name, model in models.items()], "Accuracy (%)")
