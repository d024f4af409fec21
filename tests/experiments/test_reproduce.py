"""`reproduce` and `crossval`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TINY_BACKBONE,
    assert_same_weights,
    create_log,
    load_metrics,
    load_predictions,
    load_weights,
    run_cli,
    run_expecting_error,
)

from lightning_fer.experiments.plan import Plan
from lightning_fer.runs.settings import flatten
from lightning_fer.utils.config_files import CONFIGS

TINY_OVERRIDES = {f"model.{name}": value for name, value in TINY_BACKBONE.items()}


def test_every_bundled_config_is_trained_and_tested(trained):
    variants = {"image_short", "image_paper", "baselines", "baselines_small"}
    expected = {file.stem for file in CONFIGS.glob("*.yaml")} - variants | {
        "logistic_regression",
        "svm",
        "random_forest",
        "gradient_boosting",
        "late_product_lstm",
        "late_all_views_lstm",
        "fusion_plus_sequence",
    }
    models = load_metrics(trained)["models"]
    assert set(models) == expected
    for name, model in models.items():
        rows = load_predictions(trained / name / "version_0/test")
        assert model["accuracy"] == (rows["label"] == rows["predicted"]).mean()


def test_fusion_plus_contains_the_weights_of_image_large_and_fea_plus(trained):
    fused = load_weights(trained / "fusion_plus/version_0")
    for part, name in (("image", "image_large"), ("fea", "fea_plus")):
        prefix = f"network.{part}."
        actual = {key.replace(prefix, "network."): value for key, value in fused.items() if key.startswith(prefix)}
        weights = load_weights(trained / name / "version_0")
        assert_same_weights(actual, {key: value for key, value in weights.items() if key.startswith("network.")})


def test_fusion_plus_takes_image_plus_which_shares_the_recipe_of_image_large():
    plans = (Plan.from_names(["fusion_plus"], image, "mlp", "", {}, {}) for image in ("image", "image_plus"))
    default, small = (dict(flatten(plan.stages[-1].parts["image"].config)) for plan in plans)
    expected = {f"model.{name}" for name in ("backbone", "epochs", "rates", "head_init_scale")}
    assert {key for key in default if default[key] != small[key]} == expected


def test_only_changed_stages_are_retrained(log_run, tmp_path):
    reproduce = (
        "reproduce",
        "--data.root",
        log_run / "log.csv",
        "--stages",
        "[mlp, svm]",
        "--grids",
        "baselines_small",
        "--out",
        "runs",
    )
    run_cli(*reproduce)
    modification_times = {file: file.stat().st_mtime_ns for file in tmp_path.glob("runs/*/version_0/**/*.*")}
    assert run_cli(*reproduce).count("already finished") == 2
    assert run_cli(*reproduce, "--overrides.mlp.model.lr", 0.01).count("already finished") == 1
    assert {file: file.stat().st_mtime_ns for file in modification_times} == modification_times
    assert load_metrics(tmp_path / "runs")["models"]["mlp"]["history"][0]["lr"] == 0.01


def test_invalid_options_fail_before_training(data, tmp_path):
    reproduce = "reproduce", "--data.root", data, "--out", "runs"
    assert "none of these stages" in run_expecting_error(
        *reproduce, "--stages", "image", "--overrides", "{imgae: {model.lr: 1}}"
    )
    assert "no config 'lat_average'" in run_expecting_error(*reproduce, "--stages", "[mlp, lat_average]")
    assert "has no option --model.rate. The nearest is" in run_expecting_error(
        *reproduce, "--stages", "[mlp, late_concat]", "--overrides", "{late_concat: {model.rate: 1}}"
    )
    assert not (tmp_path / "runs").exists()


def test_split_validation_does_not_read_test_set(data_copy, tmp_path):
    for file in (*data_copy.glob("*/test_set/**/*.*"), *data_copy.glob("*/test_set.csv")):
        file.write_text("unreadable")
    overrides = json.dumps({"image": TINY_OVERRIDES, "*": {"trainer.max_epochs": 1}})
    run_cli(
        "reproduce",
        "--data.root",
        data_copy,
        "--stages",
        "[mlp, lstm, image, svm]",
        "--grids",
        "baselines_small",
        "--overrides",
        overrides,
        "--split",
        "validation",
        "--out",
        "runs",
    )
    assert load_metrics(tmp_path / "runs")["split"] == "validation"
    assert not list(tmp_path.glob("runs/**/test"))


def test_seeds_report_mean_standard_deviation_and_ensemble(data, tmp_path):
    Path("wide.yaml").write_text(
        (CONFIGS / "mlp.yaml").read_text().replace("[128, 64]", "[200]").replace("max_epochs: 200", "max_epochs: 9")
    )
    run_cli("reproduce", "--data.root", data, "--stages", "wide.yaml", "--seeds", 3, "--out", "runs")
    seeds = [load_predictions(directory) for directory in tmp_path.glob("runs/**/test")]
    accuracies = [(rows["label"] == rows["predicted"]).mean() for rows in seeds]
    results = load_metrics(tmp_path / "runs")
    assert len({rows["p_anger"][0] for rows in seeds}) == 3
    statistics = results["seeds"]["wide"]["accuracy"]
    assert (statistics["mean"], statistics["sd"]) == pytest.approx((np.mean(accuracies), np.std(accuracies, ddof=1)))
    ensemble_predictions = sum(rows.filter(like="p_") for rows in seeds).idxmax(axis=1).str[2:]
    assert results["models"]["wide ensemble"]["accuracy"] == (ensemble_predictions == seeds[0]["label"]).mean()


def test_fold_test_participants_do_not_affect_training_or_selection(tmp_path):
    """Replacing their data by noise does not change the fold's models."""
    log = create_log(4)
    log.to_csv("log.csv", index=False)
    crossval = (
        "crossval",
        "--config",
        "[mlp, svm]",
        "--grids",
        "baselines_small",
        "--data.root",
        "log.csv",
        "--folds",
        "loo",
        "--overrides.mlp.trainer.max_epochs",
        4,
    )
    run_cli(*crossval, "--out", "first")
    folds = json.loads(Path("first/folds.json").read_text())
    assert sorted(name for fold in folds for name in fold["test"]) == ["P0", "P1", "P2", "P3"]
    pooled = load_predictions(tmp_path / "first/pooled/mlp")
    assert len(pooled) == pooled["sample"].nunique() == load_metrics(tmp_path / "first")["models"]["mlp"]["n"] == 4 * 47

    is_test_row = log["Participant"].isin(folds[0]["test"])
    log.loc[is_test_row, log.columns[2:-1]] = np.random.default_rng(0).random((is_test_row.sum(), 63))
    log.to_csv("log.csv", index=False)
    run_cli(*crossval, "--out", "second")
    for fold, is_unchanged in (("fold_1", True), ("fold_2", False)):
        curves = (Path(out, fold, "mlp/version_0/metrics.csv").read_text() for out in ("first", "second"))
        assert (len(set(curves)) == 1) == is_unchanged
    assert len({Path(out, "fold_1/svm/version_0/candidates.csv").read_text() for out in ("first", "second")}) == 1


def test_fusion_parts_are_trained_in_each_fold(data, tmp_path):
    image_overrides = TINY_OVERRIDES | {"model.epochs": [1, 0, 0, 0, 0, 0]}
    overrides = json.dumps({"image": image_overrides, "mlp": {"trainer.max_epochs": 2}})
    run_cli(
        "crossval",
        "--config",
        "late_product",
        "--data.root",
        data,
        "--folds",
        2,
        "--overrides",
        overrides,
        "--out",
        "cv",
    )
    for number, fold in enumerate(json.loads(Path("cv/folds.json").read_text()), 1):
        directory = tmp_path / f"cv/fold_{number}/late_product/version_0"
        card = torch.load(directory / "best.ckpt", weights_only=True)["lightning_fer"]
        assert {name for training_set in card["cohorts"] for name in training_set["fitted"]} == set(fold["train"])
        assert set(load_predictions(directory / "test")["participant"]) == set(fold["test"])
        assert pd.Series([*fold["train"], *fold["validation"], *fold["test"]]).is_unique
    assert load_metrics(tmp_path / "cv")["models"]["late_product"]["n"] == 2 * (51 + 21 + 21)


def test_custom_stage_runs_in_slurm_job(log_run, tmp_path, monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    Path("custom.yaml").write_text(
        "{model: {class_path: custom_classes.OwnModel}, data: {class_path: FeaData}, trainer: {max_epochs: 2}}"
    )
    trainer_args = "--trainer.gradient_clip_val", 1, "--trainer.precision", "bf16-mixed"
    run_cli("reproduce", "--data.root", log_run / "log.csv", "--stages", "custom.yaml", *trainer_args, "--out", "runs")
    assert load_metrics(tmp_path / "runs")["models"]["custom"]["n"] == 47
