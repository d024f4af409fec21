"""User-supplied CSV logs."""

import json
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import (
    create_log,
    get_shared_path,
    load_metrics,
    load_predictions,
    read_validated_samples,
    run_cli,
    run_expecting_error,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightning_fer import Predictor
from lightning_fer.data.config import DataConfig
from lightning_fer.data.labeling import assign_splits, validate_samples
from lightning_fer.data.reading import read_samples
from lightning_fer.errors import UserError
from lightning_fer.schema import FEA_NAMES

NAMES = list(FEA_NAMES)
COLUMN_NAME_STYLES = (str, str.upper, lambda name: re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def write_csv(
    log, path, separator=",", decimal=".", line_ending="\n", preamble="", encoding="utf-8", extra_header="", header=True
):
    lines = log.to_csv(sep=separator, decimal=decimal, index=False, header=header).splitlines()
    lines[0] += separator + extra_header if extra_header else ""
    path.write_text(preamble + line_ending.join(lines) + line_ending, encoding=encoding, newline="")
    return path


def write_game_log(values, path):
    rows = (json.dumps({"ExpressionWeights": row.tolist(), "IsValid": True}) if row.any() else "" for row in values)
    path.write_text(
        "".join(
            f"{1700000000000 + 11 * n};Level 1;{n};None;{row}\n" + "\n" * (n % 9 == 8) for n, row in enumerate(rows)
        )
    )
    return path


@given(
    delimiters=st.sampled_from([",.", ";.", ";,", "\t.", "\t,"]),
    name_style=st.sampled_from(COLUMN_NAME_STYLES),
    lost_encoding=st.sampled_from(["zeros", "minus one", "flag"]),
    seed=st.integers(0, 99),
    style=st.fixed_dictionaries(
        {
            "line_ending": st.sampled_from(["\n", "\r\n", "\r\n\r\n"]),
            "preamble": st.sampled_from(["", "Recording 3, room B\n", "sep=;\n\n"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig"]),
            "extra_header": st.sampled_from(["", "Max"]),
        }
    ),
)
def test_log_parsing_is_independent_of_the_csv_dialect(
    tmp_path_factory, delimiters, name_style, lost_encoding, seed, style
):
    clean = create_log(2, 12, seed)
    log, is_lost = clean.assign(HeadX=-3.5, TongueOut=0.1), ~clean[NAMES].any(axis=1)
    if lost_encoding != "zeros":
        log.loc[is_lost, NAMES] = -1 if lost_encoding == "minus one" else 0.3
    if lost_encoding == "flag":
        log["FaceValid"] = ~is_lost
    log.loc[::2, "Label"] = " " + log["Label"].str.upper()
    log = log.sample(frac=1, axis=1, random_state=seed).rename(columns=name_style)
    samples = read_validated_samples(write_csv(log, tmp_path_factory.mktemp("log") / "log.csv", *delimiters, **style))
    np.testing.assert_array_equal(samples.fea, clean[NAMES].to_numpy(np.float32))
    assert samples.table["lost"].tolist() == is_lost.tolist()
    assert samples.table["label"].tolist() == clean["Label"].str.lower().tolist()
    assert samples.table["time"].tolist() == clean["Timestamp"].tolist()


@pytest.mark.parametrize(
    "time_format", ["%Y-%m-%dT%H:%M:%S.%f", "%d.%m.%Y %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S.%f %p", "ms", "days"]
)
def test_all_time_formats_are_converted_to_seconds(tmp_path, time_format):
    log = create_log(1)
    dates = pd.Timestamp("2025-02-01 23:59:58") + pd.to_timedelta(log["Timestamp"], "s")
    numbers = {"ms": 1738454398000 + 100 * log.index, "days": 45689.9 + log["Timestamp"] / 86400}
    times = numbers[time_format] if time_format in numbers else dates.dt.strftime(time_format)
    seconds = read_validated_samples(write_csv(log.assign(Timestamp=times), tmp_path / "log.csv")).table["time"]
    np.testing.assert_allclose(seconds - seconds[0], log["Timestamp"], atol=1e-3)


def test_headerless_table_needs_an_unambiguous_column_count(tmp_path):
    log, path = create_log(1), tmp_path / "log.csv"
    np.testing.assert_array_equal(
        read_validated_samples(write_csv(log[[*NAMES, "Label"]], path, header=False)).fea, np.float32(log[NAMES])
    )
    with pytest.raises(UserError, match="Add a header row"):
        read_validated_samples(write_csv(log[["Timestamp", *NAMES]], path, header=False))


def test_game_prompts_are_not_read_as_labels(tmp_path):
    values = create_log(1)[NAMES].to_numpy()
    path = write_game_log(values, tmp_path / "faceexpressions.csv")
    path.write_text(path.read_text().replace("None", "Anger"))
    samples = read_validated_samples(path)
    np.testing.assert_array_equal(samples.fea, np.float32(values))
    assert set(samples.table["label"]) == {""}


def test_invalid_table_errors_name_the_location(tmp_path):
    log, path = create_log(), tmp_path / "log.csv"
    assert "no column JawDrop" in run_expecting_error(
        "fit", "--config", "mlp", "--data.root", write_csv(log.drop(columns="JawDrop"), path)
    )
    log.loc[3, "DimplerL"] = 7
    assert "log.csv, line 5: DimplerL is outside [0, 1]" in run_expecting_error(
        "inspect", "--data.root", write_csv(log, path)
    )
    assert "Record more participants" in run_expecting_error(
        "fit", "--config", "mlp", "--data.root", write_csv(create_log(2), path)
    )


@given(participant_count=st.integers(3, 12), seed=st.integers(0, 999))
def test_random_split_is_by_participant_and_trains_on_every_class(tmp_path_factory, participant_count, seed):
    log = create_log(participant_count, 12)
    log.loc[0, "Label"] = "rare"
    config = DataConfig(str(write_csv(log, tmp_path_factory.mktemp("log") / "log.csv")), split_seed=seed)
    table = validate_samples(assign_splits(read_samples(config, {"fea"}), config)).table
    assert table.groupby("participant")["split"].nunique().max() == 1
    assert set(table["split"]) == {"train", "validation", "test"}
    assert table["label"][table["split"] == "train"].nunique() == 5
    assert len(table) == 11 * participant_count  # without the frames of lost tracking


def test_test_command_reuses_the_training_split(log_run, tmp_path):
    run_cli("test", "--ckpt_path", log_run / "run", "--data.root", log_run / "log.csv", "--out", "whole")
    (test_participant,) = load_predictions(tmp_path / "whole")["participant"].unique()
    assert load_metrics(tmp_path / "whole")["models"]["mlp"]["accuracy"] > 0.9
    # With an additional participant, a new random split would differ.
    extended_log = pd.concat([create_log(), create_log(1, seed=5).assign(Participant="A")])
    run_cli(
        "test",
        "--ckpt_path",
        log_run / "run",
        "--data.root",
        write_csv(extended_log, tmp_path / "log.csv"),
        "--out",
        "grown",
        "--report",
        "false",
    )
    assert set(load_predictions(tmp_path / "grown")["participant"]) == {test_participant, "A"}


def test_unknown_labels_require_a_label_map(log_run, tmp_path):
    other = create_log(2, seed=7).replace({"Smile": "Joy"}).rename(columns={"Label": "Pose"})
    test = (
        "test",
        "--ckpt_path",
        log_run / "run",
        "--data.root",
        write_csv(other, tmp_path / "log.csv"),
        "--data.columns.label",
        "pose",
        "--other_study",
    )
    assert "Rename or drop each with --data.label_map" in run_expecting_error(*test)
    run_cli(*test, "--data.label_map", "{JOY: smile}", "--out", "mapped", "--report", "false")
    rows = load_predictions(tmp_path / "mapped")
    assert (rows["predicted"][rows["label"] == "smile"] == "smile").mean() > 0.9


def test_per_participant_files_with_custom_features(tmp_path):
    units = {"BrowLowererL": "AU04", "JawDrop": "AU26", "LipCornerPullerL": "AU12"}
    (tmp_path / "logs").mkdir()
    for name, rows in create_log().groupby("Participant"):
        write_csv(
            (5 * rows[list(units)]).rename(columns=units).assign(Label=rows["Label"]), tmp_path / "logs" / f"{name}.csv"
        )
    printed = run_cli(
        "fit", "--config", "mlp", "--data.root", "logs", "--data.features", "[AU04, AU12, AU26]", "--out", "run"
    )
    assert "Split by participant: train P" in printed
    run_cli("predict", "--ckpt_path", "run", "--data.root", "logs/P0.csv", "--out", "out")
    rows = load_predictions(tmp_path / "out").dropna(subset="predicted")
    assert (rows["predicted"] == rows["label"]).mean() > 0.9


def test_fusion_trains_on_custom_photos_and_feas(tmp_path):
    log = create_log(4, 12).assign(central=lambda log: [f"photos\\{row}.png" for row in log.index])
    (tmp_path / "study/photos").mkdir(parents=True)
    for row in log.index:
        Image.new("L", (90, 60), 4 * row).save(tmp_path / f"study/photos/{row}.png")
    write_csv(log, tmp_path / "study/log.csv")
    overrides = "{image: {model.image_size: 32, model.epochs: [1, 0, 0, 0, 0, 0]}}"
    run_cli("reproduce", "--data.root", "study", "--stages", "late_average", "--overrides", overrides, "--out", "runs")
    assert {name: model["n"] for name, model in load_metrics(tmp_path / "runs")["models"].items()} == {
        "mlp": 11,
        "image": 11,
        "late_average": 11,
    }


def test_real_log_gives_the_same_predictions_in_every_format(trained, tmp_path):
    original = get_shared_path("quest-pro-log") / "FaceExpressionData.csv"

    def predict(path):
        run_cli("predict", "--ckpt_path", trained / "mlp", "--data.root", path, "--out", "out")
        return load_predictions(tmp_path / "out")["predicted"].fillna("").tolist()

    expected = predict(original)
    assert (len(expected), sum(map(bool, expected))) == (3922, 3548)
    log = pd.read_csv(original)
    values = (
        log.rename(columns=lambda name: name.replace("_", ""))[NAMES].fillna(0).mul(list(map(bool, expected)), axis=0)
    )
    assert (
        predict(write_csv(log, tmp_path / "excel.csv", ";", ",", "\r\n\r\n", "Study 4\r\n", "utf-8-sig", "Max"))
        == expected
    )
    assert predict(write_csv(values, tmp_path / "bare.csv", header=False)) == expected
    assert predict(write_game_log(values.to_numpy(), tmp_path / "game.csv")) == expected


def test_binary_action_units_work_from_fit_to_export(tmp_path):
    """Zeros are a face at rest, the study is recognized, and a fine-tuned model inherits the columns."""
    log = create_log()
    units = (
        (log[["BrowLowererL", "JawDrop", "LipCornerPullerL"]] > 0.5)
        .astype(int)
        .set_axis(["AU04", "AU26", "AU12"], axis=1)
    )
    units = units.join(log[["Participant", "Label"]]).sample(frac=1, random_state=0)
    data_args = "--data.root", write_csv(units, tmp_path / "units.csv")
    run_cli("fit", "--config", "mlp", *data_args, "--data.features", "[AU04, AU12, AU26]", "--out", "first")
    run_cli("fit", "--config", "mlp", *data_args, "--model.init_from", "first", "--out", "run")
    run_cli("test", "--ckpt_path", "run", *data_args, "--report", "false")
    rows = load_predictions(tmp_path / "run/test")
    assert (len(rows), rows["participant"].nunique()) == (48, 1)
    assert set(rows["predicted"][rows["label"] == "rest"]) == {"rest"}
    run_cli("export", "--ckpt_path", "run")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"fea": np.float32([[0] * 3, [-1] * 3])})
    np.testing.assert_allclose(exported, Predictor.load("run")([[0] * 3, [-1] * 3]).fillna(0), atol=1e-5)
    assert exported.sum(1) == pytest.approx([1, 0])


def test_rounded_training_data_is_recognized_and_another_study_is_reported(log_run, tmp_path):
    test = "test", "--ckpt_path", log_run / "run", "--out", "out", "--data.root"
    run_cli(*test, write_csv(create_log().round(2)[5:], tmp_path / "rounded.csv"), "--report", "false")
    assert load_predictions(tmp_path / "out")["participant"].nunique() == 1
    assert "counts as another study" in run_cli(
        *test, write_csv(create_log(seed=1), tmp_path / "other.csv"), "--other_study"
    )


def test_split_matches_zero_padded_ids_and_lists_missing_ids(tmp_path):
    log = write_csv(
        create_log().assign(Participant=lambda log: log["Participant"].str.replace("P", "0")), tmp_path / "log.csv"
    )
    printed = run_cli(
        "inspect", "--data.root", log, "--data.split", "{train: [01, 02, 7], validation: [03], test: [04]}"
    )
    assert re.search(r"train\W+all\W+94", printed)
    assert "without samples here: 7." in printed


def test_zeros_in_a_feature_subset_are_not_lost_tracking(tmp_path):
    log, features = create_log(1), ["JawDrop", "LipCornerPullerL"]
    log[features] = 0
    for columns, lost in (
        (list(log), [10]),
        (features, []),
    ):  # the other weights distinguish a resting face from lost tracking
        table = read_validated_samples(write_csv(log[columns], tmp_path / "log.csv"), features=features).table
        assert table.index[~table["has_fea"]].tolist() == lost
