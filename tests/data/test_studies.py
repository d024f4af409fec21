"""Study file formats, directory layouts, events and per-trial results."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    TESTS,
    create_log,
    get_shared_path,
    load_metrics,
    load_predictions,
    read_validated_samples,
    run_cli,
    run_expecting_error,
    write_log,
)
from PIL import Image

from lightning_fer.schema import ARKIT_NAMES, FEA_NAMES

NAMES = list(FEA_NAMES)
TINY_IMAGE_ARGS = "--config", "image", "--model.image_size", 32, "--model.epochs", "[1, 0, 0, 0, 0, 0]"


def test_pattern_extracts_labels_and_splits():
    for number, (split, participant) in enumerate(zip(("train", "val", "test"), "ABC", strict=True)):
        for label in ("Smile", "Frown"):
            write_log(
                create_log(1, 12, number + 9 * (label == "Smile"))[NAMES], f"study/{split}/{label}_{participant}.csv"
            )
    table = read_validated_samples("study", pattern="{split}/{label}_{participant}.csv").table
    assert table.groupby(["split", "participant", "label"]).size().to_dict() == {
        (split, participant, label): 12
        for split, participant in (("train", "A"), ("validation", "B"), ("test", "C"))
        for label in ("smile", "frown")
    }
    assert "matches no file" in run_expecting_error(
        "inspect", "--data.root", "study", "--data.pattern", "{participant}.tsv"
    )
    printed = run_cli("inspect", "--data.root", "study", "--data.pattern", "{split}/{label}_{participant}.csv")
    assert "EmoHeVRDB" not in printed


def write_photo(path, gray_level):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), gray_level).save(path)


def test_class_directories_train_without_participant_ids(tmp_path):
    for gray_level, (split, label, n) in enumerate(
        (s, c, n) for s in ("train", "validation", "test") for c in "ab" for n in (1, 2)
    ):
        write_photo(f"photos/{split}/{label}/{n}.png", gray_level)
    run_cli("fit", *TINY_IMAGE_ARGS, "--data.root", "photos", "--out", "run")
    test = "test", "--ckpt_path", "run", "--data.root", "photos"
    assert "does not measure accuracy on new participants" in run_cli(*test)
    assert load_metrics(tmp_path / "run/test")["models"]["image"]["n"] == 4
    assert "a file name is not used as one" in run_expecting_error(
        "crossval", "--config", "image", "--data.root", "photos"
    )
    write_photo("photos/test/a/1.png", 0)
    assert "is a copy" in run_expecting_error(*test)


def test_pattern_and_image_table_give_the_same_samples():
    rows = pd.DataFrame(
        [(participant, f"{participant}/{label}.png", label) for participant in "ABC" for label in ("smile", "frown")],
        columns=["participant", "image", "emotion"],
    )
    for gray_level, name in enumerate(rows["image"]):
        write_photo(f"study/images/{name}", gray_level)
    write_log(rows[["participant", "emotion"]], "study/people.csv")
    by_pattern = read_validated_samples("study", pattern="images/{participant}/{label}.png").table
    assert "--data.images" in run_expecting_error("inspect", "--data.root", write_log(rows, "lists/list.csv"))
    by_table = read_validated_samples("lists/list.csv", images="study/images").table
    assert sorted(by_pattern[["participant", "label", "central"]].to_numpy().tolist()) == sorted(
        by_table[["participant", "label", "central"]].to_numpy().tolist()
    )


@pytest.mark.parametrize(
    "format_name",
    [
        lambda name: name[0].upper() + name[1:],
        lambda name: re.sub(r"(L)eft$|(R)ight$", r"_\1\2", name),
        lambda name: name.replace("tongueOut", "_neutral"),
    ],
    ids=["Live Link Face", "Pico", "MediaPipe"],
)
def test_arkit_blendshapes_are_read_in_each_naming_style(format_name):
    values = pd.DataFrame(np.random.default_rng(0).random((3, 52), np.float32), columns=ARKIT_NAMES).assign(
        tongueOut=np.float32(0)
    )
    write_log(values.iloc[:, ::-1].rename(columns=format_name), "log.csv")
    np.testing.assert_array_equal(read_validated_samples("log.csv", features="arkit").fea, values)
    assert "--data.features arkit" in run_expecting_error("inspect", "--data.root", "log.csv")


def test_feature_glob_is_stored_as_names_and_exact_case_takes_precedence(tmp_path):
    log = create_log().rename(columns={"JawDrop": "AU26_r", "BrowLowererL": "AU04_r"})[
        ["Participant", "AU04_r", "AU26_r", "Label"]
    ]
    assert "--data.features 'AU*'" in run_expecting_error("inspect", "--data.root", write_log(log, "log.csv"))
    run_cli(
        "fit",
        "--config",
        "mlp",
        "--data.root",
        "log.csv",
        "--data.features",
        "AU*",
        "--trainer.max_epochs",
        1,
        "--out",
        "run",
    )
    for name, rows in (("same", log), ("other", log.iloc[:, ::-1].assign(AU45_r=1))):
        run_cli("predict", "--ckpt_path", "run", "--data.root", write_log(rows, f"{name}.csv"), "--out", name)
    pd.testing.assert_frame_equal(*(load_predictions(tmp_path / name).iloc[:, 1:] for name in ("same", "other")))
    write_log(pd.DataFrame({"viseme_o": [0.25], "viseme_O": [0.5]}), "visemes.csv")
    assert read_validated_samples("visemes.csv", features=["viseme_O", "viseme_o"]).fea.tolist() == [[0.5, 0.25]]


def test_external_predictions_are_read_and_never_paired_by_row_order(tmp_path):
    labels, predicted = [0, 0, 1, 1], [0, 1, 1, 1]
    write_log(pd.DataFrame({"y_true": labels, "y_pred": predicted}), "a.csv")
    write_log(pd.DataFrame({"gold": labels, "guess": predicted}), "b.csv")
    write_log(
        pd.DataFrame(
            {
                "image_index": range(4),
                "true_label": labels,
                "prob_class_0": [0.9, 0.4, 0.2, 0.3],
                "prob_class_1": [0.1, 0.6, 0.8, 0.7],
            }
        ),
        "c.csv",
    )
    assert "--columns.label" in run_expecting_error("report", "b.csv")
    assert "not paired" in run_cli(
        "report", "a.csv", "b.csv", "c.csv", "--columns.label", "gold", "--columns.predicted", "guess"
    )
    results = load_metrics(tmp_path / "report")
    assert [model["accuracy"] for model in results["models"].values()] == [0.75] * 3
    assert (results["comparisons"], bool(results["models"]["c"]["log_loss"])) == ([], True)
    summary = pd.read_csv("report/tables/summary.csv")
    assert list(summary.select_dtypes("number")) == list(summary)[1:]
    assert summary["95% CI high"].tolist() == [100] * 3


def test_real_log_trials_have_the_expected_frame_counts(trained, tmp_path):
    directory = get_shared_path("quest-pro-log")
    run_cli(
        "predict",
        "--ckpt_path",
        trained / "mlp",
        "--data.root",
        directory,
        "--data.events",
        directory / "TrialsData.csv",
        "--out",
        "out",
    )
    trials = pd.read_csv("out/trials.csv")
    assert trials["frames"].tolist() == trials["tracked"].tolist() == [95, 167, 327, 125, 185, 199, 279, 140]


@pytest.mark.figures
def test_documented_study_commands_produce_trial_results(tmp_path):
    log, events = create_log(6), []
    for name, rows in log.groupby("Participant"):
        write_log(rows[NAMES].assign(Timestamp=np.arange(48) / 10, HeadYaw=np.arange(48)), f"study/{name}.csv")
        events += [
            (name, 1.2 * n, 1.2, label, "=calm" if n % 2 else "scary", "main" if n else "calibration")
            for n, label in enumerate(rows["Label"][::12])
        ]
    columns = ["participant", "onset", "duration", "label", "condition", "phase"]
    write_log(pd.DataFrame(events, columns=columns), "study/events.csv")
    page = (TESTS.parent / "docs/study.md").read_text(encoding="utf-8").replace("\\\n", "")
    commands = re.findall(r"^lightning-fer (.*)", page, re.M)
    assert [command.split()[0] for command in commands] == ["inspect", "crossval", "predict", "predict"]
    for command in commands:
        run_cli(*shlex.split(command), *["--overrides.fea_plus.trainer.max_epochs=50"] * command.startswith("crossval"))
    assert pd.read_csv("results/calibrated/trials.csv")["trial"].tolist() == [2, 3, 4] * 6

    rows, trials = load_predictions(tmp_path / "results/trials"), pd.read_csv("results/trials/trials.csv")
    accuracy = load_metrics(tmp_path / "results/crossval")["models"]["fea_plus"]["accuracy"]
    assert accuracy == pytest.approx((rows["label"] == rows["predicted"])[rows["predicted"].notna()].mean())
    assert accuracy > 0.8
    assert rows["HeadYaw"].tolist() == [*range(48)] * 6
    by_trial = rows.groupby(rows.index // 12)
    np.testing.assert_allclose(trials["p_smile"], by_trial["p_smile"].mean(), atol=1e-5)
    np.testing.assert_allclose(
        trials["share_smile"], (rows["predicted"] == "smile").groupby(rows.index // 12).mean(), atol=1e-5
    )
    assert (trials["frames"].tolist(), trials["tracked"].tolist()) == ([12] * 24, [11, 12, 12, 12] * 6)
    conditions = pd.read_csv("results/trials/conditions.csv").set_index(["participant", "condition"])
    expected = trials.groupby(["participant", "condition"])["share_frown"].mean()
    pd.testing.assert_series_equal(conditions["share_frown"].sort_index(), expected, atol=1e-5)
    assert set(conditions.index.levels[1]) == {"'=calm", "scary"}
    np.testing.assert_allclose(pd.read_csv("results/trials/shares.csv")["share_untracked"], 1 / 48, atol=1e-5)
    assert Path("results/trials/conditions.pdf").is_file()
