"""Participant IDs: splits are disjoint, and scoring training participants requires a flag."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    create_log,
    load_metrics,
    load_predictions,
    read_validated_samples,
    run_cli,
    run_expecting_error,
    write_log,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import bootstrap

from lightning_fer import FeaData, UserError
from lightning_fer.schema import FEA_NAMES

FIT_MLP = "fit", "--config", "mlp", "--trainer.max_epochs", 1
PARTICIPANT_NAMES = ["ann", "bob", "eve", "kim", "lee", "max"]
ID_FORMATS = ["P{n}", "p{n:02}", "sub-{n:02}", "participant_{n}", "{n}", "{n:03}", "{n}.0", "{name}", "S{n}"]
LAYOUTS = [
    "{participant}_visit{v}.csv",
    "{participant}/day{v}.csv",
    "day{v}/{participant}.csv",
    "2027-01-0{v} {participant} face.csv",
    "take{k}.csv",
]


def create_session_log(seed):
    return create_log(1, 12, seed).drop(columns="Participant")


@settings(max_examples=60)
@given(
    id_formats=st.lists(st.sampled_from(ID_FORMATS[:7]), min_size=2, max_size=2)
    | st.sampled_from(ID_FORMATS).map(lambda s: [s, s]),
    layout=st.sampled_from(LAYOUTS),
    column=st.sampled_from([None, None, "user_id", "PID", "Subject", "wearer"]),
    participant_count=st.integers(3, 6),
    seed=st.integers(0, 99),
)
def test_study_is_rejected_or_split_by_participant(
    tmp_path_factory, id_formats, layout, column, participant_count, seed
):
    root, participant_by_file = tmp_path_factory.mktemp("study"), {}
    for index, session in np.ndindex(participant_count, 2):
        participant, log = (
            id_formats[session].format(
                n=index + 1, name=PARTICIPANT_NAMES[index].upper() if session else PARTICIPANT_NAMES[index]
            ),
            create_session_log(2 * index + session),
        )
        path = write_log(
            log.assign(**{column: participant}) if column else log,
            root / layout.format(participant=participant, v=session + 1, k=2 * index + session),
        )
        participant_by_file[str(path)] = index
    data = FeaData(root=root, split_seed=seed)
    try:
        data.setup()
    except UserError as error:
        assert "--data.pattern" in str(error)
        assert column in (None, "wearer")
        return
    table = data.prepared.samples.table
    assert table.groupby(table["file"].map(participant_by_file))["split"].nunique().tolist() == [1] * participant_count
    assert table["participant"].nunique() == participant_count


@pytest.mark.parametrize(
    "layout", ["{participant}/{label}/take.csv", "{label}/{participant}_1.csv", "rec-{label}-{participant}.csv"]
)
def test_file_name_is_not_a_participant_id_until_a_pattern_names_it(layout):
    for number, (participant, label) in enumerate(
        (participant, label) for participant in "ABC" for label in ("smile", "frown")
    ):
        write_log(
            create_session_log(number).assign(Label=label),
            Path("study", layout.format(participant=participant, label=label)),
        )
    assert "a file name is not used as one" in run_expecting_error(*FIT_MLP, "--data.root", "study")
    pattern_args = "--data.pattern", layout
    run_cli(*FIT_MLP, "--data.root", "study", *pattern_args, "--out", "run")
    assert "one participant" in run_cli("test", "--ckpt_path", "run", "--data.root", "study")
    assert set(load_predictions(Path("run/test"))["participant"]) < set("ABC")
    assert "72 rows" in run_cli("predict", "--ckpt_path", "run", "--data.root", "study", "--data.pattern", "null")


@pytest.mark.parametrize("source", ["flag", "config"])
def test_participant_ids_stay_strings_from_option_to_report(tmp_path, source):
    ids = ["008", "010", "1e3", "NO", "012"]
    write_log(create_log().replace(dict(zip([f"P{n}" for n in range(5)], ids, strict=True))), "log.csv")
    split = "{train: [008, NO], validation: [012], test: [010, 1e3]}"
    Path("split.yaml").write_text(f"data: {{init_args: {{split: {split}}}}}")
    split_args = ("--data.split", split) if source == "flag" else ("--config", "split.yaml")
    run_cli(*FIT_MLP, "--data.root", "log.csv", *split_args, "--out", "run")
    run_cli("test", "--ckpt_path", "run", "--data.root", "log.csv")
    assert list(load_metrics(tmp_path / "run/test")["models"]["mlp"]["by_participant"]) == ["010", "1e3"]
    if source == "flag":
        run_cli(
            "reproduce",
            "--data.root",
            "log.csv",
            *split_args,
            "--stages",
            "mlp",
            "--overrides.mlp.trainer.max_epochs",
            1,
            "--out",
            "all",
        )
        assert list(load_metrics(tmp_path / "all")["models"]["mlp"]["by_participant"]) == ["010", "1e3"]


def test_equivalent_labels_are_normalized():
    write_log(create_session_log(0).assign(Label=["0", "0.0", "1", "1.0", "Jaw open", "jaw_open"] * 2), "log.csv")
    assert read_validated_samples("log.csv").table["label"].unique().tolist() == ["0", "1", "jaw open"]


def test_training_participant_ids_require_a_leakage_flag(log_run, tmp_path):
    for participant in range(5):
        write_log(create_session_log(50 + participant), f"later/P0{participant}_day2.csv")
    test = "test", "--ckpt_path", log_run / "run", "--data.root", "later", "--out", "out"
    assert "--other_study" in run_expecting_error(*test)
    assert "Leakage" in run_cli(*test, "--allow_leakage")
    assert len(load_metrics(tmp_path / "out")["models"]["mlp"]["leaked"]) == 3
    assert "Leakage" not in run_cli(*test, "--other_study")

    write_log(create_log(3, seed=7).replace({"P0": "X", "P1": "Y", "P2": "Z"}), "third.csv")
    run_cli(*FIT_MLP, "--data.root", "third.csv", "--model.init_from", log_run / "run", "--out", "tuned")
    assert "--other_study" in run_expecting_error(*test, "--ckpt_path", "tuned")


def test_fine_tuning_requires_other_study_flag_only_once(log_run):
    write_log(create_log(seed=8), "other.csv")
    fit = (
        *FIT_MLP,
        "--data.root",
        "other.csv",
        "--model.init_from",
        log_run / "run",
        "--data.split_seed",
        1,
        "--out",
        "run",
    )
    fit += "--data.split", "{train: [P4], validation: [P0, P1], test: [P2, P3]}"
    assert "--other_study" in run_expecting_error(*fit)
    run_cli(*fit, "--other_study")
    assert "Leakage" not in run_cli("test", "--ckpt_path", "run", "--data.root", "other.csv")
    assert "Leakage" in run_expecting_error(
        "test", "--ckpt_path", "run", "--data.root", log_run / "log.csv", "--data.split", "{test: [P0, P1, P2]}"
    )


@pytest.mark.parametrize("features", [None, ["JawDrop", "DimplerL", "CheekPuffR"]])
def test_any_300_frames_of_a_training_recording_are_recognized(features):
    log = create_log(3, 6000).assign(Label=lambda log: log["Label"].where(log.index % 1000 > 400, ""))
    log.loc[2000:2280, list(FEA_NAMES)] = 0
    data = FeaData(root=write_log(log, "log.csv"), features=features, split={"train": ["P0"], "validation": ["P1"]})
    data.setup()
    for start in (0, 1995 if features is None else 2100, 5700, *np.random.default_rng(0).integers(2300, 5700, 12)):
        clip = read_validated_samples(
            write_log(log[start : start + 300].assign(Participant="new"), "clip.csv"), features=features
        )
        assert clip.fingerprints.find_overlap([data.prepared.training_set]).leaked == {"new"}
    unrelated = read_validated_samples(
        write_log(create_log(1, 6000, seed=1).assign(Participant="new"), "other.csv"), features=features
    )
    assert not unrelated.fingerprints.find_overlap([data.prepared.training_set]).is_same_study


@pytest.mark.parametrize("command", ["inspect", "fit", "test", "baselines", "crossval", "reproduce", "report"])
def test_every_command_reports_duplicate_recordings(log_run, command):
    for participant in range(11, 15):
        write_log(create_session_log(participant), f"study/P{participant}.csv")
    write_log(create_session_log(12), "study/backup/P99.csv")
    options = {"fit": FIT_MLP[1:], "test": ("--ckpt_path", log_run / "run", "--out", "out"), "crossval": FIT_MLP[1:3]}
    arguments = (*options.get(command, ()), "--data.root", "study")
    if command == "report":
        run_cli("predict", *options["test"], *arguments)
    assert "study/P12.csv and study/backup/P99.csv share 11 samples" in run_expecting_error(
        command, *(["out"] if command == "report" else arguments)
    )


def test_report_applies_the_leakage_check_to_predictions(log_run):
    shutil.copy(log_run / "log.csv", "log.csv")
    write_log(create_log(seed=3), "later.csv")
    for log, flag, expected_note in (
        ("log.csv", "--allow_leakage", "Leakage"),
        ("later.csv", "--other_study", "another study"),
    ):
        run_cli("predict", "--ckpt_path", log_run / "run", "--data.root", log, "--out", "out")
        assert flag in run_expecting_error("report", "out")
        assert expected_note in run_cli("report", "out", flag)


@pytest.mark.figures
def test_smoothing_is_per_participant(log_run, tmp_path):
    log = create_log(2).assign(Timestamp=lambda log: log.index % 48 / 10)
    log = pd.concat([log[:48], log[48:][::-1].assign(Timestamp=log["Timestamp"][:48].to_numpy())])
    probabilities = {}
    for name, rows in (("mixed", log.sort_values("Timestamp", kind="stable")), ("alone", log[48:])):
        run_cli(
            "predict",
            "--ckpt_path",
            log_run / "run",
            "--data.root",
            write_log(rows, f"{name}.csv"),
            "--smoothing",
            0.5,
            "--out",
            name,
        )
        probabilities[name] = load_predictions(tmp_path / name).query("participant == 'P1'").filter(like="p_")
    np.testing.assert_allclose(*probabilities.values(), atol=1e-6)
    assert len(list(tmp_path.glob("mixed/timeline*.png"))) == 2


def test_frame_level_intervals_resample_participants(log_run, tmp_path):
    printed = run_cli("test", "--ckpt_path", log_run / "run", "--data.root", log_run / "log.csv", "--out", "one")
    assert "on one participant" in printed
    assert "crossval" in printed
    assert "95%" not in printed
    assert load_metrics(tmp_path / "one")["models"]["mlp"]["accuracy_ci"] is None

    accuracies = np.linspace(0.3, 0.95, 12)
    rows = pd.DataFrame(
        {"sample": [f"log:{n}" for n in range(2400)], "participant": np.arange(2400) // 200, "label": "a"}
    )
    for name, shift in (("first", 0), ("second", 1)):
        write_log(
            rows.assign(predicted=np.where(rows.index % 200 < 200 * np.roll(accuracies, shift).repeat(200), "a", "b")),
            f"{name}.csv",
        )
    printed = run_cli("report", "first.csv", "second.csv", "--out", "many")
    results = load_metrics(tmp_path / "many")
    for interval, means in (
        (results["models"]["first"]["accuracy_ci"], accuracies),
        (results["comparisons"][0]["difference_ci"], np.roll(accuracies, 1) - accuracies),
    ):
        assert interval == pytest.approx(
            bootstrap([means], np.mean, method="percentile", rng=0).confidence_interval, abs=0.012
        )
    assert "over 12 participants" in printed
    assert "samples" not in printed


def test_crossval_uses_a_fold_column_and_report_keeps_pooled_scores(tmp_path):
    write_log(create_log(6).assign(group=lambda log: log["Participant"].str[1].astype(int) % 3), "log.csv")
    crossval = "crossval", "--data.root", "log.csv", "--out", "cv", "--grids", "baselines_small"
    run_cli(*crossval, "--config", "svm", "--folds", 4)
    run_cli(*crossval, "--config", "mlp", "--overrides.mlp.trainer.max_epochs", 1, "--data.columns.fold", "group")
    assert pd.read_json("cv/folds.json")["test"].tolist() == [["P0", "P3"], ["P1", "P4"], ["P2", "P5"]]
    run_cli("report", "cv", "--out", "again")
    assert load_metrics(tmp_path / "again")["models"] == load_metrics(tmp_path / "cv")["models"]
    assert "has the folds" in run_expecting_error(*crossval, "--config", "mlp", "--data.columns.fold", "JawDrop")
