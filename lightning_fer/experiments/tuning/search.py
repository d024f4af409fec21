"""Runs Optuna trials, and stores them in a journal that is shared between processes and survives SIGKILL."""

import gc
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
import torch
from filelock import FileLock
from lightning import Callback, Trainer
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from lightning_fer.data.loader import derive_seed
from lightning_fer.engine.config import Config, instantiate, resolve_config
from lightning_fer.engine.trainer import create_trainer, suppress_lightning_warnings
from lightning_fer.errors import UserError
from lightning_fer.experiments.tuning.spaces import SearchSpace
from lightning_fer.training.loading import import_trusted
from lightning_fer.utils.console import suppress_output
from lightning_fer.utils.files import write_text

MIN_CONCURRENT_TRIALS = 4
# The startup counts include only the trials that are visible to the current one.
_SAMPLER_STARTUP_TRIALS = 7
_PRUNER_STARTUP_TRIALS = 3
_PRUNER_WARMUP_EPOCHS = 10


@dataclass(frozen=True)
class HyperparameterSearch:
    """Trial `index` is sampled and pruned with the results of trials 0 to `index - window` only.

    So `window` trials can run at once, and no result depends on the order in which they end.
    """

    journal: Path
    space: SearchSpace
    folds: list[Config]  # the unchanged config, for each fold
    window: int

    def open_study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        lock: Any = FileLock(self.journal.with_suffix(".lock"))  # Optuna's lock would be stale after SIGKILL
        storage = JournalStorage(JournalFileBackend(str(self.journal), lock))
        return optuna.create_study(storage=storage, study_name="search", direction="maximize", load_if_exists=True)

    def score_unchanged_config(self) -> float:
        """Return the reference score for the trials. It is computed once, and cached in the journal."""
        study = self.open_study()
        if "unchanged" not in study.user_attrs:
            study.set_user_attr("unchanged", fmean(_score_config(config) for config in self.folds))
        return study.user_attrs["unchanged"]

    def load_trials(self) -> dict[int, FrozenTrial]:
        """Return the finished trials by index.

        Journals of format 2 store no index, and an interrupted trial in them is running or has failed without an error.
        """
        finished = [
            trial
            for trial in self.open_study().trials
            if trial.state.is_finished() and (trial.state != TrialState.FAIL or "error" in trial.user_attrs)
        ]
        by_index = {trial.user_attrs.get("index", position): trial for position, trial in enumerate(finished)}
        return dict(sorted(by_index.items()))

    def run_trial(self, index: int) -> FrozenTrial:
        """Sample, train and score a trial. It is added to the journal only when it has finished."""
        visible_trials = [trial for other, trial in self.load_trials().items() if other <= index - self.window]
        seed = derive_seed(self.folds[0]["seed_everything"], index)
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_SAMPLER_STARTUP_TRIALS, seed=seed),
            pruner=optuna.pruners.MedianPruner(
                _PRUNER_STARTUP_TRIALS, _PRUNER_WARMUP_EPOCHS if len(self.folds) == 1 else 1
            ),
        )
        study.add_trials(visible_trials)
        trial = study.ask(self.space.distributions)
        trial.set_user_attr("index", index)
        pruning = _PruningCallback(trial, by_epoch=len(self.folds) == 1)
        scores, state = [], TrialState.COMPLETE
        try:
            for fold_index, config in enumerate(self.folds):
                scores.append(_score_config(resolve_config(config, self.space.create_options(trial.params)), pruning))
                if not pruning.by_epoch and fold_index + 1 < len(self.folds):
                    pruning.report_score(fmean(scores), fold_index)
                if pruning.is_pruned:
                    state = TrialState.PRUNED
                    break
            trial.set_user_attr("score", fmean(scores))
        except (UserError, torch.OutOfMemoryError) as error:  # such as a loss that turns NaN
            trial.set_user_attr("error", str(error).partition("\n")[0])
            state = TrialState.FAIL
        objective = fmean(scores) if state == TrialState.COMPLETE else None
        trial.set_user_attr("epochs", pruning.epoch_count)
        frozen_trial = study.tell(trial, objective, state)
        self.open_study().add_trial(frozen_trial)
        return frozen_trial


def repair_journal(path: Path) -> None:
    """Remove the partial lines that a kill or a full disk leaves. Optuna would append to one, and then fail to read it.

    No other process may be using the journal.
    """
    if path.is_file():
        content = path.read_text(encoding="utf-8", errors="replace")
        repaired = "".join(f"{line}\n" for line in content.splitlines() if _is_json(line))
        if repaired != content:
            write_text(path, repaired)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


class _PruningCallback(Callback):
    """Prunes a trial that scores below the median of earlier trials: after an epoch if `by_epoch`, else a fold."""

    def __init__(self, trial: optuna.Trial, by_epoch: bool) -> None:
        self.trial, self.by_epoch = trial, by_epoch
        self.epoch_count, self.is_pruned = 0, False

    def report_score(self, score: float, step: int) -> None:
        self.trial.report(score, step)
        self.is_pruned = self.trial.should_prune()

    def on_train_epoch_end(self, trainer: Trainer, model: Any) -> None:
        self.epoch_count += 1
        if self.by_epoch:
            self.report_score(model.card.history.final_row["val_accuracy"], trainer.current_epoch)
            trainer.should_stop |= self.is_pruned


def _score_config(config: Config, *callbacks: Callback) -> float:
    """Return the final validation accuracy of `fit` with `config`, without saving a run."""
    suppress_lightning_warnings()
    import_trusted(config["trust"])
    model, data, options = instantiate(config)
    configured = options["callbacks"] or []
    options["callbacks"] = [*(configured if isinstance(configured, list) else [configured]), *callbacks]
    with suppress_output():
        data.setup_for_model("fit", model.card)
    model.update_card(name=config["name"])
    create_trainer(options, model, fitting=True, saves=False).fit(model, data)
    score = model.card.history.final_row["val_accuracy"]
    has_images = len(model.inputs) > 1 or model.trains_backbone
    del model, data
    if has_images:
        gc.collect()  # the Trainer and its images are in a reference cycle
    return score
