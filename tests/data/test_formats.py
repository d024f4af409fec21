"""One study in every file format and layout. Each row is read, or is counted as skipped."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import create_log, load_predictions, read_validated_samples, run_cli, write_log
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_fer import Predictor, UserError
from lightning_fer.data.readers import long_form, raw_table, records
from lightning_fer.schema import FEA_NAMES

NAMES = list(FEA_NAMES)
ID_COLUMNS = ["Timestamp", "Participant", "Label"]


def to_frames(log, rng):
    """Objects with the weights in one of four forms, beside nested objects and lists that are not about the face."""
    form = rng.integers(4)
    frames = []
    for row in log.to_dict("records"):
        weights = {name: row[name] for name in NAMES}
        face = (
            weights,
            {"weights": [*weights.values()]},
            {"face": {"upper": dict([*weights.items()][:20]), "lower": dict([*weights.items()][20:])}},
            {"shapes": [{"name": name, "score": value} for name, value in weights.items()]},
        )[form]
        eyes = [{"side": side, "valid": bool(rng.integers(2))} for side in "LR"]
        extras = {"eyes": eyes, "gaze": {"valid": bool(rng.integers(2)), "x": 0.5}} if form < 3 else {}
        frames.append({name: row[name] for name in ID_COLUMNS if name in row} | face | extras)
    return frames


def write_nested_json(log, directory, rng):
    frames = iter(to_frames(log.drop(columns="Participant"), rng))
    people = [
        {
            "id": name,
            "gaze": [{"time": 0, "x": 1}] * 30,
            "baseline": [next(frames)],
            "task": [next(frames) for _ in rows[1:]],
        }
        for name, rows in log.groupby("Participant").indices.items()
    ]
    (directory / "log.json").write_text(json.dumps({"version": 2, "people": people}, indent=1))


def write_keyed_json(log, directory, rng):
    (directory / "log.json").write_text(json.dumps(dict(enumerate(to_frames(log, rng)))))


def write_pandas_json(log, directory, rng):
    log.to_json(directory / "log.json", orient=rng.choice(["columns", "index", "records", "split", "table"]))


def write_column_lists(log, directory, rng):
    (directory / "log.json").write_text(json.dumps({"device": "Quest Pro", "data": log.to_dict("list")}))


def write_json_lines(log, directory, rng):
    lines = [{"type": "file", "version": 1}, *to_frames(log, rng)]
    lines.insert(rng.integers(len(lines)), {"type": "marker", "Timestamp": 0.05})
    (directory / "log.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"Timestamp": 9, "wei')


def write_json_lines_with_schema(log, directory, rng):
    names = rng.permutation(NAMES).tolist()
    rows = log[ID_COLUMNS].assign(values=log[names].to_numpy().tolist()).to_json(orient="records", lines=True)
    (directory / "log.ndjson").write_text(json.dumps({"type": "schema", "names": names}) + "\n" + rows)


def write_long_format(log, directory, rng):
    rows = log.melt(ID_COLUMNS, NAMES, "Expression", "Weight", ignore_index=False)
    layout = rng.integers(4)
    rows = rows.sort_index(kind="stable") if layout else rows  # else it is sorted by name
    if layout == 2:  # the time advances within a frame
        rows["Timestamp"] += 1e-5 * rows["Expression"].map(NAMES.index)
    if layout >= 2:  # it starts in the middle of a frame
        rows = pd.concat([rows[40:63].assign(Timestamp=lambda part: part["Timestamp"] - 0.1), rows])
    rows.assign(row=range(len(rows))).to_csv(directory / "log.txt", index=False)


def write_bids(log, directory, rng):
    for name, rows in log.groupby("Participant"):
        table, stem = rows.drop(columns="Participant"), directory / f"{name}_task-a_tracksys-Face"
        table.to_csv(f"{stem}_motion.tsv", sep="\t", index=False, header=False)
        channels = pd.DataFrame({"name": ["elapsed", *table.columns[1:]], "type": ["LATENCY", *["MISC"] * 64]})
        channels.to_csv(f"{stem}_channels.tsv", sep="\t", index=False)
        Path(f"{stem}_motion.json").write_text('{"SamplingFrequency": 10}')


def write_workbook(log, directory, rng):
    with pd.ExcelWriter(directory / "log.xlsx") as workbook:
        pd.DataFrame({"Notes": ["room B"]}).to_excel(workbook, sheet_name="About")
        for number, (name, rows) in enumerate(log.groupby("Participant")):
            table = rows.assign(**{"valid": True} if number else {}).sample(frac=1, axis=1, random_state=rng)
            table.to_excel(workbook, sheet_name=name, index=False, startrow=rng.integers(3), startcol=rng.integers(3))


def write_prefixed_columns(log, directory, rng):
    table = log.rename(columns={name: f"face_{name}" for name in NAMES})
    write_log(table.assign(Side="left", Latency=rng.uniform(10, 30, len(log))), directory / "log.csv")


def write_file_per_participant(log, directory, rng):
    for name, rows in log.groupby("Participant"):
        write_log(rows.drop(columns="Participant"), directory / name / "face.csv")


WRITERS = [function for name, function in globals().items() if name.startswith("write_") and name != "write_log"]


def get_expected_rows(log):
    return pd.DataFrame(
        {"participant": log["Participant"], "label": log["Label"].str.lower(), "time": log["Timestamp"]}
    )


@pytest.mark.parametrize("write_study", WRITERS)
@settings(max_examples=8)
@given(seed=st.integers(0, 999))
def test_every_format_gives_the_same_samples(tmp_path_factory, write_study, seed):
    log, directory = create_log(2, 12, seed), tmp_path_factory.mktemp("study")
    write_study(log, directory, np.random.default_rng(seed))
    samples = read_validated_samples(directory)
    np.testing.assert_array_equal(samples.fea, log[NAMES].to_numpy(np.float32))
    assert samples.table["lost"].tolist() == (~log[NAMES].any(axis=1)).tolist()
    expected = get_expected_rows(log)
    pd.testing.assert_frame_equal(samples.table[list(expected)], expected, check_dtype=False)


def test_fit_validate_predict_and_predictor_agree_in_every_format(tmp_path):
    log = create_log(3, 12)
    fit = "fit", "--config", "mlp", "--trainer.max_epochs", 1, "--out", "run", "--data.root"
    run_cli(*fit, write_log(log, "log.csv"))
    expected = get_expected_rows(log).assign(p_smile=Predictor.load("run")(log)["smile"])
    for seed, write_study in enumerate(WRITERS):
        (directory := tmp_path / write_study.__name__).mkdir()
        write_study(log, directory, np.random.default_rng(seed))
        scoring = "--ckpt_path", "run", "--data.root", directory, "--out"
        run_cli("predict", *scoring, "predicted")
        predicted = load_predictions(Path("predicted"))[list(expected)]
        pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5)
        if write_study in (write_nested_json, write_workbook, write_long_format):  # these name their samples alike
            assert "has already finished" in run_cli(*fit, directory)
        run_cli("validate", *scoring, "validated", "--report", "false")
        validated = load_predictions(Path("validated"))
        rows = expected[expected["participant"].isin(validated["participant"])].dropna()
        assert validated["participant"].nunique() == 1
        assert validated["label"].tolist() == rows["label"].tolist()
        np.testing.assert_allclose(validated["p_smile"], rows["p_smile"], atol=1e-5)


def test_lists_and_sheets_are_named_and_other_records_are_counted(tmp_path):
    log, rng = create_log(2, 12), np.random.default_rng(0)
    write_nested_json(log, tmp_path, rng)
    write_workbook(log, tmp_path, rng)
    samples = read_validated_samples("log.json")
    assert samples.table["kept list"].tolist() == ["baseline", *["task"] * 11] * 2
    assert "skipped 60 records without weights in 'gaze'" in samples.notes[0]
    samples = read_validated_samples("log.xlsx")
    assert samples.table["kept sheet"].tolist() == log["Participant"].tolist()
    assert "skipped the sheets About" in samples.notes[0]


def test_json_record_without_weights_is_lost_only_if_it_stands_for_a_frame():
    frame = {"weights": np.linspace(0, 1, 63).tolist()}
    lines = [{"weights": None}, frame, {"event": "start"}, {"weights": []}, {"valid": False}, frame | {"faceFlags": 3}]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, lines[:-1])))
    assert read_validated_samples("log.jsonl").table["lost"].tolist() == [True, False, True, True]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, [lines[-1], frame | {"faceFlags": 2}])))
    assert read_validated_samples("log.jsonl").table["lost"].tolist() == [False, True]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, [frame, {"weights": [0.5] * 62}])))
    with pytest.raises(UserError, match="line 2: 'weights' is a list of 62 values"):
        read_validated_samples("log.jsonl")


def test_ambiguous_or_invalid_json_is_rejected():
    Path("log.jsonl").write_text(create_log(1, 12).to_json(orient="records", lines=True)[:-2] + ",}\n")
    with pytest.raises(UserError, match="line 12"):
        read_validated_samples("log.jsonl")
    Path("log.json").write_text(json.dumps([{"weights": [0.5] * 63, "hands": [[0.1] * 63] * 2}]))
    with pytest.raises(UserError, match="Either could be the frames"):
        read_validated_samples("log.json")


def test_unrelated_files_are_named_and_unreadable_logs_are_rejected():
    for participant, suffix in ((1, "csv"), (2, "txt")):
        write_log(create_log(1, seed=participant).drop(columns="Participant"), f"study/P{participant}.{suffix}")
    write_log(pd.DataFrame({"participant": ["P1"], "age": [30]}), "study/people.csv")
    other_files = {"readme.txt": "Café, 3 €".encode("cp1252"), "P4.parquet": b"PAR1", "P5.csv": b"", "a.png": b""}
    for name, content in other_files.items():
        Path("study", name).write_bytes(content)
    samples = read_validated_samples("study")
    assert len(samples) == 96
    skipped = " ".join(note for note in samples.notes if note.startswith("Skipped"))
    assert [skipped.count(name) for name in ("people.csv", *other_files, "P1.csv")] == [1, 1, 1, 1, 1, 0]
    for name, content in (
        ("P3.csv", create_log(1).drop(columns="JawDrop").to_csv().encode()),
        ("P3.csv", create_log(1).to_csv().encode("utf-16")),
        ("P3.csv", create_log(1)[NAMES[:60]].to_csv(header=False).encode()),
        ("P3.json", json.dumps([{"weights": [0.5] * 63}] * 9, indent=1)[:-50].encode()),
    ):
        Path("study", name).write_bytes(content)
        with pytest.raises(UserError, match=name):
            read_validated_samples("study")
        assert (
            len(read_validated_samples("study", pattern="{participant}.txt").table.query("participant == 'P2'")) == 48
        )
        Path("study", name).unlink()


def test_stray_cell_in_a_workbook_costs_no_memory():
    create_log(1, 12).to_excel("log.xlsx", index=False)
    workbook = openpyxl.load_workbook("log.xlsx")
    workbook.active["XFD20000"] = "x"
    workbook.save("log.xlsx")
    tracemalloc.start()
    row_count = len(read_validated_samples("log.xlsx"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 12
    assert peak_bytes < 20e6  # the sheet's range has 328 million cells


def test_files_over_a_limit_are_rejected(tmp_path, monkeypatch):
    log, rng = create_log(1, 12), np.random.default_rng(0)
    monkeypatch.setattr(records, "MAX_DOCUMENT_BYTES", 4000)
    monkeypatch.setattr(long_form, "MAX_ROWS", 500)
    log.to_json("log.json", orient="records")
    log.to_json("log.jsonl", orient="records", lines=True)
    write_long_format(log, tmp_path, rng)
    with pytest.raises(UserError, match="Save it as JSON Lines"):
        read_validated_samples("log.json")
    assert len(read_validated_samples("log.jsonl")) == 12
    with pytest.raises(UserError, match="more than 500 rows"):
        read_validated_samples("log.txt")
    with Path("log.csv").open("w") as file:  # sparse, so that only its first lines can be parsed
        file.write("AU01,AU02,AU04\n" + "0.1,0.2,0.3\n" * 300)
        file.truncate(20 * raw_table.MAX_FRAMES)
    with pytest.raises(UserError, match="more than 3,500,000 rows"):
        read_validated_samples("log.csv", features="AU*")
