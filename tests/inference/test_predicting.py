"""`predict`, `Predictor` and `export` agree with `test`, and with each other."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import create_log, load_metrics, load_predictions, run_cli, run_expecting_error
from PIL import Image

from lightning_fer import Predictor, UserError
from lightning_fer.data.images import load_image
from lightning_fer.reporting.timeline import compute_frame_durations, compute_time_fractions
from lightning_fer.schema import EMOTIONS, FEA_NAMES
from lightning_fer.utils.config_files import CONFIGS

NAMES = list(FEA_NAMES)
NETWORKS = [
    "mlp",
    "fea_plus",
    "image",
    "image_plus",
    *sorted(file.stem for file in CONFIGS.glob("*.yaml") if file.stem.startswith(("late", "inter"))),
]


@pytest.fixture(scope="module")
def sample_table(data):
    """The first seven test reenactments, as a table with image paths."""
    table = pd.read_csv(next(data.rglob("test_set.csv"))).sort_values("file_id")[:7]
    images = {
        view: [str(next(data.rglob(f"{name}-{camera}.jpg"))) for name in table["file_id"]]
        for camera, view in enumerate(("central", "side"))
    }
    return table.assign(**images)


@pytest.mark.figures
def test_recording_gets_one_prediction_per_row_and_a_timeline(log_run, tmp_path):
    log = create_log(1, seed=4).drop(columns=["Participant", "Label"])
    log.to_csv("recording.csv", index=False)
    run_cli("predict", "--ckpt_path", log_run / "run", "--data.root", "recording.csv", "--out", "out")
    rows = load_predictions(tmp_path / "out")
    assert list(rows) == [
        "sample",
        "participant",
        "view",
        "label",
        "predicted",
        "p_frown",
        "p_jaw open",
        "p_rest",
        "p_smile",
        "time",
    ]
    assert rows["time"].equals(log["Timestamp"])
    assert rows.index[rows["predicted"].isna()].tolist() == [10]
    np.testing.assert_allclose(rows.filter(like="p_"), Predictor.load(log_run / "run")(log), atol=1e-6)
    assert Image.open(tmp_path / "out/timeline.png").width > 1000

    run_cli(
        "predict",
        "--ckpt_path",
        log_run / "run",
        "--data.root",
        "recording.csv",
        "--out",
        "smooth",
        "--smoothing",
        0.25,
    )
    expected = rows.filter(like="p_").rolling(3, min_periods=1).mean().where(rows["predicted"].notna(), axis=0)
    np.testing.assert_allclose(load_predictions(tmp_path / "smooth").filter(like="p_"), expected, atol=1e-6)


def test_time_fractions_weight_by_duration_and_exclude_pauses():
    probabilities = np.array([[1, 0]] * 3 + [[0, 1], [np.nan, np.nan]])
    assert compute_time_fractions(
        probabilities, compute_frame_durations(np.array([0, 1, 2, 500, 503.0]))
    ) == pytest.approx([4 / 9, 3 / 9, 2 / 9])


def test_all_image_formats_give_the_same_prediction(trained, sample_table, tmp_path):
    gray, directory = Image.open(sample_table["central"].iloc[0]).convert("L").resize((300, 400)), tmp_path / "photos"
    directory.mkdir()
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    gray.save(directory / "gray.png")
    gray.convert("RGBA").save(directory / "alpha.PNG")
    gray.rotate(90, expand=True).save(directory / "rotated.png", exif=rotation_exif)
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(directory / "deep.png")
    run_cli("predict", "--ckpt_path", trained / "image", "--data.root", directory, "--out", "out")
    rows, predictor = load_predictions(tmp_path / "out"), Predictor.load(trained / "image")
    assert rows["sample"].tolist() == ["alpha.PNG", "deep.png", "gray.png", "rotated.png"]
    pixels = np.array(gray.convert("RGB"))
    probabilities = predictor([directory / "rotated.png", gray, pixels, torch.tensor(pixels).permute(2, 0, 1) / 255])
    np.testing.assert_allclose(
        np.vstack([rows.filter(like="p_"), probabilities]), [list(predictor(gray).values())] * 8, atol=1e-4
    )


def test_predictor_accepts_all_fea_input_types(trained, sample_table):
    predictor, values = Predictor.load(trained / "mlp"), sample_table[NAMES].to_numpy()
    expected = load_predictions(trained / "mlp/version_0/test").filter(like="p_")[:7].to_numpy()
    for batch in (
        values,
        values.tolist(),
        torch.tensor(values),
        np.pad(values, ((0, 0), (0, 7))),
        sample_table.iloc[:, ::-1].rename(columns=str.lower),
    ):
        np.testing.assert_allclose(predictor(batch), expected, atol=1e-6)
    for frame in (values[0], values[0].tolist(), sample_table.iloc[0], sample_table.iloc[0].to_dict()):
        assert predictor(frame) == pytest.approx(dict(zip(EMOTIONS, expected[0], strict=True)), abs=1e-6)
    assert predictor(sample_table.assign(Face_Status=[True] * 6 + [False])).isna().sum(axis=1).tolist() == [0] * 6 + [7]
    assert all(np.isnan(list(predictor(np.full(63, lost)).values())).all() for lost in (0, -1, np.nan))
    assert predictor(values[:0]).shape == (0, 7)
    for invalid_input, message in (
        (values[:, :60], "63 values"),
        (100 * values, "from 0 to 1"),
        (sample_table.drop(columns="JawDrop"), "JawDrop"),
    ):
        with pytest.raises(UserError, match=message):
            predictor(invalid_input)


def test_product_fusions_predict_with_missing_inputs(trained, data, data_copy, sample_table, tmp_path):
    product, mlp, image = (Predictor.load(trained / name) for name in ("late_all_views", "mlp", "image"))
    assert product(fea=sample_table).idxmax(axis=1).equals(mlp(sample_table).idxmax(axis=1))
    assert (
        product(fea=np.zeros((7, 63)), side=sample_table["side"])
        .idxmax(axis=1)
        .equals(image(sample_table["side"]).idxmax(axis=1))
    )

    incomplete = sample_table.drop(columns=["file_id", "Label"]).reset_index(drop=True)
    incomplete.loc[[0, 3], NAMES], incomplete.loc[[1, 2, 3], "side"], incomplete.loc[[2, 3], "central"] = 0, None, None
    incomplete.to_csv("gaps.csv", index=False)
    run_cli("predict", "--ckpt_path", trained / "late_all_views", "--data.root", "gaps.csv", "--out", "gaps")
    rows = load_predictions(tmp_path / "gaps")
    assert rows.index[rows["predicted"].isna()].tolist() == [3]
    np.testing.assert_allclose(rows.filter(like="p_"), product(incomplete), atol=1e-4)

    shutil.rmtree(data_copy / "emoji-hero-vr-db-si")
    run_cli("predict", "--ckpt_path", trained / "late_product", "--data.root", data_copy, "--out", "no_images")
    assert load_predictions(tmp_path / "no_images")["predicted"].notna().all()
    models = load_metrics(trained)["models"]
    assert models["late_product"]["accuracy_without"] == pytest.approx(
        {"image": models["mlp"]["accuracy"], "fea": models["image"]["accuracy"]}
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_onnx_predictor_and_test_agree(trained, sample_table, tmp_path, name):
    tested = load_predictions(trained / name / "version_0/test")
    expected = tested[tested["view"] != "side"].filter(like="p_")[:7].to_numpy()
    predictor = Predictor.load(trained / name)
    inputs = {
        key: sample_table if key == "fea" else sample_table[key.replace("image", "central")] for key in predictor.inputs
    }
    np.testing.assert_allclose(predictor(**inputs), expected, atol=1e-4)

    run_cli("export", "--ckpt_path", trained / name, "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    arrays = {
        key: value[NAMES].to_numpy() if key == "fea" else np.stack(list(map(load_image, value))).transpose(0, 3, 1, 2)
        for key, value in inputs.items()
    }
    for batch in (1, 7):
        (probabilities,) = session.run(None, {key: np.float32(value[:batch]) for key, value in arrays.items()})
        np.testing.assert_allclose(probabilities, expected[:batch], atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(EMOTIONS)
    assert [entry.version for entry in onnx.load("model.onnx").opset_import] == [15]
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("opset", [13, 20, 25])
def test_export_uses_the_requested_opset_and_outputs_zeros_for_lost_tracking(log_run, opset):
    if opset > onnx.defs.onnx_opset_version():
        assert "Upgrade" in run_expecting_error("export", "--ckpt_path", log_run / "run", "--opset", opset)
        return
    run_cli("export", "--ckpt_path", log_run / "run", "--opset", opset)
    assert [entry.version for entry in onnx.load("model.onnx").opset_import] == [opset]
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["features"]) == NAMES
    assert session.run(None, {"fea": np.float32([[0] * 63, [-1] * 63, [0.5] * 63])})[0].sum(1) == pytest.approx(
        [0, 0, 1]
    )


def test_export_that_differs_from_pytorch_is_not_written(log_run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: [np.full((1, 4), 0.25)])
    assert "differs from PyTorch" in run_expecting_error("export", "--ckpt_path", log_run / "run")
    assert not (tmp_path / "model.onnx").exists()
