"""`tune`, and reports on several variants of one config."""

import json
import time
from pathlib import Path

import pandas as pd
import pytest
import yaml
from forked import ForkedCommand
from helpers import (
    TINY_BACKBONE,
    get_fusion_args,
    get_shared_path,
    load_metrics,
    run_cli,
    run_expecting_error,
)
from optuna.distributions import IntDistribution
from optuna.trial import create_trial

from lightning_fer import FeaModel
from lightning_fer.experiments.plan import Plan
from lightning_fer.experiments.tuning.spaces import SearchSpace
from lightning_fer.reporting.trials_page import write_trials_page
from lightning_fer.utils.config_files import CONFIGS

TWO_EPOCHS = "--trainer.max_epochs", 2


def write_search_space(text):
    Path("space.yaml").write_text(text)
    return "--space", "space.yaml"


def load_best_validation_accuracy(directory):
    return pd.read_csv(Path(directory, "metrics.csv"))["val_accuracy"].max()


@pytest.mark.figures
def test_killed_search_resumes_and_fit_reproduces_best_trial(tmp_path):
    data = "--data.root", get_shared_path("ravdess") / "action_units.csv", "--data.features", "AU*"
    tune = "tune", "--config", "mlp", *data, "--trainer.max_epochs", 14, "--trials", 10, "--out", "out"
    command = ForkedCommand(*tune, "--jobs", 1)
    while "Trial 5 of" not in command.output and command.process.is_alive():
        time.sleep(0.1)
    command.wait(timeout_s=0.1)
    first_trial_lines = [line for line in command.output.splitlines() if line.startswith("Trial")]
    assert len(first_trial_lines) >= 5
    assert "Trial 5 of" not in run_cli(*tune)
    trials = pd.read_csv("out/trials.csv")
    assert trials["trial"].tolist() == [*range(1, 11)] and trials["model.lr"].is_unique
    assert all(
        f"{score:.2%}" in line for score, line in zip(trials["validation_accuracy"], first_trial_lines, strict=False)
    )
    is_pruned = trials["state"] == "pruned"
    assert is_pruned.any() and (trials["epochs"][is_pruned] <= 14).all() and trials["epochs"][is_pruned].min() < 14
    assert "fANOVA" in Path("out/tune.html").read_text(encoding="utf-8")

    run_cli("fit", "--config", "out/best.yaml", "--out", "best")
    run_cli("fit", "--config", "mlp", *data, "--trainer.max_epochs", 14, "--out", "untuned")
    assert load_best_validation_accuracy("best") == pytest.approx(trials["validation_accuracy"][~is_pruned].max())
    assert load_best_validation_accuracy("best") > load_best_validation_accuracy("untuned")
    assert "other settings" in run_expecting_error(*tune, *write_search_space("model.lr: [0.1]"))


def test_cross_validated_search_on_two_devices_does_not_read_test_set(data_copy):
    for file in (*data_copy.glob("*/test_set/**/*.*"), *data_copy.glob("*/test_set.csv")):
        file.write_text("unreadable")
    Path("out").mkdir()
    Path("out/best.yaml").write_text("user content")
    tune = (
        "tune",
        "--config",
        "lstm",
        "--data.root",
        data_copy,
        "--folds",
        2,
        "--trials",
        3,
        *TWO_EPOCHS,
        "--out",
        "out",
    )
    assert "is not from lightning-fer" in run_expecting_error(*tune)
    Path("out/best.yaml").unlink()
    assert "mean of 2 folds" in run_cli(*tune, "--trainer.devices", 2, "--trainer.accelerator", "cpu")
    trials = pd.read_csv("out/trials.csv")
    assert trials["epochs"].tolist() == [4] * 3 and trials["model.lr"].is_unique
    assert trials["note"].str.startswith("Synthetic").all()
    best = yaml.safe_load(Path("out/best.yaml").read_text())
    assert best["data"]["init_args"]["split"] is None and "devices" not in best["trainer"]


def test_fusion_search_reuses_trained_parts_and_feature_cache(trained, data):
    before = sorted((trained / "cache").glob("*.safetensors"))
    run_cli(
        "tune",
        "--config",
        "intermediate_concat",
        "--data.root",
        data,
        *get_fusion_args(trained),
        "--trials",
        2,
        *TWO_EPOCHS,
        "--out",
        "out",
    )
    assert sorted((trained / "cache").glob("*.safetensors")) == before
    assert not list(Path().rglob("*.safetensors")) + list(Path().rglob("*.ckpt"))
    assert "The run is in" in run_cli("fit", "--config", "out/best.yaml")


def test_fusion_parts_are_trained_in_each_fold(data):
    image = yaml.safe_load((CONFIGS / "image.yaml").read_text())
    image["model"]["init_args"] |= TINY_BACKBONE | {"epochs": [1, 0, 0, 0, 0, 0]}
    Path("tiny.yaml").write_text(json.dumps(image))
    options = "--image", "tiny.yaml", "--folds", 2, "--trials", 1, "--model.draws", 1, *TWO_EPOCHS, "--out", "out"
    assert "--model.image_ckpt RUN" in run_cli("tune", "--config", "late_concat", "--data.root", data, *options)
    first, second = (FeaModel.load_from_checkpoint(f"out/fold_{n}/mlp").card.provenance.split for n in (1, 2))
    assert first.keys() == second.keys() and all(
        {first[participant], second[participant]} == {"train", "validation"} for participant in first
    )
    assert not first.keys() & {file.name.split("-")[2] for file in data.glob("*-sfea/test_set/*/*")}


@pytest.mark.parametrize("config", ["fea_plus", "image", "image_plus", "late_weighted", "intermediate_bilinear"])
def test_each_model_family_has_a_valid_default_space(config):
    assert (
        len(SearchSpace(None, Plan.from_names([config], "image", "mlp", "", {}, {}).stages[-1].config).distributions)
        > 2
    )


def test_invalid_space_is_rejected_and_failed_trials_are_recorded(log_run):
    tune = "tune", "--data.root", log_run / "log.csv", "--trials", 4, *TWO_EPOCHS, "--out", "out", "--config"
    for text, message in (
        ("model.rate: [1]", "space.yaml is not valid for the config. FeaModel has no option --model.rate"),
        ("model.lr: 0.1", "list of choices"),
        ("model.lr: {low: 1, high: 0.1}", "list of choices"),
        ("data.split_seed: [1, 2]", "cannot be searched"),
    ):
        assert message in run_expecting_error(*tune, "mlp", *write_search_space(text))
    assert "no settings" in run_expecting_error(*tune, "late_product")
    assert "`baselines`" in run_expecting_error(*tune, "svm")
    assert not Path("out").exists()
    run_cli(
        *tune,
        "mlp",
        *write_search_space("model:\n  init_args:\n    lr: {low: 1e-3, high: 1e-2}\n    dropout: [0.1, 7]"),
    )
    trials = pd.read_csv("out/trials.csv")
    assert len(trials) == 4 and (trials["state"] == "failed").equals(trials["model.dropout"] == 7)
    assert set(trials["state"]) == {"complete", "failed"} and trials["model.lr"].between(1e-3, 1e-2).all()


def test_search_resumes_after_a_partial_journal_line(log_run):
    tune = "tune", "--config", "mlp", "--data.root", log_run / "log.csv", *TWO_EPOCHS, "--jobs", 1, "--out", "out"
    run_cli(*tune, "--trials", 2)
    expected, journal = pd.read_csv("out/trials.csv"), Path("out/search/journal.log")
    content = journal.read_bytes()
    journal.write_bytes(content[: content.rindex(b'"index"')])  # in trial 2
    output = run_cli(*tune, "--trials", 2)
    assert "takes 10 scored trials, and it has 2" in Path("out/tune.html").read_text(encoding="utf-8")
    assert "Trial 1 of" not in output and "Trial 2 of" in output
    pd.testing.assert_frame_equal(pd.read_csv("out/trials.csv"), expected)


@pytest.mark.parametrize(("lowest_score", "has_importance"), [(0.59, True), (0.2, False)])
def test_importance_is_not_estimated_from_one_outlier(tmp_path, lowest_score, has_importance):
    scores, distributions = [lowest_score, *(0.6 + index / 100 for index in range(11))], {"x": IntDistribution(0, 11)}
    trials = [
        create_trial(params={"x": index}, distributions=distributions, value=score, user_attrs={"score": score})
        for index, score in enumerate(scores)
    ]
    table = pd.DataFrame({"trial": range(12), "state": "complete", "validation_accuracy": scores, "x": range(12)})
    write_trials_page(tmp_path, table, trials, 0.6, ["Summary"], False)
    page = Path("tune.html").read_text(encoding="utf-8")
    assert ("fANOVA" in page, "one trial accounts" in page) == (has_importance, not has_importance)


def test_report_names_variants_by_their_settings(log_run, tmp_path):
    data = "--data.root", log_run / "log.csv"
    for options in ((), ("--model.lr", 0.03), ("--model.lr", 0.03, "--model.hidden", "[16]")):
        directory = run_cli("fit", "--config", "mlp", *data, *TWO_EPOCHS, *options).split()[-1]
        for command in ("validate", "test"):
            run_cli(command, "--ckpt_path", directory, *data, "--report", "false")
    assert "`validate`" in run_cli("report", "checkpoints/mlp", "--out", "tested")
    assert "`validate`" not in run_cli("report", *Path("checkpoints").rglob("validation"), "--out", "validated")
    assert list(load_metrics(tmp_path / "tested")["models"]) == [
        "mlp (hidden [128, 64], lr 0.001)",
        "mlp (hidden [128, 64], lr 0.03)",
        "mlp (hidden [16], lr 0.03)",
    ]
    assert r"\label{tab:summary}" in Path("tested/tables/summary.tex").read_text()
