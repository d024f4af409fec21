"""A grid search that gives GridSearchCV's scores, but fits each distinct model only once."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ParameterGrid
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight

from lightning_fer.errors import UserError
from lightning_fer.internals.boosting import use_fast_leaf_updates
from lightning_fer.internals.sklearn_private import check_parameters
from lightning_fer.utils.console import create_progress_bar
from lightning_fer.utils.process_pool import map_unordered

Candidate = dict[str, Any]
LabeledArrays = tuple[np.ndarray, np.ndarray]  # features and class indices

ESTIMATORS = {
    "logistic_regression": LogisticRegression,
    "svm": SVC,
    "random_forest": RandomForestClassifier,
    "gradient_boosting": GradientBoostingClassifier,
}
SEED = 42
# Upper bounds that a fitted model does not necessarily reach.
_LIMIT_PARAMETERS = {"logistic_regression": "max_iter", "random_forest": "max_depth"}
# A column with a lower standard deviation in training is not scaled: a later value of 0.01 could become 1e19.
_MIN_STD = 1e-4


@dataclass
class GridSearchResult:
    candidates: pd.DataFrame  # in the grid's order, with validation_accuracy and converged
    best_parameters: Candidate
    pipeline: Pipeline


def list_candidates(name: str, grid: dict[str, list]) -> list[Candidate]:
    """Return the candidates in ParameterGrid's order. For gradient boosting, class_weight is the outermost loop."""
    try:
        if name == "gradient_boosting" and "class_weight" in grid:
            candidates = list(ParameterGrid([grid | {"class_weight": [weight]} for weight in grid["class_weight"]]))
        else:
            candidates = list(ParameterGrid(grid))
        for candidate in candidates:
            check_parameters(_create_estimator(name, candidate))
    except (TypeError, ValueError) as error:
        raise UserError(f"The grid of {name} is not valid: {error} Correct the config.") from error
    return candidates


def run_grid_search(
    name: str, grid: dict[str, list], train: LabeledArrays, validation: LabeledArrays, jobs: int
) -> GridSearchResult:
    scaler = StandardScaler().fit(train[0].astype(float))
    scaler.scale_[scaler.scale_ < _MIN_STD] = 1
    train, validation = ((scaler.transform(fea.astype(float)), labels) for fea, labels in (train, validation))

    candidates = list_candidates(name, grid)
    groups: dict[str, dict[int, Candidate]] = {}
    for index, candidate in enumerate(candidates):
        groups.setdefault(repr(_get_equivalence_key(name, candidate)), {})[index] = candidate
    # The slowest fits start first, so that none runs alone at the end.
    sorted_groups = sorted(groups.values(), key=lambda group: -_estimate_cost(group[min(group)]))
    score_group = partial(_score_group, name, train=train, validation=validation)
    group_rows = map_unordered(score_group, sorted_groups, jobs, __name__)
    table = pd.DataFrame([{key: str(value) for key, value in candidate.items()} for candidate in candidates])
    rows = sorted(
        row for group in create_progress_bar(group_rows, name, total=len(groups), unit="fit") for row in group
    )
    results = pd.DataFrame([row[1:] for row in rows], columns=["validation_accuracy", "converged"])
    best = candidates[results["validation_accuracy"].idxmax()]
    return GridSearchResult(table.join(results), best, make_pipeline(scaler, _fit_candidate(name, best, train)[0]))


def _create_estimator(name: str, candidate: Candidate) -> Any:
    excluded = ("class_weight",) if name == "gradient_boosting" else ()
    parameters = {key: value for key, value in candidate.items() if key not in excluded}
    return ESTIMATORS[name](**{"random_state": SEED} | parameters)


def _estimate_cost(candidate: Candidate) -> float:
    """Only the order matters: deep trees on all features are slowest, and so are stochastic solvers."""
    feature_factor = 5 if candidate.get("max_features", "") is None else 1
    solver_factor = 5 if candidate.get("solver") in ("sag", "saga") else 1
    return (candidate.get("max_depth") or 20) * feature_factor * solver_factor


def _get_equivalence_key(name: str, candidate: Candidate) -> Candidate:
    """Return parameters that are equal for candidates that differ only in n_estimators, a limit or unused values."""
    parameters = _create_estimator(name, candidate).get_params() | candidate
    parameters |= {"n_estimators": None, _LIMIT_PARAMETERS.get(name, ""): None}
    if parameters.get("kernel") != "poly":
        parameters["degree"] = None
    if parameters.get("kernel") == "linear":
        parameters["gamma"] = None
    if parameters.get("criterion") == "log_loss":
        parameters["criterion"] = "entropy"
    split, leaf = parameters.get("min_samples_split"), parameters.get("min_samples_leaf")
    if isinstance(split, int) and isinstance(leaf, int):  # a split needs 2 * min_samples_leaf samples anyway
        parameters["min_samples_split"] = max(split, 2 * leaf)
    return parameters


def _fit_candidate(name: str, candidate: Candidate, train: LabeledArrays) -> tuple[Any, bool]:
    """Return the fitted model, and whether it converged."""
    model, options = _create_estimator(name, candidate), {}
    if candidate.get("solver") == "liblinear":  # one-vs-rest was implicit in the paper's scikit-learn version
        model = OneVsRestClassifier(model)
    if name == "gradient_boosting" and candidate.get("class_weight"):
        options["sample_weight"] = compute_sample_weight(candidate["class_weight"], train[1])
    skip_checks = config_context(assume_finite=True, skip_parameter_validation=True)  # else repeated for each tree
    fast_updates = use_fast_leaf_updates(model, train[1])
    with warnings.catch_warnings(record=True, action="always") as caught, skip_checks, fast_updates:
        try:
            model.fit(*train, **options)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} cannot be fitted with {candidate}: {error} Change the grid.") from error
    return model, not any(issubclass(warning.category, ConvergenceWarning) for warning in caught)


def _score_group(
    name: str, group: dict[int, Candidate], train: LabeledArrays, validation: LabeledArrays
) -> list[tuple]:
    """Return each candidate's index, accuracy and convergence.

    Limits are processed in descending order, and a model that stayed below the next limit is reused. A smaller
    ensemble is evaluated as the first trees of the largest.
    """
    limit_name = _LIMIT_PARAMETERS.get(name, "")
    limits = {index: _create_estimator(name, group[index]).get_params().get(limit_name) or math.inf for index in group}
    tree_counts = {candidate.get("n_estimators") for candidate in group.values()}
    max_tree_count = max(count or 0 for count in tree_counts)
    ensemble_options = {"n_estimators": max_tree_count} if max_tree_count else {}
    rows, fitted_size = [], math.inf
    for limit in sorted(set(limits.values()), reverse=True):
        indices = [index for index in group if limits[index] == limit]
        if fitted_size >= limit:
            model, converged = _fit_candidate(name, group[indices[0]] | ensemble_options, train)
            fitted_size = _get_fitted_size(model)
            accuracies = _compute_accuracies(model, tree_counts, validation)
        rows += [(index, accuracies[group[index].get("n_estimators")], converged) for index in indices]
    return rows


def _get_fitted_size(model: Any) -> float:
    """Return a logistic regression's iteration count plus 1, a forest's maximum depth, or else infinity."""
    if isinstance(model, RandomForestClassifier):
        return max(tree.get_depth() for tree in model.estimators_)
    parts = model.estimators_ if isinstance(model, OneVsRestClassifier) else [model]
    return max(part.n_iter_.max() + 1 for part in parts) if isinstance(parts[0], LogisticRegression) else math.inf


def _compute_accuracies(model: Any, tree_counts: set[int | None], validation: LabeledArrays) -> dict[int | None, float]:
    fea, labels = validation
    if tree_counts == {None}:
        return {None: (model.predict(fea) == labels).mean()}
    if isinstance(model, GradientBoostingClassifier):
        stages = model.staged_predict(fea)
    else:
        votes = accumulate(tree.predict_proba(fea.astype(np.float32), check_input=False) for tree in model.estimators_)
        stages = (model.classes_[(total / size).argmax(1)] for size, total in enumerate(votes, 1))
    accuracies = [(predicted == labels).mean() for predicted in stages]
    # With n_iter_no_change, boosting stops early, and every larger ensemble is the last one.
    return {count: accuracies[:count][-1] for count in tree_counts}
