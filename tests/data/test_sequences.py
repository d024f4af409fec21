"""Sequences of FEAs: reading them, windowing logs, the LSTM, and streams."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    assert_same_weights,
    create_log,
    get_fusion_args,
    get_shared_path,
    load_metrics,
    load_predictions,
    load_real_log,
    load_weights,
    read_validated_samples,
    run_cli,
    run_expecting_error,
    write_log,
)
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback, Trainer, seed_everything
from torch.utils.data import DataLoader

from lightning_fer import FusionModel, LstmModel, PairedData, Predictor, SequenceData, UserError
from lightning_fer.data.sequences import build_sequences
from lightning_fer.inference.stream import StreamBuffer
from lightning_fer.networks.fusion import Sizes
from lightning_fer.networks.product import Product
from lightning_fer.schema import EMOTIONS, FEA_NAMES

JSON, CSV = "emoji-hero-vr-db-dfea", "emoji-hero-vr-db-dfea-as-csv"
NAMES = list(FEA_NAMES)
TRAINER_OPTIONS = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


def get_sequences_by_id(samples):
    table = samples.table[samples.table["sequence"] >= 0]
    return dict(zip(table["sample"], samples.sequences[table["sequence"].to_numpy()], strict=True))


def test_json_and_csv_sequences_are_sorted_by_time(data):
    expected = {
        directory.name: np.float32([json.loads(file.read_text()) for file in sorted(directory.iterdir())])
        for directory in (data / JSON).glob("*/*/*")
    }
    for file in (data / CSV).glob("*.csv"):  # as a spreadsheet might save them, under another name
        Path("resaved").mkdir(exist_ok=True)
        table = pd.read_csv(file).sample(frac=1, random_state=0).rename(columns={"sequence_id": "Sequence ID"})
        table.to_csv(f"resaved/{file.name}", sep=";", decimal=",", index=False)
    for root in (data, data / JSON, data / CSV, "resaved"):
        np.testing.assert_equal(get_sequences_by_id(read_validated_samples(root)), expected)
    assert len(expected) == 93 and len(get_sequences_by_id(read_validated_samples("resaved/test_set.csv"))) == 21

    indices = set()
    for file in data.glob("*-sfea/*/*/*.json"):
        (index,) = np.flatnonzero((expected[file.stem] == np.float32(json.loads(file.read_text()))).all(1))
        indices.add(index)
    assert max(indices) == 29 and len(indices) > 1  # the static sample is a frame, and not always the last


def test_invalid_sequences_are_listed_with_their_locations(data):
    root = shutil.copytree(data / JSON, Path("invalid", JSON))
    short, empty, out_of_range, mixed, moved, copied = (
        sorted(directory.glob("*"))[0] for directory in sorted(root.glob("test_set/*"))[:6]
    )
    next(short.iterdir()).unlink()
    next(empty.iterdir()).write_text("")
    next(out_of_range.iterdir()).write_text(json.dumps([2] * 63))
    shutil.copy(next(moved.iterdir()), mixed)
    moved.rename(root / "test_set/Anger" / moved.name)
    table = pd.read_csv(next((data / CSV).glob("test*")))
    table.loc[40, "timestamp"] = table.loc[41, "timestamp"]
    table.loc[70, "Label"] = 6
    write_log(table.drop(index=3), f"invalid/{CSV}/test_set.csv")
    (copied / ".DS_Store").write_text("stray")
    message = run_expecting_error("inspect", "--data.root", "invalid")
    for location, cause in (
        (short, "has 29 frames"),
        (empty, "not a JSON list"),
        (out_of_range, "outside [0, 1]"),
        (mixed, "like its directory"),
        (moved.name, "is filed as anger"),
        (table["sequence_id"][3], "has 29 frames"),
        (table["sequence_id"][40], "missing or duplicate timestamps"),
        (table["sequence_id"][70], "is filed as anger and surprise"),
    ):
        assert any(str(location) in line and cause in line for line in message.splitlines()), cause
    assert "8 problems" in message
    assert "--config lstm" in run_expecting_error("fit", "--config", "mlp", "--data.root", "invalid")
    assert "synth --sequences" in run_expecting_error(
        "fit", "--config", "lstm", "--data.root", next(data.glob("*-sfea"))
    )


def compute_reference_window(times, end):
    """The windowing rule as documented."""
    start = end
    while start and 0 <= times[start] - times[start - 1] <= 0.25:
        start -= 1
    ticks = [times[end] - lag / 30 for lag in range(29, 0, -1)]
    return [min(range(start, end + 1), key=lambda index: abs(times[index] - tick)) for tick in ticks] + [end]


@given(st.sampled_from([10, 30, 62.8, 72, 90, 270]), st.sampled_from([0, 1.8e9]), st.integers(0, 2**16))
def test_window_is_the_last_second_of_a_contiguous_recording(rate, start, seed):
    rng = np.random.default_rng(seed)
    steps = np.where(rng.random(240) < 0.02, rng.choice([0.6, 30, -5], 240), rng.uniform(0.8, 1.2, 240) / rate)
    times, participants = start + steps.cumsum(), np.arange(240) % 2 if rate > 30 else np.arange(240) // 120
    tracked = rng.random(240) > 0.05 * (rate > 60)
    sequences, sequence_indices = build_sequences(np.float32(np.arange(240))[:, None], times, tracked, participants)
    assert ((sequence_indices >= 0) == tracked).all()
    for participant in (0, 1):
        rows, buffer = np.flatnonzero(tracked & (participants == participant)), StreamBuffer()
        is_regular = np.r_[True, True, ~((np.diff(times[rows])[:-1] > 0.125) & (np.diff(times[rows])[1:] > 0.25))]
        for index, row in enumerate(rows):
            window = sequences[sequence_indices[[row]]][0]
            buffer.add(np.float32([row]), True, 0, times[row])
            np.testing.assert_array_equal(buffer.get_sequence(), window)
            if index % 10 == 0 and is_regular[: index + 1].all():  # two long intervals can be read as a low frame rate
                expected = times[rows[compute_reference_window(times[rows], index)]]
                ticks = times[row] - np.arange(29, -1, -1) / 30
                np.testing.assert_allclose(
                    abs(times[window[:, 0].astype(int)] - ticks), abs(expected - ticks), atol=3e-5
                )


def test_log_windows_include_unlabeled_frames_and_share_memory():
    log = create_log(2).assign(Timestamp=np.arange(96) / 30)
    log.loc[:40, "Label"] = ""
    write_log(log[:60], "logs/first.csv")
    write_log(log[60:], "logs/second.csv")
    samples = read_validated_samples("logs")
    assert samples.sequences.frames is samples.fea
    windows = samples.sequences[samples.table["sequence"].to_numpy()[[45, 50, 62]]]
    for window, rows in zip(windows, ([*range(16, 46)], [48] * 28 + [49, 50], [60] * 28 + [61, 62]), strict=True):
        np.testing.assert_array_equal(window, np.float32(log[NAMES].iloc[rows]))
    assert (
        read_validated_samples(write_log(log.assign(Timestamp=1.8e9 + 5 * np.arange(96)), "trials.csv")).sequences
        is None
    )


def test_lstm_matches_the_authors_architecture(trained, data):
    model = LstmModel()
    model.configure_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 116_231
    assert sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) == 115_719
    assert model.network.lstm.bias_ih_l0.view(4, 128).mean(1).tolist() == [0, 1, 0, 0]

    stored = {
        key.removeprefix("network."): value.numpy() for key, value in load_weights(trained / "lstm/version_0").items()
    }
    training = pd.read_csv(data / CSV / "training_set.csv")[NAMES]
    np.testing.assert_allclose(stored["centre"], training.mean(), atol=1e-6)
    np.testing.assert_allclose(stored["spread"], training.std(ddof=0).mask(lambda std: std < 1e-4, 1), atol=1e-6)
    rows = load_predictions(trained / "lstm/version_0/test")
    test = pd.read_csv(data / CSV / "test_set.csv", index_col="sequence_id").loc[rows["sample"][0], NAMES]
    state = cell = np.zeros(128)
    for frame in (test.to_numpy() - stored["centre"]) / stored["spread"]:
        gates = stored["lstm.weight_ih_l0"] @ frame + stored["lstm.weight_hh_l0"] @ state + stored["lstm.bias_ih_l0"]
        input_gate, forget_gate, _, output_gate = 1 / (1 + np.exp(-gates.reshape(4, 128)))
        cell = forget_gate * cell + input_gate * np.tanh(gates[256:384])
        state = output_gate * np.tanh(cell)
    hidden = (stored["hidden.weight"] @ state + stored["hidden.bias"]).clip(0)
    odds = np.exp(stored["classifier.weight"] @ hidden + stored["classifier.bias"])
    np.testing.assert_allclose(rows.filter(like="p_").iloc[0], odds / odds.sum(), atol=1e-5)


class ShuffledSequenceData(SequenceData):
    def read(self, source):
        samples = super().read(source)
        members = np.random.default_rng(0).permuted(samples.sequences.members, axis=1)
        return replace(samples, sequences=replace(samples.sequences, members=members))


def test_lstm_learns_from_frame_order(monkeypatch):
    monkeypatch.setattr("lightning_fer.data.synthetic._write_images", lambda *_: None)
    run_cli("synth", "--out", "study", "--scale", 0.25, "--sequences", "true")
    accuracy = {}
    for data_class in (ShuffledSequenceData, SequenceData):
        seed_everything(31)
        model, data, trainer = LstmModel(), data_class(root=f"study/{CSV}"), Trainer(max_epochs=200, **TRAINER_OPTIONS)
        trainer.fit(model, data)
        accuracy[data_class] = trainer.test(model, data, verbose=False)[0]["test_accuracy"]
    assert accuracy[SequenceData] > accuracy[ShuffledSequenceData] + 0.1
    history = pd.DataFrame(model.card.history.rows)
    assert model.card.history.weights_epoch == history["val_loss"].idxmin() == len(history) - 13
    assert history["lr"][model.card.history.weights_epoch + 4] == history["lr"][model.card.history.weights_epoch] / 2
    assert model.class_weights.mean() == pytest.approx(1)


class InterruptOnce(Callback):
    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 9 and Path("stop").exists():
            Path("stop").unlink()
            raise UserError("stopped")


def test_resumed_lstm_has_identical_weights(data, tmp_path):
    fit = (
        "fit",
        "--config",
        "lstm",
        "--data.root",
        data / CSV,
        "--model.lr",
        0.02,
        "--trainer.callbacks",
        "test_sequences.InterruptOnce",
    )
    run_cli(*fit, "--out", "whole")
    Path("stop").touch()
    assert "stopped" in run_expecting_error(*fit, "--out", "resumed")
    assert "Resuming" in run_cli(*fit, "--out", "resumed")
    assert_same_weights(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "whole"))
    assert Path("resumed/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


def test_lstm_trains_on_a_custom_dataloader():
    rows = [{"sequence": torch.rand(30, 63), "label": number % 7} for number in range(14)]
    Trainer(max_epochs=1, **TRAINER_OPTIONS).fit(model := LstmModel(), DataLoader(rows, 4), DataLoader(rows, 4))
    torch.testing.assert_close(model.network.centre, torch.cat([row["sequence"] for row in rows]).mean(0))
    with pytest.raises(UserError, match="sequences of"):
        Trainer(max_epochs=1, **TRAINER_OPTIONS).fit(
            LstmModel(), DataLoader([row | {"sequence": row["sequence"][0]} for row in rows])
        )


@pytest.mark.parametrize("config", ["late_average", "intermediate_cross_attention"])
def test_fusions_accept_an_lstm(trained, data, tmp_path, config):
    parts = *get_fusion_args(trained), "--model.fea_ckpt", trained / "lstm"
    run_cli("fit", "--config", config, "--data.root", data, *parts, "--trainer.max_epochs", 1, "--out", "run")
    run_cli("test", "--ckpt_path", "run", "--data.root", data, "--report", "false")
    rows = load_predictions(tmp_path / "run/test").set_index("sample")
    if config == "late_average":
        image, lstm = (
            load_predictions(trained / name / "version_0/test").set_index("sample") for name in ("image", "lstm")
        )
        expected = (image.filter(like="p_") + lstm.filter(like="p_").loc[image.index]) / 2
        np.testing.assert_allclose(rows.filter(like="p_"), expected, atol=1e-5)
    else:
        model = FusionModel.load_from_checkpoint("run")
        (scores,) = Trainer(**TRAINER_OPTIONS).test(model, PairedData(root=data), verbose=False)
        assert scores["test_accuracy"] == pytest.approx((rows["label"] == rows["predicted"]).mean())
    sequence = get_sequences_by_id(read_validated_samples(data / CSV))[rows.index[0]]
    run_cli("export", "--ckpt_path", "run", "--out", "fusion.onnx")
    probabilities = Predictor.load("fusion.onnx")(image=next(data.rglob(f"{rows.index[0]}-0.jpg")), sequence=sequence)
    np.testing.assert_allclose([*probabilities.values()], rows.filter(like="p_").iloc[0], atol=1e-4)


def test_crossval_compares_mlp_and_lstm_on_a_log(log_run, tmp_path):
    overrides = "--overrides", "{'*': {trainer.max_epochs: 2}}"
    run_cli(
        "crossval",
        "--config",
        "[mlp, lstm]",
        "--data.root",
        log_run / "log.csv",
        "--data.features=[JawDrop, BrowLowererL]",
        "--folds",
        2,
        *overrides,
        "--out",
        "out",
    )
    assert [(pair["a"], pair["n"]) for pair in load_metrics(tmp_path / "out")["comparisons"]] == [("lstm", 5 * 47)]


def test_authors_sequence_predictions_give_the_reference_scores(tmp_path):
    static, sequence_path = (
        get_shared_path("authors-predictions"),
        get_shared_path("authors-sequence-predictions") / "fea.csv",
    )
    image, columns = pd.read_csv(static / "image.csv", index_col="sample"), [f"p_{name}" for name in EMOTIONS]
    tables = image, pd.read_csv(sequence_path, index_col="sample").loc[image.index]
    inputs = [torch.tensor(table[columns].to_numpy(np.float32)).clamp(min=1e-5).log() for table in tables]
    labels, participants = torch.tensor(list(map(EMOTIONS.index, image["label"]))), image["participant"].to_numpy()
    correct = 0
    for held_out in (torch.tensor(participants == participant) for participant in set(participants)):
        head = Product(Sizes(7, 0, 0))
        head.fit_on_validation([logits[~held_out] for logits in inputs], labels[~held_out])
        correct += (head(*(logits[held_out] for logits in inputs)).argmax(1) == labels[held_out]).sum().item()
    assert correct / 756 == pytest.approx(0.823, abs=0.005)

    Path("lstm").mkdir()
    shutil.copy(sequence_path, "lstm/predictions.csv")
    Path("lstm/about.json").write_text(json.dumps({"format": 2, "name": "lstm", "section": "sequences"}))
    run_cli("report", static / "fea.csv", "lstm")
    results = load_metrics(tmp_path / "report")
    (pair,) = results["comparisons"]
    np.testing.assert_allclose([pair["difference"], *pair["difference_ci"]], [0.0661, 0.0291, 0.1058], atol=0.005)
    assert results["models"]["lstm"]["paper"]["accuracy"] == round(results["models"]["lstm"]["accuracy"], 4)
    assert "follow-up" in Path("report/tables/summary.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "smoothing"), [("lstm", 0), ("lstm", 0.5), ("mlp", 0.5)])
def test_stream_matches_predict(trained, tmp_path, name, smoothing):
    log, predictor = load_real_log(), Predictor.load(trained / name)
    predict = "predict", "--ckpt_path", trained / name, "--smoothing", smoothing, "--out", "out"
    run_cli(*predict, "--data.root", get_shared_path("quest-pro-log") / "FaceExpressionData.csv")
    expected = load_predictions(tmp_path / "out").filter(like="p_")
    rows = log.iloc[np.r_[:400, 3200:3700]].to_dict("records")  # where tracking starts, and where it is lost
    streamed = pd.DataFrame([predictor.stream(row, row["timeSinceStartup"], smoothing) for row in rows])
    np.testing.assert_allclose(streamed[:400], expected[:400], atol=1e-5)
    np.testing.assert_allclose(streamed[-300:], expected[3400:3700], atol=1e-5)
    assert expected["p_anger"].count() == 3548
    if not smoothing:
        np.testing.assert_allclose(predictor(log), expected, atol=1e-5)


def test_stream_separates_participants_and_detects_frozen_tracking(trained, tmp_path):
    log = create_log(2).assign(Timestamp=np.tile(np.arange(48) / 10, 2)).drop(columns="Label")
    log.loc[20:35, NAMES] = log.loc[20, NAMES].to_numpy()
    log = log.sort_values("Timestamp", kind="stable")
    run_cli(
        "predict",
        "--ckpt_path",
        trained / "lstm",
        "--data.root",
        write_log(log, "log.csv"),
        "--smoothing",
        3,
        "--out",
        "out",
    )
    expected, predictor = (
        load_predictions(tmp_path / "out").filter(like="p_").to_numpy(),
        Predictor.load(trained / "lstm"),
    )
    streamed = pd.DataFrame(
        predictor.stream(row[NAMES], row["Timestamp"], 3, row["Participant"]) for _, row in log.iterrows()
    )
    before_detection = log.index.isin(range(20, 31))
    np.testing.assert_allclose(streamed[~before_detection], expected[~before_detection], atol=1e-5)
    assert np.isnan(expected[log.index.isin(range(20, 36))]).all()
    for invalid_input, message in ((np.zeros((40, 63)), "30 frames"), (log[NAMES], "column 'time'")):
        with pytest.raises(UserError, match=message):
            predictor(invalid_input)
