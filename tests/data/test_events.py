"""Events tables: which log they belong to, and which frames they label."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_log, load_predictions, read_validated_samples, run_cli, run_expecting_error, write_log
from hypothesis import given
from hypothesis import strategies as st

from lightning_fer import UserError
from lightning_fer.schema import FEA_NAMES

NAMES = list(FEA_NAMES)


def write_unlabeled_log(path, seed=0, **columns):
    """48 frames at 10 Hz."""
    return write_log(create_log(1, seed=seed)[["Timestamp", *NAMES]].assign(**columns), path)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return str(path)


def count_labels(samples):
    table = samples.table
    return table[table["label"] != ""].groupby(["participant", "label"]).size().to_dict()


def test_out_of_range_and_conflicting_events_are_reported(log_run):
    predict = (
        "predict",
        "--ckpt_path",
        log_run / "run",
        "--data.root",
        write_log(create_log(1).drop(columns="Label"), "log.csv"),
        "--out",
        "out",
    )
    for rows, message in (
        (
            "onset,duration\n1,1\n7000,1000",
            r"line 3: the event from 7000.000 to 8000.000 s is outside log.csv, which runs from 0.000 to 4.700",
        ),
        (
            "onset,offset,label\n0,2,smile\n1.5,3,frown",
            r"1.500 s is frown by events.csv, line 3, and smile by events.csv, line 2",
        ),
    ):
        Path("events.csv").write_text(rows)
        assert re.search(message, run_expecting_error(*predict, "--data.events", "events.csv"))
    assert "Pass the events table in --data.events" in run_expecting_error(*predict, "--by", "condition")


def test_each_log_uses_its_events_file_and_time_unit():
    for participant, label in ((1, "smile"), (10, "frown")):
        write_log(
            create_log(1, seed=participant)[NAMES].assign(time=100 * np.arange(48)), f"study/sub-{participant}_face.csv"
        )
        Path(f"study/sub-{participant}_events.tsv").write_text(
            f"onset\tduration\ttrial_type\n100\t200\t{label}\n900\tn/a\tn/a\n"
        )
    table = read_validated_samples("study", events="*_events.tsv").table
    assert table[table["label"] != ""][["participant", "label", "time"]].to_numpy().tolist() == [
        ["sub-10", "frown", 0.1], ["sub-10", "frown", 0.2], ["sub-1", "smile", 0.1], ["sub-1", "smile", 0.2]
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("pattern", "template"),
    [
        ("*_events.tsv", "study/logs/{}_events.tsv"),
        ("events_*.tsv", "study/logs/events_{}.tsv"),
        ("events/*.tsv", "study/events/{}.tsv"),
        ("elsewhere/*.tsv", "elsewhere/{}.tsv"),
    ],
)
def test_events_table_belongs_to_the_log_whose_name_it_has(pattern, template):
    for number in (1, 10, 11):
        write_unlabeled_log(f"study/logs/P{number}.csv", number)
        write_text(template.format(f"P{number}"), f"onset\tduration\tlabel\n0\t1\tclass{number}\n")
    expected = {(f"P{number}", f"class{number}"): 10 for number in (1, 10, 11)}
    assert count_labels(read_validated_samples("study", events=pattern)) == expected
    Path(template.format("P10")).unlink()
    with pytest.raises(UserError, match=r"P10\.csv has no events table"):
        read_validated_samples("study", events=pattern)


@given(seed=st.integers(0, 999))
def test_events_label_exactly_the_frames_in_their_interval(tmp_path_factory, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("events")
    log = create_log(2).drop(columns="Label").assign(Timestamp=np.tile(np.arange(48) / 10, 2))
    starts, ends = np.sort(rng.permutation(47)[:6]).reshape(3, 2).T
    events = pd.DataFrame(
        {"participant": rng.integers(2, size=3), "onset": starts / 10, "duration": (ends - starts) / 10}
    )
    write_log(events.assign(label=list("abc")), directory / "events.csv")
    expected = np.full(96, "", object)
    for participant, start, end, label in zip(events["participant"], starts, ends, "abc", strict=True):
        expected[48 * participant + start : 48 * participant + end] = label
    samples = read_validated_samples(write_log(log, directory / "log.csv"), events=str(directory / "events.csv"))
    assert samples.table["label"].tolist() == expected.tolist()


def test_events_must_fit_their_recording():
    write_unlabeled_log("log.csv")
    with pytest.raises(UserError, match=r"1\.000 to 901\.000 s is mostly outside log\.csv, .* 0\.000 to 4\.700 s"):
        read_validated_samples("log.csv", events=write_text("events.csv", "onset,duration\n1,900"))
    cut_off = read_validated_samples("log.csv", events=write_text("events.csv", "onset,duration,label\n2,4,a"))
    assert count_labels(cut_off) == {("", "a"): 28}
    write_unlabeled_log("log.csv", Timestamp=np.arange(48) % 30 / 10)
    with pytest.raises(UserError, match=r"from 0\.000 to 2\.900 s and again from 0\.000 to 1\.700 s"):
        read_validated_samples("log.csv", events=write_text("events.csv", "onset,duration\n1,1"))


def test_numeric_onset_is_seconds_in_a_log_of_dates():
    seconds = np.r_[np.arange(24), 18010 + np.arange(24)] / 10
    write_unlabeled_log("log.csv", Timestamp=pd.Timestamp("2024-03-01") + pd.to_timedelta(seconds, "s"))
    samples = read_validated_samples("log.csv", events=write_text("events.csv", "onset,duration,label\n1801,1,a"))
    assert np.flatnonzero(samples.table["label"] == "a").tolist() == list(range(24, 34))


@pytest.mark.parametrize("missing", ["NA", "n/a", "N/A", "#N/A", "NaN", "null"])
def test_missing_values_are_spelled_alike_in_logs_and_events(missing):
    write_unlabeled_log("log.csv", Label=missing)
    rows = f"onset,duration,label\n-3,1,early\n0,1,a\n1,1,{missing}\n{missing},{missing},late"
    samples = read_validated_samples("log.csv", events=write_text("events.csv", rows))
    assert count_labels(samples) == {("", "a"): 10}
    assert samples.notes[-1].endswith("on lines 2, 5.")


@pytest.mark.parametrize("has_latency", [False, True])
def test_bids_times_come_from_the_latency_channel_or_the_sampling_frequency(has_latency):
    log = create_log(1)[NAMES].assign(**{"clock": 2 * np.arange(48)} if has_latency else {})
    log.to_csv("sub-01_tracksys-face_motion.tsv", sep="\t", index=False, header=False)
    channels = pd.DataFrame({"name": list(log), "type": ["LATENCY" if name == "clock" else "MISC" for name in log]})
    channels.to_csv("sub-01_tracksys-face_channels.tsv", sep="\t", index=False)
    write_text("sub-01_tracksys-face_motion.json", json.dumps({"SamplingFrequency": 4}))
    np.testing.assert_allclose(read_validated_samples(".").table["time"], np.arange(48) * (2 if has_latency else 0.25))
    log.to_csv("sub-01_tracksys-face_motion.tsv", index=False, header=False)
    with pytest.raises(UserError, match="Separate them by tabs"):
        read_validated_samples(".")


def test_table_without_onsets_labels_whole_recordings(log_run):
    for number in range(4):
        write_log(create_log(1, seed=number)[NAMES][:5], f"study/00{number}.csv")
    clips = write_text("study/clips.csv", "clip,class,subject\n000,Smile,A\n001,Frown,A\n002,Smile,B\n003,Smile,B")
    expected = {("A", "smile"): 5, ("A", "frown"): 5, ("B", "smile"): 10}
    assert count_labels(read_validated_samples("study", events=clips)) == expected
    run_cli("predict", "--ckpt_path", log_run / "run", "--data.root", "study", "--data.events", clips, "--out", "out")
    assert load_predictions(Path("out")).groupby(["participant", "label"]).size().to_dict() == expected
    assert pd.read_csv("out/trials.csv")["frames"].tolist() == [5] * 4
    with pytest.raises(UserError, match=r"line 3 repeats the recording of .*line 2"):
        read_validated_samples("study", events=write_text(clips, "clip,class\n000,Smile\n000,Frown"))
