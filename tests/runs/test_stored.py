"""Files of 0.1.0 (commit ce7150f) in format 1, and 0.2.0 (commit 1310c4d) in format 2. They are never regenerated."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TESTS, create_log, load_metrics, load_predictions, run_cli, run_expecting_error

from lightning_fer import FeaModel, FusionModel, ImageModel, Predictor, UserError

MLP = "--config", "mlp", "--model.hidden", "[8]", "--model.lr", 0.02, "--data.batch_size", 16
PARTS = "--model.image_ckpt", "image", "--model.fea_ckpt", "mlp"


def load_rescored_predictions(directory):
    """Earlier releases wrote no clip column."""
    return load_predictions(directory).drop(columns="clip", errors="ignore")


@pytest.fixture
def _format_1_runs(tmp_path):
    """A small study, runs on it, and for each interrupted one the metrics.csv that it would have ended with."""
    with tarfile.open(TESTS / "stored/format_1_runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")


@pytest.fixture
def _format_2_runs(tmp_path):
    """Runs on the same study, and a search that was killed in its fourth trial."""
    with tarfile.open(TESTS / "stored/format_1_runs.tar.xz") as archive:
        archive.extractall(tmp_path, [member for member in archive if member.name.startswith("study")], filter="data")
    with tarfile.open(TESTS / "stored/format_2_runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")


def test_an_mlp_and_an_svm_still_open(tmp_path):
    log, stored = create_log(), shutil.copytree(TESTS / "stored/format_1", tmp_path / "stored")
    log.to_csv("log.csv", index=False)
    run_cli("test", "--ckpt_path", stored / "mlp", "--data.root", "log.csv", "--out", "again", "--report", "false")
    pd.testing.assert_frame_equal(
        load_rescored_predictions(tmp_path / "again"), load_predictions(stored / "mlp/test"), atol=1e-5
    )
    assert "already finished" in run_cli("fit", "--ckpt_path", stored / "mlp", "--data.root", "log.csv")
    expected = load_predictions(stored / "svm/test")
    rows = expected["sample"].str.removeprefix("log:").astype(int)
    np.testing.assert_allclose(Predictor.load(stored / "svm")(log.iloc[rows]), expected.filter(like="p_"), atol=1e-5)
    run_cli("report", stored, "--out", "report")
    assert load_metrics(tmp_path / "report")["models"]["mlp"]["history"]


@pytest.mark.usefixtures("_format_1_runs")
@pytest.mark.parametrize(
    ("name", "model_class"),
    [("image", ImageModel), ("fusion", FusionModel), ("product", FusionModel), ("units", FeaModel)],
)
def test_a_run_predicts_alike_and_stays_finished(tmp_path, name, model_class):
    data_args = "--data.root", "units.csv" if name == "units" else "study"
    run_cli("test", "--ckpt_path", name, *data_args, "--out", "again", "--report", "false")
    pd.testing.assert_frame_equal(
        load_rescored_predictions(tmp_path / "again"), load_predictions(tmp_path / name / "test"), atol=1e-5
    )
    new, old = (json.loads(Path(directory, "about.json").read_text()) for directory in ("again", f"{name}/test"))
    assert all(new[key] == old[key] for key in ("checkpoint", "recipe", "validation_accuracy", "validation_fitted"))
    assert "already finished" in run_cli("fit", "--ckpt_path", name, *data_args)
    assert model_class.load_from_checkpoint(name).classes == ["frown", "jaw open", "rest", "smile"]


@pytest.mark.usefixtures("_format_1_runs")
def test_the_commands_that_made_the_runs_find_them_finished():
    for name, options in (("mlp", (*MLP, "--trainer.max_epochs", 5)), ("product", ("-c", "late_product", *PARTS))):
        assert "already finished" in run_cli("fit", *options, "--data.root", "study", "--out", name)
    assert (
        run_cli("baselines", "--data.root", "study", "--config", "grids.yaml", "--out", "baselines").count("already")
        == 3
    )


@pytest.mark.usefixtures("_format_1_runs")
@pytest.mark.parametrize("name", ["mlp", "image", "fusion"])
def test_an_interrupted_run_ends_as_it_would_have(name):
    resume = "fit", "--ckpt_path", f"interrupted_{name}", "--data.root", "study", "--trainer.accelerator", "cpu"
    assert "Resuming" in run_cli(*resume)
    columns = ["epoch", "phase", "lr", "val_loss"]
    resumed, expected = (pd.read_csv(f"interrupted_{name}{end}")[columns] for end in ("/metrics.csv", ".csv"))
    pd.testing.assert_frame_equal(
        resumed, expected, rtol=1e-2 if name == "fusion" else 1e-4, atol=0
    )  # its cache is bf16


@pytest.mark.usefixtures("_format_1_runs")
@pytest.mark.parametrize("name", ["logistic_regression", "random_forest", "gradient_boosting", "of scikit-learn 1.8"])
def test_a_baseline_predicts_alike(tmp_path, name):
    directory = Path("boosting_sklearn_1_8") if "1.8" in name else Path("baselines", name, "version_0")
    test = "test", "--ckpt_path", directory, "--data.root", "study", "--out", "again", "--report", "false"
    run_cli(*test)
    pd.testing.assert_frame_equal(
        load_rescored_predictions(tmp_path / "again"), load_predictions(directory / "test"), atol=1e-5
    )
    assert "--other_study" in run_expecting_error(*test, "--data.split", "{test: [P0, P1, P2]}")  # it kept no names
    expected = load_predictions(directory / "test")
    rows = pd.read_csv("study/log.csv").iloc[expected["sample"].str.removeprefix("log:").astype(int)]
    np.testing.assert_allclose(Predictor.load(directory)(rows), expected.filter(like="p_"), atol=1e-5)


@pytest.mark.usefixtures("_format_1_runs")
def test_old_results_count_as_ours(tmp_path):
    options = "--ckpt_path", "mlp", "--data.root", "study", "--out", "mlp/test"
    assert "another command's result" in run_expecting_error("predict", *options)
    run_cli("test", *options, "--name", "again")
    assert list(load_metrics(tmp_path / "mlp/test")["models"]) == ["again"]


@pytest.mark.parametrize("model", ["format_1.onnx", "format_2/lstm", "format_2/lstm.onnx"])
def test_exports_and_a_run_of_format_2_predict_alike(tmp_path, model):
    stored = shutil.copytree(TESTS / "stored", tmp_path / "stored")
    create_log().to_csv("log.csv", index=False)
    run_cli("predict", "--ckpt_path", stored / model, "--data.root", "log.csv", "--out", "again")
    expected = load_predictions(stored / ("format_1/mlp" if "1" in model else "format_2/lstm") / "test").set_index(
        "sample"
    )
    actual = load_rescored_predictions(tmp_path / "again").set_index("sample").loc[expected.index]
    pd.testing.assert_frame_equal(actual[list(expected)], expected, atol=1e-5, check_dtype=False)
    if model == "format_2/lstm":
        assert "already finished" in run_cli("fit", "--ckpt_path", stored / model, "--data.root", "log.csv")
        assert "lstm reaches" in run_cli("report", stored / model)


@pytest.mark.usefixtures("_format_2_runs")
@pytest.mark.parametrize("name", ["image", "lstm", "fea_plus", "fusion", "product", "svm/version_0"])
def test_a_run_of_format_2_predicts_alike_and_stays_finished(tmp_path, name):
    run_cli("test", "--ckpt_path", name, "--data.root", "study", "--out", "again", "--report", "false")
    expected = load_predictions(tmp_path / name / "test")
    pd.testing.assert_frame_equal(load_rescored_predictions(tmp_path / "again"), expected, atol=1e-5)
    new, old = (json.loads(Path(directory, "about.json").read_text()) for directory in ("again", f"{name}/test"))
    assert {key: new[key] for key in old if key not in ("format", "importance")}.items() <= old.items()
    if name.startswith("svm"):
        assert "already finished" in run_cli(
            "baselines", "--data.root", "study", "--config", "grids.yaml", "--out", "."
        )
    else:
        assert "already finished" in run_cli("fit", "--ckpt_path", name, "--data.root", "study")


@pytest.mark.usefixtures("_format_2_runs")
def test_the_command_that_made_a_fusion_of_format_2_finds_it_finished():
    parts = "--model.image_ckpt", "image", "--model.fea_ckpt", "fea_plus"
    assert "already finished" in run_cli(
        "fit", "-c", "late_product", *parts, "--data.root", "study", "--out", "product"
    )


@pytest.mark.usefixtures("_format_2_runs")
def test_a_calibrated_model_of_format_2_predicts_alike(tmp_path):
    run_cli("predict", "--ckpt_path", "calibrated", "--data.root", "person.csv", "--out", "again")
    expected = load_predictions(tmp_path / "calibrated/predict")
    pd.testing.assert_frame_equal(load_predictions(tmp_path / "again"), expected, atol=1e-5)
    with pytest.raises(UserError, match="calibrated to"):
        Predictor.load("calibrated").check_participants(["ann", "bob"], "the study")


@pytest.mark.usefixtures("_format_2_runs")
def test_an_interrupted_image_run_of_format_2_ends_as_it_would_have():
    resume = "fit", "--ckpt_path", "interrupted_image", "--data.root", "study", "--trainer.accelerator", "cpu"
    assert "after epoch 0" in run_cli(*resume)
    resumed, expected = pd.read_csv("interrupted_image/metrics.csv"), pd.read_csv("interrupted_image.csv")
    pd.testing.assert_frame_equal(resumed, expected, rtol=1e-4)


@pytest.mark.usefixtures("_format_2_runs")
def test_a_half_finished_search_of_format_2_keeps_its_trials():
    options = "--data.root", "study", "--trials", 5, "--trainer.max_epochs", 2, "--out", "search"
    output = run_cli("tune", "--config", "mlp", *options)
    assert re.findall(r"Trial (\d) of", output) == ["4", "5"]
    trials = pd.read_csv("search/trials.csv")
    assert trials["trial"].tolist() == [1, 2, 3, 4, 5]
    assert trials["model.lr"][:3].tolist() == [0.000854, 0.00424, 0.00154]  # as release 0.2.0 printed them
