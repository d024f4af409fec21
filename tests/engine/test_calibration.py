"""`fea_plus`, `calibrate` and `--calibrate`, on synthetic participants with individual offsets and class means."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import (
    get_fusion_args,
    get_shared_path,
    load_metrics,
    load_predictions,
    run_cli,
    run_expecting_error,
    write_log,
)

from lightning_fer import Predictor, UserError

CLASSES = ["angry", "happy", "neutral", "sad"]
FEATURES = [f"x{index}" for index in range(12)]
FEATURE_SCALES = np.logspace(-4, 3, len(FEATURES))
TRIAL_FRAME_COUNT = 5  # each class has 4 trials


def create_participant_log(index):
    rng, population_means = np.random.default_rng(index), 0.6 * np.random.default_rng(999).normal(size=(4, 12))
    class_means, trials = (
        population_means + 0.6 * rng.normal(size=12) + 0.6 * rng.normal(size=(4, 12)),
        np.tile(np.arange(4), 4),
    )
    values = (class_means[trials] + 0.35 * rng.normal(size=(16, 12))).repeat(TRIAL_FRAME_COUNT, 0) + 0.1 * rng.normal(
        size=(16 * TRIAL_FRAME_COUNT, 12)
    )
    metadata = {
        "participant": f"P{index}",
        "label": np.array(CLASSES)[trials].repeat(TRIAL_FRAME_COUNT),
        "time": np.arange(16 * TRIAL_FRAME_COUNT) / 30,
    }
    return pd.DataFrame(values * FEATURE_SCALES, columns=FEATURES).assign(**metadata)


def compute_accuracy(predictor, rows):
    return (predictor(rows).idxmax(axis=1) == rows["label"]).mean()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    write_log(pd.concat(map(create_participant_log, range(25))), directory / "log.csv")
    run_cli(
        "fit",
        "-c",
        "fea_plus",
        "--data.root",
        directory / "log.csv",
        "--data.features",
        "x*",
        "--trainer.max_epochs",
        25,
        "--out",
        directory / "run",
    )
    return directory


@pytest.mark.parametrize(
    ("recording", "min_gain"), [("whole", 0.15), ("neutral", -0.01), ("half", -0.01), ("mostly neutral", 0.15)]
)
def test_calibration_changes_predictions_and_meets_minimum_gain(study, recording, min_gain):
    predictor = Predictor.load(study / "run")
    gains, probability_changes = [], []
    for index in range(100, 130):
        calibration_rows, test_rows = (
            create_participant_log(index)[: 4 * TRIAL_FRAME_COUNT],
            create_participant_log(index)[4 * TRIAL_FRAME_COUNT :],
        )
        neutral, lost = (
            calibration_rows[calibration_rows["label"] == "neutral"],
            calibration_rows.assign(**dict.fromkeys(FEATURES, np.nan)),
        )
        rows = {
            "whole": calibration_rows,
            "neutral": neutral,
            "half": calibration_rows[: 2 * TRIAL_FRAME_COUNT],
            "mostly neutral": pd.concat([calibration_rows, lost, *[neutral] * 11]),
        }[recording]
        calibrated = predictor.calibrated(rows, rows["label"].str.title())
        assert calibrated.classes == CLASSES
        gains.append(compute_accuracy(calibrated, test_rows) - compute_accuracy(predictor, test_rows))
        probability_changes.append(np.abs(calibrated(test_rows) - predictor(test_rows)).max(axis=None))
    assert np.mean(gains) > min_gain
    assert np.mean(probability_changes) > 0.05  # a no-op would satisfy a negative min_gain


def test_calibrated_run_predicts_exports_and_detects_leakage(study, tmp_path):
    calibration_rows, test_rows = (
        create_participant_log(77)[: 4 * TRIAL_FRAME_COUNT],
        create_participant_log(77)[4 * TRIAL_FRAME_COUNT :],
    )
    write_log(calibration_rows.drop(columns="label"), "participant.csv")
    write_log(
        pd.DataFrame(
            {"onset": np.arange(4) * TRIAL_FRAME_COUNT / 30, "duration": TRIAL_FRAME_COUNT / 30, "label": CLASSES}
        ),
        "events.csv",
    )
    assert "holds this person's data" in run_cli(
        "calibrate",
        "--ckpt_path",
        study / "run",
        "--data.root",
        "participant.csv",
        "--data.events",
        "events.csv",
        "--out",
        "calibrated",
    )
    base = Predictor.load(study / "run")
    before = base(test_rows)
    expected = base.calibrated(calibration_rows[FEATURES].to_numpy(), calibration_rows["label"].tolist())(test_rows)
    pd.testing.assert_frame_equal(base(test_rows), before)
    assert np.abs(expected - before).max(axis=None) > 0.1
    run_cli("predict", "--ckpt_path", "calibrated", "--data.root", write_log(test_rows, "later.csv"), "--out", "out")
    run_cli("export", "--ckpt_path", "calibrated")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {"fea": test_rows[FEATURES].to_numpy(np.float32)}
    )
    for actual in (load_predictions(tmp_path / "out").filter(like="p_"), exported):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    run_cli("test", "--ckpt_path", "calibrated", "--data.root", "later.csv", "--out", "tested", "--report", "false")
    np.testing.assert_allclose(load_predictions(tmp_path / "tested").filter(like="p_"), expected, atol=1e-4)
    whole_log = create_participant_log(77)
    assert "Leakage" in run_expecting_error(
        "test", "--ckpt_path", "calibrated", "--data.root", write_log(whole_log, "whole.csv")
    )
    whole_log.loc[calibration_rows.index, "label"] = ""  # the calibration trials are in the log, but are not scored
    run_cli("test", "--ckpt_path", "calibrated", "--data.root", write_log(whole_log, "whole.csv"), "--report", "false")
    assert len(load_predictions(tmp_path / "calibrated/test")) == len(test_rows)


def test_calibrated_model_is_rejected_for_other_participants(study, tmp_path):
    own_log, other_log = create_participant_log(77), create_participant_log(78)
    calibrate = "calibrate", "--ckpt_path", study / "run", "--data.root"
    run_cli(*calibrate, write_log(own_log, "own.csv"), "--out", "calibrated")
    run_cli("export", "--ckpt_path", "calibrated")
    data = "--data.root", write_log(pd.concat([own_log, other_log]), "both.csv")
    split = {"test": ("--data.split", "{test: [P78]}"), "validate": ("--data.split", "{validation: [P78]}")}
    for command in (
        ("predict", "calibrated"),
        ("predict", "model.onnx"),
        ("test", "calibrated"),
        ("validate", "calibrated"),
    ):
        message = run_expecting_error(command[0], "--ckpt_path", command[1], *data, *split.get(command[0], ()))
        assert "calibrated to participant P77, and both.csv names P78." in message
    predictor = Predictor.load("calibrated")
    with pytest.raises(UserError, match="the data frame names P78"):
        predictor(other_log)
    with pytest.raises(UserError, match="person names P78"):
        predictor.stream(other_log[FEATURES].iloc[0], 0, person="P78")
    expected = predictor(own_log[FEATURES])
    pd.testing.assert_frame_equal(predictor(own_log.assign(participant="sub-077")), expected)

    run_cli(*calibrate, write_log(own_log.drop(columns="participant"), "me.csv"), "--out", "anonymous")
    assert "calibrated to one participant" in run_expecting_error("predict", "--ckpt_path", "anonymous", *data)
    run_cli("predict", "--ckpt_path", "anonymous", "--data.root", "own.csv", "--out", "out")
    np.testing.assert_allclose(load_predictions(tmp_path / "out").filter(like="p_"), expected, atol=1e-5)


def test_invalid_calibration_input_is_rejected(study, log_run):
    calibrate = "calibrate", "--ckpt_path", study / "run", "--out", "calibrated", "--data.root"
    assert "one person's recording" in run_expecting_error(*calibrate, study / "log.csv")
    assert "--data.label_map" in run_expecting_error(
        *calibrate, write_log(create_participant_log(77).replace({"sad": "bored"}), "participant.csv")
    )
    assert "--config fea_plus" in run_expecting_error(*calibrate, "participant.csv", "--ckpt_path", log_run / "run")
    assert "twice" in run_expecting_error(
        "test",
        "--ckpt_path",
        study / "run",
        "--data.root",
        write_log(create_participant_log(77)[: 4 * TRIAL_FRAME_COUNT], "once.csv"),
        "--calibrate",
        1,
    )
    with pytest.raises(UserError, match=r"no class bored\. Its classes are angry, happy"):
        Predictor.load(study / "run").calibrated(np.ones((2, 12)), ["sad", "bored"])
    assert not Path("calibrated").exists()
    write_log(create_participant_log(77), "calibrated/best.ckpt")
    assert "would be overwritten" in run_expecting_error(
        *calibrate, write_log(create_participant_log(77), "participant.csv")
    )


def test_calibration_uses_whole_trials_and_excludes_them_from_scores(study, tmp_path):
    output = run_cli(
        "test", "--ckpt_path", study / "run", "--data.root", study / "log.csv", "--calibrate", 1, "--out", "out"
    )
    uncalibrated, calibrated = (load_predictions(tmp_path / "out" / name) for name in ("without", "with"))
    assert uncalibrated["sample"].equals(calibrated["sample"])
    trials = uncalibrated.groupby(
        [
            uncalibrated["participant"],
            uncalibrated["label"],
            uncalibrated["sample"].str[4:].astype(int) // TRIAL_FRAME_COUNT,
        ]
    ).size()
    assert (set(trials), set(trials.groupby(level=[0, 1]).size())) == ({TRIAL_FRAME_COUNT}, {3})
    gain = (
        (
            (calibrated["label"] == calibrated["predicted"]).astype(int)
            - (uncalibrated["label"] == uncalibrated["predicted"])
        )
        .groupby(uncalibrated["participant"])
        .mean()
    )
    (pair,) = load_metrics(tmp_path / "out")["comparisons"]
    assert (pair["a"], pair["difference"]) == ("fea_plus_calibrated", pytest.approx(gain.mean()))
    table = pd.read_csv("out/tables/gain_fea_plus_calibrated.csv", index_col="Participant")
    assert table["Gain"].to_dict() == pytest.approx((100 * gain).to_dict(), abs=0.011)
    assert "calibration samples are not scored" in output


def test_fusion_calibration_matches_fusion_of_calibrated_part(trained, data, tmp_path):
    rows = pd.read_csv(next(data.rglob("test_set.csv")))
    write_log(rows[rows["file_id"].str.split("-").str[2] == "1"], "participant.csv")
    run_cli("fit", "-c", "fea_plus", "--data.root", data, "--trainer.max_epochs", 2, "--out", "fea")
    fit_fusion = "fit", "-c", "late_average", "--data.root", data, *get_fusion_args(trained), "--model.fea_ckpt"
    run_cli(*fit_fusion, "fea", "--out", "fused")
    for name in ("fea", "fused"):
        run_cli("calibrate", "--ckpt_path", name, "--data.root", "participant.csv", "--out", f"calibrated_{name}")
    run_cli(*fit_fusion, "calibrated_fea", "--out", "fused_after")
    image = next(data.rglob("*.jpg"))
    uncalibrated, after, before = (
        Predictor.load(name)(image, rows.iloc[0]) for name in ("fused", "calibrated_fused", "fused_after")
    )
    assert after == before != uncalibrated
    assert "calibrated to participant 1," in run_expecting_error(
        "test", "--ckpt_path", "fused_after", "--data.root", data
    )
    listen = "listen", "--ckpt_path", "calibrated_fea", "--port", 0, "--seconds", 0.1, "--out", "live.csv"
    assert "--participant names 2" in run_expecting_error(*listen, "--participant", 2)


def test_crossval_with_calibration_reaches_accuracy_on_ravdess(tmp_path):
    data = (
        "--data.root",
        get_shared_path("ravdess") / "action_units.csv",
        "--data.features",
        "AU*",
        "--data.columns.fold",
        "fold",
    )
    run_cli(
        "crossval",
        "--config",
        "fea_plus",
        *data,
        "--calibrate",
        1,
        "--overrides.fea_plus.trainer.max_epochs",
        25,
        "--out",
        "out",
    )
    uncalibrated, calibrated = load_metrics(tmp_path / "out")["models"].values()
    assert uncalibrated["n"] == calibrated["n"] == 1440 - 24 * 8
    assert uncalibrated["accuracy"] > 0.55
    assert calibrated["accuracy"] > 0.72
