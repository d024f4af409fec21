"""The tasks of a hyperparameter search, and its outputs: trials.csv, best.yaml and tune.html."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from lightning import Trainer
from optuna.trial import FrozenTrial, TrialState

from lightning_fer.engine.config import Config, resolve_config
from lightning_fer.engine.trainer import TRAINER_DEFAULTS
from lightning_fer.errors import UserError
from lightning_fer.experiments.resources import Resource
from lightning_fer.experiments.scheduler import Task
from lightning_fer.experiments.tuning.search import HyperparameterSearch
from lightning_fer.experiments.tuning.spaces import SearchSpace
from lightning_fer.reporting.table_formats import write_csv
from lightning_fer.reporting.tables import format_percent
from lightning_fer.reporting.trials_page import SCORE_COLUMN, write_trials_page
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import write_text
from lightning_fer.utils.hyperparameters import get_default_arguments
from lightning_fer.utils.output_directory import OutputDirectory

_STATE_NAMES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def create_search_tasks(
    search: HyperparameterSearch, count: int, first_resource: Resource, resource: Resource
) -> list[Task]:
    """Return the task for the unchanged config, and one for each of `count` trials that has not finished."""
    first_task = Task(search.folds[0]["name"], partial(_report_unchanged_config, search), first_resource)
    finished_trials = search.load_trials()
    tasks: dict[int, Task] = {}
    for index in range(count):
        if index not in finished_trials:
            visible_tasks = [task for other, task in tasks.items() if other <= index - search.window]
            # The last `window` of them suffice, because the last one depends on all before those.
            dependencies = [first_task, *visible_tasks[-search.window :]]
            function = partial(_report_trial, search, index)
            tasks[index] = Task(f"Trial {index + 1} of {count}", function, resource, dependencies)
    return [first_task, *tasks.values()]


def _report_unchanged_config(search: HyperparameterSearch) -> None:
    print_lines(
        f"The unchanged config has a validation accuracy of {format_percent(search.score_unchanged_config())}%."
    )


def _report_trial(search: HyperparameterSearch, index: int, *_: None) -> None:
    print_lines(_describe_trial(search.run_trial(index), search.space))


def _describe_trial(trial: FrozenTrial, space: SearchSpace) -> str:
    settings = _format_options(space.create_options(trial.params))
    if trial.state == TrialState.FAIL:
        return f"failed with {settings}. {trial.user_attrs['error']}"
    pruned = " when pruned" if trial.state == TrialState.PRUNED else ""
    return f"{format_percent(trial.user_attrs['score'])}%{pruned}, with {settings}"


def write_search_results(search: HyperparameterSearch, base_config: Config, out: Path, synthetic: bool) -> None:
    """Write the outputs and print a summary. best.yaml is `base_config` with the best trial's options."""
    trials_by_index = search.load_trials()
    base_score = search.score_unchanged_config()
    trials = list(trials_by_index.values())
    table = pd.DataFrame(_create_row(index + 1, trial, search.space) for index, trial in trials_by_index.items())
    completed = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    if not completed:
        raise UserError(f"Every trial has failed. {table['error'][0]} Fix the search space, and choose another --out.")
    best = max(completed, key=lambda trial: trial.user_attrs["score"])
    score, options = best.user_attrs["score"], search.space.create_options(best.params)
    name = base_config["name"]
    fold_note = f", as the mean of {len(search.folds)} folds" if len(search.folds) > 1 else ""
    summary = [
        f"The best of {len(trials)} trials has a validation accuracy of {format_percent(score)}%{fold_note}.",
        f"Its settings are {_format_options(options)}.",
        f"Unchanged, {name} has {format_percent(base_score)}%"
        + ("." if score > base_score else ", so best.yaml keeps it."),
        "The best of many scores is optimistically biased: expect less on new participants. The test set was not used.",
    ]
    best_config: Config = resolve_config(base_config, options if score > base_score else {}) | {"name": f"{name}_tuned"}
    with OutputDirectory(out, "tune").stage_files() as staging:
        write_csv(staging / "trials.csv", table, synthetic)
        text = yaml.safe_dump(_strip_trainer_defaults(best_config), sort_keys=False, allow_unicode=True)
        write_text(staging / "best.yaml", text)
        write_trials_page(staging, table, trials, base_score, summary, synthetic)
    model_options = best_config["model"].get("init_args", {})
    flags = "".join(f" --model.{key} RUN" for key in ("image_ckpt", "fea_ckpt") if model_options.get(key, "") is None)
    print_lines("", *summary, *([SYNTHETIC_NOTICE] if synthetic else []))
    print_lines(f"To train it: lightning-fer fit --config {shlex.quote(str(out / 'best.yaml'))}{flags}")
    print_lines(f"The page is {out / 'tune.html'}")


def _create_row(number: int, trial: FrozenTrial, space: SearchSpace) -> dict[str, Any]:
    options, attributes = space.create_options(trial.params), trial.user_attrs
    values = {name: value if isinstance(value, str) else options[name] for name, value in trial.params.items()}
    outcome = {"epochs": attributes.get("epochs"), "error": attributes.get("error", "")}
    return {
        "trial": number,
        "state": _STATE_NAMES[trial.state],
        SCORE_COLUMN: attributes.get("score"),
        **values,
        **outcome,
    }


def _format_options(options: dict[str, Any]) -> str:
    return ", ".join(f"{name.partition('.')[2]} {value}" for name, value in options.items())


def _strip_trainer_defaults(config: Config) -> Config:
    """Remove the Trainer options that have their default value, and `devices`, so that `fit` uses one device."""
    default = get_default_arguments(Trainer) | TRAINER_DEFAULTS
    changed = {name: value for name, value in config["trainer"].items() if value != default[name] and name != "devices"}
    return config | {"trainer": changed}
