"""The HTML report of a hyperparameter search."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial

from lightning_fer.reporting import style
from lightning_fer.reporting.document import Document, write_page
from lightning_fer.reporting.style import BLUE, GRAY, ORANGE, create_figure, truncate_label
from lightning_fer.reporting.table_formats import Table
from lightning_fer.reporting.tables import format_percent
from lightning_fer.schema import SYNTHETIC_NOTICE

SCORE_COLUMN = "validation_accuracy"
_MAX_TABLE_ROWS = 10
_MIN_TRIALS_FOR_IMPORTANCE = 10
_MAX_VARIANCE_SHARE = 0.75  # of one trial
_ACCURACY_LABEL = "Validation accuracy (%)"


def write_trials_page(
    directory: Path,
    table: pd.DataFrame,
    trials: Sequence[FrozenTrial],
    baseline_score: float,
    summary_lines: list[str],
    synthetic: bool,
) -> None:
    """Write tune.html. `table` is the content of trials.csv."""
    page = Document(directory, synthetic)
    table = table.dropna(subset=SCORE_COLUMN)
    distributions = trials[0].distributions
    scored_trials = [trial for trial in trials if "score" in trial.user_attrs]
    importance_problem = _describe_importance_problem(table[SCORE_COLUMN].to_numpy(float))
    importances = {} if importance_problem else _compute_importances(scored_trials)
    best = table[table["state"] == "complete"].sort_values(SCORE_COLUMN, ascending=False, kind="stable")[
        :_MAX_TABLE_ROWS
    ]
    rows = [
        [str(row["trial"]), format_percent(row[SCORE_COLUMN]), *(str(row[name]) for name in distributions)]
        for row in best.to_dict("records")
    ]
    importance_caption = "Fraction of the score variance due to each setting (fANOVA). Imprecise with few trials."
    settings_caption = "Each trial's score by setting. Gray trials were pruned, and show the score reached until then."
    ranked = {name: distributions[name] for name in importances or distributions}
    with style.apply_figure_style(distributions):
        sections = {
            "Hyperparameter importance": [
                {"text": f"The search cannot tell which settings matter: {importance_problem}."}
                if importance_problem
                else page.add_figure("importance", _plot_importances(importances), importance_caption),
                page.add_figure("settings", _plot_settings(table, ranked), settings_caption),
            ],
            "Trials": [
                page.add_figure(
                    "history", _plot_history(table, baseline_score), "The scores in the order of the trials."
                ),
                page.add_table("best", Table("Best trials", ["Trial", _ACCURACY_LABEL, *distributions], rows)),
            ],
        }
    page.save_figures(list(distributions))
    footer = "In this page's directory, trials.csv lists every trial, and best.yaml is the config to train."
    write_page(directory / "tune.html", summary_lines, [SYNTHETIC_NOTICE] if synthetic else [], sections, footer=footer)


def _describe_importance_problem(scores: np.ndarray) -> str:
    """Return why `scores` cannot support an estimate of importance, or "" if they can."""
    if len(scores) < _MIN_TRIALS_FOR_IMPORTANCE:
        return f"that takes {_MIN_TRIALS_FOR_IMPORTANCE} scored trials, and it has {len(scores)}. Raise --trials"
    if np.ptp(scores) == 0:
        return "all trials have the same score"
    squared_deviations = np.square(scores - scores.mean())
    if squared_deviations.max() > _MAX_VARIANCE_SHARE * squared_deviations.sum():
        return "one trial accounts for most of the variance of the scores. Raise --trials"
    return ""


def _compute_importances(trials: Sequence[FrozenTrial]) -> dict[str, float]:
    """Compute fANOVA importances including pruned trials, which reveal harmful values but which Optuna would skip."""
    study = optuna.create_study(direction="maximize")
    for trial in trials:
        value = trial.user_attrs["score"]
        study.add_trial(optuna.create_trial(params=trial.params, distributions=trial.distributions, value=value))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _plot_importances(importances: dict[str, float]) -> Figure:
    figure = create_figure(6, 0.7 + 0.3 * len(importances))
    axes = figure.subplots()
    bars = axes.barh(
        list(map(truncate_label, importances)), [100 * value for value in importances.values()], color=BLUE
    )
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set(xlabel="Importance (%)", ylim=(len(importances) - 0.5, -0.5))
    return figure


def _plot_settings(table: pd.DataFrame, distributions: dict[str, Any]) -> Figure:
    columns = min(len(distributions), 3)
    rows = -(-len(distributions) // columns)
    figure = create_figure(0.4 + 3.1 * columns, 2.6 * rows)
    for index, (name, distribution) in enumerate(distributions.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        values = table[name]
        if choices := getattr(distribution, "choices", None):
            values = values.map(choices.index)
            axes.set_xlim(-0.5, len(choices) - 0.5)
            axes.set_xticks(range(len(choices)), list(map(truncate_label, choices)), rotation=35, ha="right", size=8)
        elif distribution.log:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.scatter(values, 100 * table[SCORE_COLUMN], 16, _get_trial_colors(table), alpha=0.75, lw=0)
        axes.set(title=truncate_label(name), ylabel=_ACCURACY_LABEL if index % columns == 0 else "")
    return figure


def _plot_history(table: pd.DataFrame, baseline_score: float) -> Figure:
    figure = create_figure(7, 2.8)
    axes = figure.subplots()
    complete = table[table["state"] == "complete"]
    axes.scatter(table["trial"], 100 * table[SCORE_COLUMN], 16, _get_trial_colors(table), lw=0)
    axes.step(complete["trial"], 100 * complete[SCORE_COLUMN].cummax(), where="post", c=BLUE, lw=1, label="Best so far")
    axes.axhline(100 * baseline_score, c=ORANGE, lw=1, ls="--", label="Baseline")
    axes.set(xlabel="Trial", ylabel=_ACCURACY_LABEL)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def _get_trial_colors(table: pd.DataFrame) -> list[str]:
    return [BLUE if state == "complete" else GRAY for state in table["state"]]
