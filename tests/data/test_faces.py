"""Face detection and cropping in camera frames and videos."""

import io
import shutil
import urllib.request
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import (
    TINY_IMAGE,
    create_log,
    load_centered_frames,
    load_predictions,
    run_cli,
    run_expecting_error,
    write_log,
)
from PIL import Image
from sklearn.datasets import load_sample_images

from lightning_fer import Predictor, UserError
from lightning_fer.data import face_detection
from lightning_fer.schema import FEA_NAMES

BLANK_FRAME = np.full((720, 1280, 3), 200, np.uint8)


def crop_reference(file, box):
    """The data set's crop, from the reference detector's box."""
    side = min(max(1.8 * box.w, 400), 720)
    left, top = (
        min(max(box.x + box.w / 2 - side / 2, 0), 1280 - side),
        min(max(box.y + 0.3 * box.h - side / 2, 0), 720 - side),
    )
    square = cv2.imread(str(file))[int(top) : int(top + side), int(left) : int(left + side)]
    small = cv2.resize(square, (224, 224), interpolation=cv2.INTER_LANCZOS4)
    return Image.open(io.BytesIO(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 95])[1]))


def test_boxes_and_crops_match_the_data_set(frames):
    for box in pd.read_csv(frames / "boxes.csv").itertuples():
        frame = Image.open(frames / box.file)
        np.testing.assert_allclose(face_detection.find_face(np.asarray(frame)), box[2:6], atol=2)
        difference = face_detection.crop_face(np.asarray(frame), face_detection.Box(*box[2:6])) - np.float32(
            crop_reference(frames / box.file, box)
        )
        assert np.abs(difference).mean() < 0.5
    np.testing.assert_allclose(
        face_detection.find_face(np.asarray(frame.resize((640, 360)))), np.array(box[2:6]) / 2, atol=12
    )
    portrait = np.pad(np.asarray(frame)[:, 280:1000], ((280, 280), (0, 0), (0, 0)), "edge")
    np.testing.assert_allclose(face_detection.find_face(portrait), np.add(box[2:6], [-280, 280, 0, 0]), atol=25)


def test_images_without_a_face_give_no_box(frames, monkeypatch):
    temple, flower = (np.asarray(Image.fromarray(image).resize((1280, 720))) for image in load_sample_images().images)
    assert [face_detection.find_face(image) for image in (BLANK_FRAME, BLANK_FRAME[:1, :1], temple, flower)] == [
        None
    ] * 4
    monkeypatch.setenv("LIGHTNING_FER_FACE_SCORE", "0.1")
    assert face_detection.find_face(flower)


def test_detector_is_downloaded_once_and_verified(frames, monkeypatch, tmp_path):
    detector_bytes = (frames / "blaze_face_short_range.tflite").read_bytes()
    responses = [detector_bytes, detector_bytes[:-1] + b"x"]
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: io.BytesIO(responses.pop()))
    monkeypatch.setenv("LIGHTNING_FER_DETECTOR", str(frames / "boxes.csv"))
    with pytest.raises(UserError, match="not the face detector"):
        face_detection.get_face_detector()
    monkeypatch.delenv("LIGHTNING_FER_DETECTOR")
    with pytest.raises(UserError, match="unexpected hash"):
        face_detection.get_face_detector()
    assert not list(tmp_path.rglob("*.tflite"))
    for _ in range(2):
        face_detection._load_detector.cache_clear()
        face_detection.get_face_detector()
    assert next(tmp_path.rglob("*.tflite")).read_bytes() == detector_bytes


def test_crop_setting_is_stored_with_the_model(frames, trained, tmp_path):
    boxes = pd.read_csv(frames / "boxes.csv")
    Path("photos").mkdir()
    for file in boxes["file"]:
        shutil.copy(frames / file, "photos")
    Image.fromarray(BLANK_FRAME).save("photos/band-006-blank.jpg")
    photos = "--data.root", "photos", "--data.pattern", "{label}-{participant}-{}.jpg"
    fit = "fit", *TINY_IMAGE, "--model.epochs", "[1, 0, 0, 0, 0, 0]", *photos, "--out", "run"
    assert "--data.crop true" in run_expecting_error(*fit)
    assert "examples have no face" in run_cli(*fit, "--data.crop", "true") + run_cli(
        "test", "--ckpt_path", "run", *photos, "--report", "false"
    )
    run_cli("export", "--ckpt_path", "run", "--out", "run.onnx")
    expected = Predictor.load("run", crop=False)([crop_reference(frames / box.file, box) for box in boxes.itertuples()])
    for model in ("run", "run.onnx"):
        run_cli("predict", "--ckpt_path", model, "--data.root", "photos", "--out", "out")
        rows = load_predictions(tmp_path / "out").set_index("sample").filter(like="p_")
        np.testing.assert_allclose(rows.loc[boxes["file"]], expected, atol=2e-3)
        assert rows.loc["band-006-blank.jpg"].isna().all()
        np.testing.assert_allclose(Predictor.load(model)([f"photos/{name}" for name in rows.index]), rows, atol=1e-4)

    assert "--data.crop true" in run_expecting_error(
        "predict", "--ckpt_path", trained / "image", "--data.root", "photos", "--out", "no"
    )
    with pytest.raises(UserError, match="crop=True"):
        Predictor.load(trained / "image")(BLANK_FRAME)


def test_crop_false_reuses_the_run_without_crop(data):
    fit = "fit", *TINY_IMAGE, "--model.epochs", "[1, 0, 0, 0, 0, 0]", "--data.root", data, "--out", "run"
    run_cli(*fit, "--data.crop", "false")
    assert "already finished" in run_cli(*fit)
    Image.fromarray(BLANK_FRAME).save("frame.png")
    assert "--data.crop true" in run_expecting_error("predict", "--ckpt_path", "run", "--data.root", "frame.png")


@pytest.fixture
def video(frames):
    """Twelve frames at 10 Hz, of which the fourth has no face. Returns them as RGB."""
    pixels = list(load_centered_frames(frames).values())[:12]
    pixels[3] = BLANK_FRAME
    writer = cv2.VideoWriter("cam.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (1280, 720))
    list(map(writer.write, pixels))
    writer.release()
    capture = cv2.VideoCapture("cam.mp4")
    return [capture.read()[1][..., ::-1] for _ in pixels]


@pytest.mark.figures
def test_video_gets_one_row_per_frame(video, trained, get_onnx_path, tmp_path):
    per_frame = Predictor.load(trained / "image", crop=True)(video)
    expected = per_frame.rolling(3, min_periods=1).mean().where(per_frame["anger"].notna(), axis=0)
    write_log(pd.DataFrame({"onset": [0.2], "duration": 0.5, "label": "Fear"}), "events.csv")
    for model in (trained / "image", get_onnx_path("image")):
        options = "--smoothing", 0.25, "--data.events", "events.csv", "--out", "out"
        run_cli("predict", "--ckpt_path", model, "--data.root", "cam.mp4", *options)
        rows = load_predictions(tmp_path / "out")
        np.testing.assert_allclose(rows.filter(like="p_"), expected, atol=1e-4)
        np.testing.assert_allclose(rows["time"], np.arange(12) / 10)
        assert rows.index[rows["predicted"].isna()].tolist() == [3]
        assert pd.read_csv("out/trials.csv")[["frames", "tracked"]].values.tolist() == [[5, 4]]
        assert Path("out/timeline.png").exists()

    Path("bad.mp4").write_text("no video")
    predict = "predict", "--out", "no", "--ckpt_path"
    assert "unreadable as a video" in run_expecting_error(*predict, get_onnx_path("image"), "--data.root", "bad.mp4")
    assert "takes no images" in run_expecting_error(*predict, get_onnx_path("mlp"), "--data.root", "cam.mp4")
    assert "only `predict`" in run_expecting_error("inspect", "--data.root", "cam.mp4")


@pytest.mark.parametrize("name", ["late_concat", "late_all_views_lstm"])
def test_fusion_predicts_from_a_video_and_a_log(video, trained, get_onnx_path, tmp_path, name):
    log = create_log(1).assign(Timestamp=100 + np.arange(48) / 20, Scene=np.arange(48)).drop(columns="Label")[:21]
    predictor, predict = (
        Predictor.load(trained / name, crop=True),
        ("predict", "--data.root", "cam.mp4", "--out", "out"),
    )
    view, expected = predictor.inputs[0], []
    for row in range(24):  # the video starts at the log's third row, and ends after the log
        frame = log[list(FEA_NAMES)].iloc[row] if row < 21 else None
        image_inputs = {view: video[row // 2 - 1]} if row and row % 2 == 0 else {}
        expected.append(predictor.stream(frame, 100 + row / 20, **image_inputs))
    for model in (trained / name, get_onnx_path(name)):
        run_cli(
            *predict, "--ckpt_path", model, "--log", write_log(log, "log.csv"), "--offset", 100.1, "--keep", "Scene"
        )
        rows = load_predictions(tmp_path / "out")
        np.testing.assert_allclose(rows.filter(like="p_")[:10], pd.DataFrame(expected[2:21:2]), atol=1e-4)
        assert rows["Scene"][:10].tolist() == [*range(2, 21, 2)] and rows["time"][0] == 100.1
        assert rows["predicted"].isna()[[3, 4, 11]].tolist() == [name == "late_concat"] * 3
    assert "outside the log's range" in run_expecting_error(
        *predict, "--ckpt_path", model, "--log", "log.csv", "--offset", 0
    )
    assert "--log and --offset require each other" in run_expecting_error(
        *predict, "--ckpt_path", model, "--log", "log.csv"
    )
