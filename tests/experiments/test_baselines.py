"""The baseline grid searches, against GridSearchCV."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import skops.io
import torch
import yaml
from helpers import create_log, load_predictions, run_cli, run_expecting_error
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight

from lightning_fer import Predictor, UserError, export_onnx
from lightning_fer.experiments import baselines
from lightning_fer.experiments.baselines import read_grids
from lightning_fer.experiments.grid_search import list_candidates, run_grid_search
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.runs.pipelines import convert_pipeline
from lightning_fer.schema import EMOTIONS, FEA_NAMES
from lightning_fer.training.loading import load_model

TREE_GRID = {"min_samples_split": [2, 4], "min_samples_leaf": [1, 2]}
GRIDS = {
    "logistic_regression": {
        "C": [0.01, 1],
        "max_iter": [10, 100, 1000],
        "solver": ["lbfgs", "saga"],
        "class_weight": [None, "balanced"],
    },
    "svm": {"C": [0.05, 1], "kernel": ["linear", "poly", "rbf"], "degree": [1, 3], "gamma": ["scale", "auto"]},
    "random_forest": {
        "n_estimators": [3, 10],
        "max_depth": [None, 4, 30],
        "criterion": ["entropy", "log_loss"],
        "class_weight": ["balanced"],
        **TREE_GRID,
    },
    "gradient_boosting": {
        "class_weight": ["balanced", None],
        "n_estimators": [2, 6],
        "max_features": ["log2"],
        **TREE_GRID,
    },
}
ESTIMATORS = dict(
    zip(GRIDS, (LogisticRegression, SVC, RandomForestClassifier, GradientBoostingClassifier), strict=True)
)


@pytest.fixture(scope="module")
def search_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("searched")
    run_cli("synth", "--out", directory / "data", "--scale", 0.15)
    (directory / "grids.yaml").write_text(yaml.safe_dump(GRIDS))
    run_cli(
        "baselines",
        "--data.root",
        directory / "data",
        "--config",
        directory / "grids.yaml",
        "--out",
        directory / "runs",
    )
    return directory


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", GRIDS)
def test_candidate_scores_and_best_model_match_grid_search_cv(search_directory, name):
    train, validation, test = (
        pd.read_csv(next(search_directory.rglob(f"{subset}_set.csv"))).sort_values("file_id")
        for subset in ("training", "validation", "test")
    )
    combined, names, grid = pd.concat([train, validation]), list(FEA_NAMES), dict(GRIDS[name])
    fea, labels = combined[names].to_numpy(np.float32).astype(float), combined["Label"].to_numpy()
    weights = np.r_[compute_sample_weight("balanced", train["Label"]), np.ones(len(validation))]
    fit_options = (
        [{"model__sample_weight": weights}, {}] if name == "gradient_boosting" and grid.pop("class_weight") else [{}]
    )
    pipeline = Pipeline([("scale", StandardScaler()), ("model", ESTIMATORS[name](random_state=42))])
    split = PredefinedSplit([-1] * len(train) + [0] * len(validation))
    searches = [
        GridSearchCV(pipeline, {f"model__{key}": grid[key] for key in grid}, cv=split, refit=False).fit(
            fea, labels, **options
        )
        for options in fit_options
    ]

    directory = search_directory / "runs" / name / "version_0"
    np.testing.assert_allclose(
        pd.read_csv(directory / "candidates.csv")["validation_accuracy"],
        np.concatenate([search.cv_results_["mean_test_score"] for search in searches]),
    )
    best, options = max(zip(searches, fit_options, strict=True), key=lambda pair: pair[0].best_score_)
    winner = json.loads((directory / "winner.json").read_text())["parameters"]
    assert {f"model__{key}": winner[key] for key in grid} == best.best_params_
    pipeline.set_params(**best.best_params_).fit(
        fea[: len(train)], train["Label"], **{key: weights[: len(train)] for key in options}
    )
    expected = [EMOTIONS[index] for index in pipeline.predict(test[names].to_numpy())]
    assert load_predictions(directory / "test")["predicted"].tolist() == expected
    assert Predictor.load(directory)(test).idxmax(axis=1).tolist() == expected


def test_boosting_with_n_iter_no_change_matches_grid_search_cv():
    rng = np.random.default_rng(0)
    fea = rng.random((400, 6))
    labels = (fea[:, :3] + 0.5 * rng.random((400, 3))).argmax(1)
    grid = {"learning_rate": [0.5], "n_estimators": [2, 50, 100], "n_iter_no_change": [1, 3]}
    result = run_grid_search("gradient_boosting", grid, (fea[:200], labels[:200]), (fea[200:], labels[200:]), 1)
    expected = GridSearchCV(
        GradientBoostingClassifier(random_state=42), grid, cv=PredefinedSplit([-1] * 200 + [0] * 200), refit=False
    ).fit(StandardScaler().fit(fea[:200]).transform(fea), labels)
    np.testing.assert_allclose(result.candidates["validation_accuracy"], expected.cv_results_["mean_test_score"])
    assert result.best_parameters == expected.best_params_
    largest = result.pipeline.set_params(gradientboostingclassifier__n_estimators=100).fit(fea[:200], labels[:200])
    assert largest[-1].n_estimators_ < 50  # early stopping is active


def test_bundled_grid_sizes_match_paper():
    assert [len(list_candidates(*item)) for item in read_grids("baselines").items()] == [192, 1120, 1620, 2 * 432]


def test_liblinear_tolerates_nearly_constant_feature(tmp_path):
    log = create_log()
    log["CheekSuckL"] = np.where(log["JawDrop"] > 0.5, 1e-20, 0)
    log.to_csv("log.csv", index=False)
    Path("grid.yaml").write_text("logistic_regression: {solver: [liblinear]}")
    run_cli("baselines", "--data.root", "log.csv", "--config", "grid.yaml", "--out", "runs", "--jobs", 1)
    smiles = log[(log["Label"] == "Smile") & (log["JawDrop"] > 0)].assign(CheekSuckL=0.01)
    assert (Predictor.load("runs/logistic_regression")(smiles).idxmax(axis=1) == "smile").mean() > 0.9


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("svm: {C: [-1]}", "The 'C' parameter of SVC must be"),
        ("svm: {color: [red]}", "unexpected keyword argument 'color'"),
        ("svm: {kernel: [precomputed]}", "svm cannot be fitted with"),
        ("knn: {}", "The baselines are logistic_regression, svm"),
    ],
)
def test_invalid_grid_error_names_the_cause(data, grid, cause):
    Path("grid.yaml").write_text(grid)
    assert cause in run_expecting_error("baselines", "--data.root", data, "--config", "grid.yaml", "--jobs", 1)


def test_baseline_file_with_other_objects_is_rejected():
    skops.io.dump({"format": 1, "pipeline": run_cli}, "model.skops")
    with pytest.raises(UserError, match="not a lightning-fer baseline"):
        Predictor.load("model.skops")


CANDIDATES = [
    *(("logistic_regression", {"solver": solver}) for solver in ("lbfgs", "liblinear")),
    *(("svm", {"kernel": kernel, "coef0": 0.3}) for kernel in ("linear", "poly", "rbf", "sigmoid")),
    ("random_forest", {"n_estimators": 7}),
    ("gradient_boosting", {"n_estimators": 5}),
]


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(("name", "candidate"), CANDIDATES)
def test_stored_and_exported_baseline_matches_scikit_learn(name, candidate, classes):
    rng = np.random.default_rng(classes)
    fea = rng.random((400, 63), np.float32).round(2)  # so that many values lie next to a threshold
    labels = (fea[:, :classes] + 0.3 * rng.random((400, classes))).argmax(1)
    pipeline = run_grid_search(
        name, {key: [value] for key, value in candidate.items()}, (fea[:150], labels[:150]), (fea, labels), 1
    ).pipeline
    config, tensors = convert_pipeline(pipeline)
    card = ModelCard(name, {"model": config}, list("abcde")[:classes], list(FEA_NAMES))
    model = load_model(Checkpoint(Path(), card, tensors))
    export_onnx(model, "model.onnx")
    exported = onnxruntime.InferenceSession("model.onnx").run(None, {"fea": fea})[0]
    for probabilities in (model(torch.from_numpy(fea)).softmax(1).numpy(), exported):
        assert probabilities.argmax(1).tolist() == pipeline.predict(fea.astype(float)).tolist()
        if name != "svm":
            np.testing.assert_allclose(probabilities, pipeline.predict_proba(fea.astype(float)), atol=1e-5)


def test_baseline_supports_test_predict_export_and_leakage_check(trained, data, tmp_path):
    model = "--ckpt_path", trained / "logistic_regression"
    run_cli("test", *model, "--data.root", data, "--out", "tested", "--report", "false")
    expected = load_predictions(trained / "logistic_regression/version_0/test")
    pd.testing.assert_frame_equal(load_predictions(tmp_path / "tested"), expected)
    run_cli("predict", *model, "--data.root", next(data.rglob("test_set.csv")), "--out", "predicted")
    assert sorted(load_predictions(tmp_path / "predicted")["p_fear"]) == pytest.approx(sorted(expected["p_fear"]))
    assert "model.onnx" in run_cli("export", *model)
    assert "Leakage" in run_expecting_error("test", *model, "--data.root", data, "--data.split", "{test: [3]}")


def test_too_many_rows_are_rejected_and_suggested_thin_works(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_ROWS", 100)
    monkeypatch.setattr(baselines, "_RECOMMENDED_ROWS", 50)
    create_log().to_csv("log.csv", index=False)
    Path("grid.yaml").write_text("svm: {}")
    assert "--thin 3" in run_expecting_error(
        "reproduce", "--data.root", "log.csv", "--stages", "[mlp, svm]", "--out", "out"
    )
    assert not (tmp_path / "out").exists()
    run_cli("baselines", "--data.root", "log.csv", "--config", "grid.yaml", "--thin", 3, "--out", "out", "--jobs", 1)
    assert len(load_predictions(tmp_path / "out/svm/version_0/test")) == 47
    assert skops.io.load("out/svm/version_0/model.skops")["pipeline"][0].n_samples_seen_ == 47
