"""Timestamps, lost tracking, and truncated logs."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import create_log, load_predictions, read_validated_samples, run_cli, run_expecting_error, write_log
from hypothesis import given
from hypothesis import strategies as st

from lightning_fer import Predictor, UserError
from lightning_fer.reporting.timeline import plot_timeline
from lightning_fer.schema import FEA_NAMES

NAMES = list(FEA_NAMES)
MIDNIGHT = pd.Timestamp("2024-03-05 23:59:59.8")


def create_time_formatter(time_format, end_index=None):
    return lambda seconds: (MIDNIGHT + pd.to_timedelta(seconds, "s")).strftime(time_format).str[:end_index]


TIME_ENCODERS = {
    "seconds": lambda seconds: 12.3 + seconds,
    "ms": lambda seconds: (1000 * seconds).round(),
    "µs since boot": lambda seconds: (5e7 + 1e6 * seconds).round(),
    "Unix s": lambda seconds: 1.7e9 + seconds,
    "Unix ms": lambda seconds: 1_700_000_000_000 + (1e3 * seconds).astype(int),
    "Unix µs": lambda seconds: 1_700_000_000_000_000 + (1e6 * seconds).astype(int),
    "Unix ns": lambda seconds: 1_700_000_000_000_000_000 + (1e9 * seconds).astype(int),
    ".NET ticks": lambda seconds: 638_452_440_000_000_000 + (1e7 * seconds).astype(int),
    "ns since boot": lambda seconds: 86_400_000_000_000 + (1e9 * seconds).astype(int),
    "past midnight": create_time_formatter("%H:%M:%S.%f", -3),
    "ms after a colon": create_time_formatter("%H:%M:%S:%f", -3),
    "as in a file's name": create_time_formatter("%Y-%m-%d_%H-%M-%S.%f", -3),
    "minutes": create_time_formatter("%M:%S.%f"),
}


@pytest.mark.parametrize("encoding", TIME_ENCODERS)
@given(rate=st.sampled_from([25, 30, 60, 72, 90, 120]), seed=st.integers(0, 3))
def test_time_unit_is_inferred_from_a_plausible_frame_rate(tmp_path_factory, encoding, rate, seed):
    seconds = (np.arange(48) + np.random.default_rng(seed).uniform(0, 0.2, 48)) / rate
    samples = read_validated_samples(
        write_log(
            create_log(1).assign(Timestamp=TIME_ENCODERS[encoding](seconds)), tmp_path_factory.mktemp("log") / "log.csv"
        )
    )
    np.testing.assert_allclose(samples.table["time"] - samples.table["time"][0], seconds - seconds[0], atol=1.1e-3)
    assert float(samples.notes[-1].split()[-2]) == pytest.approx(rate, rel=0.02)


def test_timecode_is_parsed_as_frame_count():
    codes = [f"09:00:{n // 60:02}:{n % 60:02}.000" for n in range(50, 98)]
    log = create_log(1).drop(columns="Timestamp").assign(Timecode=codes)
    np.testing.assert_allclose(
        read_validated_samples(write_log(log, "log.csv")).table["time"], np.arange(48) / 60, atol=1e-6
    )


def test_ambiguous_time_unit_is_rejected_and_constant_time_is_ignored(log_run, tmp_path):
    predict = "predict", "--ckpt_path", log_run / "run", "--out", "out", "--data.root"
    write_log(create_log(1).assign(Timestamp=111_111 * np.arange(48)), "ambiguous.csv")  # 9 Hz in µs, 90 Hz in ticks
    assert "--data.time_unit" in run_expecting_error(*predict, "ambiguous.csv")
    assert "0.522 s at 90 Hz" in run_cli(*predict, "ambiguous.csv", "--data.time_unit", "ticks")
    for rounded in ("1.70000E+12", ["1.70000E+12"] * 30 + ["1.70001E+12"] * 18):
        assert "ignored as a time column" in run_cli(
            *predict, write_log(create_log(1).assign(Timestamp=rounded), "excel.csv")
        )
        assert "time column is constant" in run_expecting_error(*predict, "excel.csv", "--smoothing", 0.5)
    assert "line 5: the time 'inf'" in run_expecting_error(
        *predict, write_log(create_log(1).replace({"Timestamp": {0.3: np.inf}}), "inf.csv")
    )


@pytest.mark.figures
def test_timeline_shows_unix_time_relative_to_its_start():
    start = 1_799_178_051
    axes = plot_timeline(np.eye(2), start + np.array([0.25, 0.5]), ["a", "b"], "", [(start + 0.5, start + 0.75)]).axes[
        0
    ]
    assert (axes.get_xlim(), axes.get_xlabel()) == ((0.25, 0.75), "Seconds after 1799178051")
    assert axes.collections[-1].get_segments()[0][0, 0] == 0.5


@pytest.mark.figures
def test_timeline_uses_the_log_timestamps():
    figure = plot_timeline(np.eye(2)[[0, 0, 1, 1]], np.array([12.3, 12.4, 12.5, 12.6]), ["a", "b"], "")
    assert figure.axes[0].get_xlim() == pytest.approx((12.3, 12.7))


@pytest.mark.parametrize("column", ["success", "ValidExpressions"])
def test_frames_flagged_invalid_are_lost(column):
    log = create_log(1).assign(**{column: lambda log: (log.index > 1).astype(int)})
    assert np.flatnonzero(read_validated_samples(write_log(log, "log.csv")).table["lost"]).tolist() == [0, 1, 10]


def test_frozen_frames_are_lost_but_constant_feature_subsets_are_not(log_run):
    log = create_log(1)
    log.loc[12:20, NAMES], log.loc[25:40, NAMES] = log.loc[12, NAMES].tolist(), log.loc[25, NAMES].tolist()
    expected = [10, *range(25, 41)]  # at 10 Hz, nine equal frames last under a second
    assert np.flatnonzero(read_validated_samples(write_log(log, "log.csv")).table["lost"]).tolist() == expected
    assert np.flatnonzero(Predictor.load(log_run / "run")(log)["smile"].isna()).tolist() == expected
    resting = create_log(1).assign(JawDrop=0.25, DimplerL=0.5)
    for columns in (list(resting), ["Timestamp", "JawDrop", "DimplerL"]):
        assert (
            read_validated_samples(write_log(resting[columns], "log.csv"), features=["JawDrop", "DimplerL"])
            .table["lost"]
            .sum()
            <= 1
        )


@pytest.mark.parametrize("last_column", ["Label", "Timestamp", "FaceValid", "Participant", "JawDrop"])
def test_truncation_at_any_byte_drops_only_the_last_row(last_column):
    log = create_log(1).assign(FaceValid=True, Participant="P12", Timestamp=lambda log: 20.05 + log["Timestamp"])
    log[last_column] = log.pop(last_column)
    complete = read_validated_samples(write_log(log, "participant_1.csv"))
    text = Path("participant_1.csv").read_text().rstrip()
    start, last_cell_start = text.rindex("\n") + 2, text.rindex(",") + 1
    for end in (
        start,
        start + 9,
        last_cell_start - 1,
        last_cell_start,
        *(() if last_column == "JawDrop" else range(last_cell_start + 1, len(text) - 2)),
        len(text),
    ):
        for padding in ("", "\0" * 300):
            Path("participant_1.csv").write_text(text[:end] + padding)
            samples, row_count = read_validated_samples("participant_1.csv"), 47 + (end == len(text))
            pd.testing.assert_frame_equal(samples.table, complete.table[:row_count], obj=text[start:end][-20:])
            assert any("middle of a row" in note for note in samples.notes) == (row_count == 47)


def test_truncated_row_after_an_unlabeled_row_is_dropped():
    text = create_log(1).assign(Label=lambda log: log["Label"][:40]).to_csv(index=False)
    Path("log.csv").write_text(text[:-60])
    assert len(read_validated_samples("log.csv")) == 47


def test_repeated_header_and_rounding_error_are_accepted_and_percentages_rejected():
    log = create_log(1)
    log.loc[3, ["JawDrop", "DimplerL"]] = -1e-8, 1.0000001
    Path("log.csv").write_text(log[:9].to_csv(index=False) + log[9:].to_csv(index=False))
    np.testing.assert_array_equal(read_validated_samples("log.csv").fea, log[NAMES].clip(0, 1).to_numpy(np.float32))
    log[NAMES] = 100 * log[NAMES].clip(0, 1)
    with pytest.raises(UserError, match=r"from 0 to 100.*divide"):
        read_validated_samples(write_log(log, "log.csv"))


def test_onnx_model_outputs_zeros_for_invalid_weights(log_run):
    run_cli("export", "--ckpt_path", log_run / "run")
    frames = np.float32([[50] * 63, [np.nan] + [0.1] * 62, [0.1] * 63])
    assert onnxruntime.InferenceSession("model.onnx").run(None, {"fea": frames})[0].sum(1) == pytest.approx([0, 0, 1])


def test_predictor_accepts_bf16_and_nested_lists(trained):
    mlp, image, pixels = (
        Predictor.load(trained / "mlp"),
        Predictor.load(trained / "image"),
        np.arange(48).reshape(4, 4, 3),
    )
    assert mlp(torch.full((63,), 0.5, dtype=torch.bfloat16)) == mlp([0.5] * 63)
    assert image(pixels.tolist()) == image(pixels)


def test_smoothing_is_in_seconds_for_millisecond_timestamps(log_run, tmp_path):
    for name, scale in (("s", 1), ("ms", 1000)):
        log = write_log(
            create_log(1).assign(Timestamp=lambda log, scale=scale: scale * log["Timestamp"]), f"{name}.csv"
        )
        run_cli("predict", "--ckpt_path", log_run / "run", "--data.root", log, "--smoothing", 0.25, "--out", name)
    pd.testing.assert_frame_equal(*(load_predictions(tmp_path / name).iloc[:, 1:] for name in ("s", "ms")))
