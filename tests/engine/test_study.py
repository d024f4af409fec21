"""`predict` with a `crossval` directory and with `--calibrate`, and its tables by trial."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import LAB_CLASSES, create_log, load_predictions, run_cli, run_expecting_error, write_log
from scipy import stats

from lightning_fer import Predictor
from lightning_fer.reporting.events import plot_conditions
from lightning_fer.schema import FEA_NAMES

OTHER_LOG = create_log(seed=1).assign(
    Timestamp=np.tile(np.arange(48) / 10, 5), Phase=np.tile(np.repeat(["Practice", "main"], 24), 5), Yaw=np.arange(240)
)
EVENTS = pd.DataFrame(
    [
        (f"P{n}", 1.2 * index, 1.2, label, "practice" if index < 2 else "main")
        for n in range(5)
        for index, label in enumerate(LAB_CLASSES)
    ],
    columns=["participant", "onset", "duration", "label", "phase"],
)


def run_crossval(directory, config, epoch_count=2):
    data = "--data.root", directory.parent / "log.csv", "--folds", 2, "--jobs", 1, "--out", directory
    run_cli("crossval", "--config", config, *data, "--overrides.fea_plus.trainer.max_epochs", epoch_count)


@pytest.fixture(scope="module")
def crossval(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_log(create_log(), directory / "log.csv")
    run_crossval(directory / "crossval", "fea_plus")
    return directory / "crossval"


def load_fold_predictor(crossval, participant):
    folds = json.loads((crossval / "folds.json").read_text())
    (number,) = [number for number, split in enumerate(folds, 1) if participant in split["test"]]
    return Predictor.load(crossval / f"fold_{number}/fea_plus")


def test_predictions_equal_the_latest_out_of_fold_predictions(crossval, tmp_path):
    shutil.copytree(crossval.parent, tmp_path / "copy")
    directory = tmp_path / "copy/crossval"
    for epoch_count in (1, 2):  # the second reuses version_0, so the newest version is then not the reported one
        run_crossval(directory, "fea_plus", epoch_count)
        run_cli("predict", "--ckpt_path", directory, "--data.root", "copy/log.csv", "--out", "out")
        expected = load_predictions(directory / "pooled/fea_plus").set_index("sample").filter(like="p_")
        actual = load_predictions(tmp_path / "out").set_index("sample").filter(like="p_").dropna()
        pd.testing.assert_frame_equal(actual.sort_index(), expected.sort_index(), atol=1e-5)
    metadata = json.loads(Path("out/about.json").read_text())
    assert metadata["leaked"] == metadata["namesakes"] == []


def test_model_and_participants_must_be_identified(crossval, tmp_path):
    directory = shutil.copytree(crossval, tmp_path / "crossval")
    predict = "predict", "--ckpt_path", directory, "--data.root"
    anonymous = write_log(OTHER_LOG[:48].drop(columns="Participant"), "anonymous.csv")
    assert "without a participant ID" in run_expecting_error(*predict, anonymous)
    new_log = write_log(OTHER_LOG[:48].assign(Participant="Ann"), "new.csv")
    shutil.copytree(directory / "pooled/fea_plus", directory / "pooled/other")
    metadata = directory / "pooled/other/about.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"name": "other"}))
    assert "[fea_plus, other]. Choose one with --name" in run_expecting_error(*predict, new_log)
    assert "Ann: not in the cross-validation" in run_cli(*predict, new_log, "--name", "fea_plus")
    expected = Predictor.load(directory / "fold_1/fea_plus")(OTHER_LOG[:48])
    np.testing.assert_allclose(load_predictions(directory / "predict").filter(like="p_"), expected, atol=1e-5)


@pytest.mark.parametrize("has_events", [True, False])
def test_each_participant_is_calibrated_on_their_own_trials(crossval, tmp_path, has_events):
    predict = "predict", "--ckpt_path", crossval, "--out", "out", "--data.root", "log.csv"
    write_log(OTHER_LOG.drop(columns=["Label", "Phase"]) if has_events else OTHER_LOG, "log.csv")
    predict += ("--data.events", write_log(EVENTS, "events.csv")) if has_events else ()
    run_cli(*predict, "--calibrate", "phase=practice")
    rows = load_predictions(tmp_path / "out")
    assert len(rows) == 5 * 24
    for participant, log in OTHER_LOG.groupby("Participant"):
        predictor, fea = load_fold_predictor(crossval, participant), log[list(FEA_NAMES)]
        expected = predictor.calibrated(fea[:24], log["Label"][:24].tolist())(fea[24:])
        np.testing.assert_allclose(rows[rows["participant"] == participant].filter(like="p_"), expected, atol=1e-5)
        assert np.abs(expected - predictor(fea[24:])).max(axis=None) > 1e-3
    assert "COLUMN=VALUE" in run_expecting_error(*predict, "--calibrate", 1)
    assert "matches no frame" in run_expecting_error(*predict, "--calibrate", "phase=warmup")
    if has_events:
        assert pd.read_csv("out/trials.csv")["trial"].tolist() == [3, 4] * 5
        write_log(EVENTS[2:], "events.csv")
        assert "for participant P0." in run_expecting_error(*predict, "--calibrate", "phase=practice")


def test_frames_name_their_trial_and_trials_average_kept_columns(log_run, tmp_path):
    log = OTHER_LOG.assign(Yaw=OTHER_LOG["Yaw"].where(OTHER_LOG.index % 5 > 0), trial=7).drop(columns="Label")
    predict = "predict", "--ckpt_path", log_run / "run", "--data.root", write_log(log, "log.csv"), "--out", "out"
    predict += "--data.events", write_log(EVENTS.assign(duration=1), "events.csv"), "--keep", "[Yaw, Phase, trial]"
    run_cli(*predict, "--by", "phase")
    rows, trials = load_predictions(tmp_path / "out"), pd.read_csv("out/trials.csv")
    expected_trials = np.where(log.index % 12 < 10, log.index % 48 // 12 + 1, np.nan)
    np.testing.assert_array_equal(rows["trial"], expected_trials)
    means = log.groupby(["Participant", expected_trials])["Yaw"].mean()
    assert trials.set_index(["participant", "trial"])["mean_Yaw"].to_dict() == pytest.approx(means.to_dict())
    np.testing.assert_allclose(pd.read_csv("out/conditions.csv")["mean_Yaw"], means.to_numpy().reshape(-1, 2).mean(1))
    assert "mean_Phase" not in trials and (rows["log_trial"] == 7).all()

    events = pd.DataFrame({"participant": "P0", "onset": [0, 0.1], "duration": 0.2, "Trial": ["a", "b"]})
    write_log(events, "events.csv")
    run_cli(*predict)
    assert load_predictions(tmp_path / "out")["trial"].dropna().tolist() == ["a", "a;b", "b"]


@pytest.mark.parametrize("count", [3, 8, 200])
def test_conditions_figure_shows_students_interval(count):
    shares = np.random.default_rng(0).uniform(0.4, 0.6, (2, count))
    table = pd.DataFrame(
        {"participant": [*range(count)] * 2, "condition": np.repeat(["a", "b"], count), "share_smile": shares.ravel()}
    )
    (bars,) = plot_conditions(table, ["condition"], ["smile"]).axes[0].collections
    expected = np.transpose(stats.ttest_1samp(100 * shares, 0, axis=1).confidence_interval())
    np.testing.assert_allclose(np.array(bars.get_segments())[..., 1], expected, atol=1e-3)


def test_only_a_runs_own_checkpoint_is_reported_as_unfinished(log_run):
    data = "--data.root", log_run / "log.csv"
    callback = "--trainer.callbacks", "ModelCheckpoint", "--trainer.max_epochs", 1
    run_cli("fit", "--config", "mlp", *data, *callback, "--out", "run")
    (path,) = Path("run/checkpoints").glob("*.ckpt")
    assert "has not finished" not in run_cli("test", "--ckpt_path", path, *data, "--report", "false")
    shutil.copy(path, "run/best.ckpt")  # as after a kill
    assert "has not finished" in run_cli("test", "--ckpt_path", "run", *data, "--report", "false")
