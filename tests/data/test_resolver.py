"""Which source decides the participant, label, split, time and validity: typed, then stored, then detected."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    create_log,
    export_run,
    load_predictions,
    read_validated_samples,
    run_cli,
    run_expecting_error,
    write_log,
)
from PIL import Image

from lightning_fer import Predictor, UserError
from lightning_fer.data.modules import FeaData, ImageData
from lightning_fer.schema import FEA_NAMES

NAMES = list(FEA_NAMES)
FIT = "fit", "--config", "mlp", "--trainer.max_epochs", 1, "--out", "run"


def create_anonymous_log(seed=0):
    return create_log(1, seed=seed).drop(columns="Participant")


def predict(root, *options, model="run"):
    run_cli("predict", "--ckpt_path", model, "--data.root", root, "--out", "out", *options)
    return load_predictions(Path("out"))


def test_stored_pattern_beats_a_column_and_applies_only_to_its_layout():
    for number in range(6):
        log = create_anonymous_log(number).assign(Label="rest")
        write_log(log, f"study/P{number // 2}/{('smile', 'frown')[number % 2]}_1.csv")
    pattern = "--data.pattern", "{participant}/{label}_{}.csv"
    run_cli(*FIT, "--data.root", "study", *pattern)
    validate = "validate", "--ckpt_path", "run", "--data.root", "study", "--report", "false", "--out", "val"
    for options in (pattern, ()):
        run_cli(*validate, *options)
        assert load_predictions(Path("val"))["label"].value_counts().to_dict() == {"frown": 47, "smile": 47}
    assert set(predict("study", "--data.columns.label", "Label")["label"]) == {"rest"}
    assert set(predict("study", "--data.pattern", "")["label"]) == {"rest"}
    write_log(create_anonymous_log(9).drop(columns="Label"), "other/monday/session_2.csv")
    for model in ("run", export_run(Path("run"), ".")):
        assert predict("other", model=model).filter(["participant", "label"]).isna().all(axis=None)
    assert "matches no file" in run_expecting_error(*validate[:4], "other/monday", *pattern)


def test_later_recording_of_a_training_participant_is_not_a_new_participant():
    for seed, name in enumerate(("P05", "anna", "ben", "carl")):
        write_log(create_anonymous_log(seed), f"study/{name}.csv")
    pattern = "--data.pattern", "{participant}.csv"
    run_cli(
        *FIT, "--data.root", "study", *pattern, "--data.split", "{train: [P05, anna], validation: [ben], test: [carl]}"
    )
    test = "test", "--ckpt_path", "run", "--report", "false", "--data.root"
    for name, message in (
        ("P05", "may have been trained on the participants P05"),
        ("anna", "participant ID is unknown"),
    ):
        write_log(create_anonymous_log(9), f"{name}_later/{name}_day2.csv")
        assert message in run_expecting_error(
            *test, f"{name}_later" if name == "anna" else shutil.move("P05_later", "later")
        )
    for root in ("later", "anna_later"):
        assert "may have been trained on the participants" in run_expecting_error(*test, root, *pattern)


def test_each_stored_column_applies_where_it_exists_in_commands_and_predictor():
    log = create_log(3).rename(columns={"Timestamp": "t_face", "Participant": "round"})
    log = log.assign(face_ok=log.index % 48 >= 5, time=np.arange(len(log)) / 200)
    log.loc[20:35, NAMES] = log.loc[20, NAMES].tolist()  # frozen for 1.5 s by t_face, and for 0.08 s by time
    columns = "{time: t_face, valid: face_ok, participant: round}"
    run_cli(*FIT, "--data.root", write_log(log, "log.csv"), "--data.columns", columns)
    expected = ~log["face_ok"] | (log.index % 48 == 10) | log.index.isin(range(20, 36))
    assert predict("log.csv")["p_smile"].isna().tolist() == expected.tolist()
    assert Predictor.load("run")(log)["smile"].isna().tolist() == expected.tolist()
    later = write_log(log[:6].drop(columns=["round", "face_ok"]).assign(clock=np.arange(6) / 20), "later.csv")
    predictions = predict(later, "--data.columns.time", "clock")
    np.testing.assert_allclose(predictions["time"], np.arange(6) / 20)
    assert predictions["p_smile"].notna().all()


def test_stored_time_unit_applies_to_its_study_and_not_to_another_unit():
    slow = create_log(3).assign(Timestamp=lambda log: log.index * 10)  # detection would give milliseconds
    run_cli(*FIT, "--data.root", write_log(slow, "slow.csv"), "--data.time_unit", "s")
    np.testing.assert_allclose(predict("slow.csv")["time"], slow["Timestamp"])
    other = create_anonymous_log(1).assign(Timestamp=np.arange(48) * 20)
    np.testing.assert_allclose(predict(write_log(other, "other.csv"))["time"], np.arange(48) * 0.02)


def test_participant_column_must_agree_with_the_paths():
    for number in range(3):
        write_log(create_anonymous_log(number).assign(actor=np.repeat(["a", "b"], 24)), f"study/P{number}.csv")
    with pytest.raises(
        UserError, match=r"the column 'actor' and the file's path disagree.*--data\.columns\.participant"
    ):
        read_validated_samples("study")
    for options, expected in (
        ({"pattern": "{participant}.csv"}, {"P0", "P1", "P2"}),
        ({"columns": {"participant": "actor"}}, {"a", "b"}),
    ):
        assert set(read_validated_samples("study", **options).table["participant"]) == expected
    assert read_validated_samples(write_log(create_log(2), "user1/log.csv")).table["participant"].nunique() == 2
    for number in range(3):
        write_log(create_anonymous_log(number).assign(actor=f"name{number}"), f"study/P{number}.csv")
    assert set(read_validated_samples("study").table["participant"]) == {"name0", "name1", "name2"}


@pytest.mark.parametrize(
    ("role", "first", "columns"),
    [
        ("participant", "Participant", {"player": np.arange(48) % 2}),
        ("label", "Label", {"emotion": np.arange(48) % 2}),
        ("time", "Timestamp", {"time": np.arange(48) / 60}),
        ("valid", "FaceValid", {"FaceValid": True, "success": np.arange(48) % 2}),
    ],
)
def test_two_detected_columns_that_disagree_need_an_option(log_run, role, first, columns):
    log = create_log(1).assign(**columns)
    message = f"'{first}'.*'{list(columns)[-1]}'.*--data.columns.{role}"
    with pytest.raises(UserError, match=message):
        read_validated_samples(write_log(log, "log.csv"))
    if role != "label":
        with pytest.raises(UserError, match=message):
            Predictor.load(log_run / "run")(log)
    table = read_validated_samples("log.csv", columns={role: first}).table
    pd.testing.assert_frame_equal(table, read_validated_samples(write_log(create_log(1), "log.csv")).table)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (np.random.default_rng(0).normal(20, 1, 48), "decreases in"),
        ([f"00:{row // 10:02}" for row in range(48)], "too coarsely rounded"),
        (1_700_000_000 + np.arange(48) // 10, "too coarsely rounded"),
        ("morning", "holds no numbers or dates"),
    ],
)
def test_time_column_must_increase_like_a_clock(cells, reason):
    log = create_log(1).assign(Timestamp=cells)
    samples = read_validated_samples(write_log(log, "log.csv"))
    assert samples.table["time"].isna().all()
    assert reason in samples.notes[0]
    with pytest.raises(UserError, match=f"{reason}.*not a time column"):
        read_validated_samples("log.csv", columns={"time": "Timestamp"})
    seconds = np.arange(48) % 16 / 10  # it restarts with each trial
    assert (
        read_validated_samples(write_log(log.assign(time=seconds), "log.csv")).table["time"].tolist()
        == seconds.tolist()
    )


def test_inspect_prints_each_decision_and_its_source():
    for number in range(3):
        write_log(create_anonymous_log(number).assign(ok=True), f"study/P{number}.csv")
    output = run_cli("inspect", "--data.root", "study", "--data.columns.valid", "ok")
    rows = dict(re.findall(r"(?m)^\S (\w[\w ]*?) +[│|] (.*?) +[│|] 3 +\S$", output))
    assert rows == {
        "participant": "the file's path (detected)",
        "label": "the column 'Label' (detected)",
        "split": "sampled by participant, with --data.split_seed 42",
        "time": "the column 'Timestamp' (detected)",
        "time unit": "s (detected)",
        "validity": "the column 'ok' (typed)",
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda log: log.drop(columns="Label"),
        lambda log: log.assign(Label="smile"),
        lambda log: log.assign(split=np.repeat(["train", "test", "test"], 48)),
        lambda log: log.assign(split=np.repeat(["train", "val", "test"], 48), Label=np.arange(144) // 30),
    ],
)
def test_inspect_fails_with_the_error_that_stops_fit(change):
    root = "--data.root", write_log(change(create_log(3)), "log.csv")
    assert run_expecting_error("inspect", *root) == run_expecting_error(*FIT, *root)


def test_validation_comes_from_train_if_the_data_has_none():
    log = create_log(6).assign(split=np.repeat(["train"] * 5 + ["test"], 48))
    run_cli(*FIT, "--data.root", write_log(log, "log.csv"), "--data.split_seed", 3)
    scored = {}
    for command in ("validate", "test"):
        run_cli(command, "--ckpt_path", "run", "--data.root", "log.csv", "--report", "false", "--out", command)
        (scored[command],) = set(load_predictions(Path(command))["participant"])
    assert scored["validate"] != scored["test"] == "P5"
    rng = np.random.default_rng(0)
    for number in range(30):
        path = Path("photos", "test" if number < 10 else "train", ("up", "down")[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(path)
    assert "No problems found" in run_cli("inspect", "--data.root", "photos")
    data = ImageData(root="photos")
    data.setup("fit")
    assert data.prepared.samples.count_classes() == {
        split: {"down": count, "up": count} for split, count in (("train", 8), ("validation", 2), ("test", 5))
    }


def test_copy_is_dropped_only_within_one_participant_and_label():
    for number in range(3):
        write_log(create_anonymous_log(number), f"study/P{number}_a.csv")
    shutil.copy("study/P0_a.csv", "study/P0_b.csv")
    output = run_cli("inspect", "--data.root", "study")
    assert "P0_b.csv (equal to study/P0_a.csv)" in output
    assert len(read_validated_samples("study")) == 3 * 48
    write_log(create_anonymous_log(0).assign(Label="smile"), "study/P0_b.csv")
    assert "one is a copy" in run_expecting_error("inspect", "--data.root", "study")
    shutil.move("study/P0_b.csv", "study/P3_a.csv")
    assert "as participants P0 and P3" in run_expecting_error("inspect", "--data.root", "study")


def test_errors_name_the_true_cause():
    write_log(pd.DataFrame({"emotion": [0, 1], "pixels": "1 2 3 4"}), "pixels.csv")
    assert "not pixels in a table" in run_expecting_error("inspect", "--data.root", "pixels.csv")
    error = run_expecting_error("inspect", "--data.root", write_log(create_anonymous_log(), "session.csv"))
    assert "record at least three participants or sessions" in error
    Image.new("L", (8, 8)).save("shot.1.png")
    table = write_log(pd.DataFrame({"file": ["shot.1"], "label": "up"}), "photos.csv")
    assert read_validated_samples(table, columns={"central": "file"}).get_image_paths() == ["shot.1.png"]


def test_face_regions_partition_the_features_of_each_tracker(data):
    write_log(create_log(1), "log.csv")
    for root in ("log.csv", data):
        regions = [
            read_validated_samples(root, features=name).features for name in ("upper_face", "gaze", "lower_face")
        ]
        assert list(map(len, regions)) == [14, 8, 41]
        assert sorted(sum(regions, ())) == sorted(NAMES)
        assert ("CheekRaiserL" in regions[0], "EyesLookUpR" in regions[1], "JawDrop" in regions[2]) == (True,) * 3
    write_log(pd.DataFrame(np.eye(4), columns=["AU01_r", "AU10_r", "AU12_r", "AU45_r"]), "units.csv")
    assert read_validated_samples("units.csv", features="upper_face").features == ("AU01_r", "AU45_r")


def test_training_subsets_are_nested_and_keep_the_other_splits():
    write_log(create_log(10, 12), "log.csv")
    subsets, validation_sets = [], []
    for count in (2, 4, None):
        data = FeaData(root="log.csv", train_participants=count)
        data.setup("fit")
        subsets.append(set(data.prepared.examples["train"].table["participant"]))
        validation_sets.append(torch.cat([batch["fea"] for batch in data.val_dataloader()]))
    assert list(map(len, subsets)) == [2, 4, 6]
    assert subsets[0] < subsets[1] < subsets[2]
    assert torch.equal(validation_sets[0], validation_sets[2])
    run_cli(*FIT, "--data.root", "log.csv", "--data.train_participants", 2)
    run_cli("test", "--ckpt_path", "run", "--data.root", "log.csv", "--report", "false", "--out", "out")
    tested = set(load_predictions(Path("out"))["participant"])
    assert len(tested) == 2
    assert not tested & subsets[2]
    assert "from 1 to the 6" in run_expecting_error(*FIT, "--data.root", "log.csv", "--data.train_participants", 7)
