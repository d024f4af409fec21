"""Face tracking, timestamps and directories of videos."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import TINY_IMAGE, export_run, load_centered_frames, load_predictions, run_cli, run_expecting_error

from lightning_fer import Predictor
from lightning_fer.data.face_detection import Box, Detection, detect_faces, find_face
from lightning_fer.inference.face_tracking import track_face

LEFT, RIGHT = Box(100, 100, 200, 200), Box(700, 100, 160, 160)


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("videos") / "run"
    run_cli("fit", *TINY_IMAGE, "--model.epochs", "[1, 0, 0, 0, 0, 0]", "--data.root", data, "--out", run)
    return export_run(run, run.parent)


def write_video(path, frames, codec="mp4v"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 25, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame))
    writer.release()
    return path


def create_noise_frames(seeds):
    return [np.random.default_rng(seed).integers(256, size=(128, 128, 3), dtype=np.uint8) for seed in seeds]


def predict_video(model, root, *options):
    output = run_cli("predict", "--ckpt_path", model, "--data.root", root, "--out", "out", *options)
    return output, load_predictions(Path("out"))


@pytest.mark.parametrize(
    ("left", "right", "expected", "has_other_faces"),
    [  # one character per frame. C: a confident detection. w: a weak one
        ("wwCCwwww", "........", "LLLLLLLL", False),
        ("wwwCwwww", "C..C..C.", "........", False),
        ("CCCCCCCC", "...C....", "LLLLLLLL", False),
        ("CC.ww.CC", "........", "LL....LL", False),
        ("CCC.....", ".....CCw", "LLL..RRR", False),
        ("CCw.CCww", "CCCCCCCC", "LLL.LLLL", True),
    ],
)
def test_track_needs_two_confident_frames_and_stays_on_one_face(left, right, expected, has_other_faces):
    detections = [
        [Detection(box, code == "C") for box, code in zip((RIGHT, LEFT), codes, strict=True) if code != "."]
        for codes in zip(right, left, strict=True)
    ]
    boxes = {index: {"L": LEFT, "R": RIGHT}[code] for index, code in enumerate(expected) if code != "."}
    assert track_face(detections) == (boxes, has_other_faces)


def test_one_of_two_faces_is_followed(frames, model):
    centered = load_centered_frames(frames)
    first, second = (centered[f"band-{name}.jpg"][:, 320:960] for name in ("006-front", "042-left_3quarter"))
    images = [np.hstack([first, second]), np.hstack([second, first])] * 3  # the higher score changes sides
    assert {find_face(image[..., ::-1]).x < 640 for image in images} == {True, False}
    output, rows = predict_video(model, write_video("two.mp4", images))
    assert "shows several faces" in output and rows["predicted"].notna().all()
    boxes = track_face([detect_faces(image[..., ::-1]) for image in images]).boxes
    assert len(boxes) == 6 and len({box.x < 640 for box in boxes.values()}) == 1


def test_face_is_followed_below_the_threshold(frames, model, monkeypatch):
    monkeypatch.setenv("LIGHTNING_FER_FACE_SCORE", "0.85")
    centered = load_centered_frames(frames)
    front, side = centered["band-006-front.jpg"], centered["large-042-left_3quarter.jpg"]
    assert find_face(side[..., ::-1]) is None
    blank = np.full_like(front, 200)
    output, rows = predict_video(model, write_video("cam.mp4", [side, front, front, side, blank, front, blank]))
    assert rows["predicted"].notna().tolist() == [True] * 4 + [False] * 3 and "several" not in output


def test_rotated_face_gets_no_prediction(frames, model):
    images = [cv2.imread(str(file)) for file in sorted(frames.glob("*.jpg"))]
    rotated = [np.rot90(image, 1 + index % 3)[..., ::-1] for index, image in enumerate(images)]
    assert Predictor.load(model, crop=True)(rotated).isna().all(axis=None)
    output, rows = predict_video(model, write_video("cam.mp4", [np.rot90(images[0])] * 3))
    assert "Rotate the video" in output and rows["predicted"].isna().all()


def test_directory_gives_a_recording_for_each_video(model):
    seeds = {"train/Fear/P1.mp4": (0, 50, 100), "train/Anger/P1.ts": (150, 200), "test/Fear/P2.avi": (250, 20)}
    expected = []
    for name in sorted(seeds):
        path = write_video(f"clips/{name}", create_noise_frames(seeds[name]))
        expected.append(predict_video(model, path, "--data.crop", "false")[1])
    for checkpoint in (model, model.with_suffix("")):
        rows = predict_video(checkpoint, "clips", "--data.crop", "false")[1]
        np.testing.assert_allclose(rows.filter(like="p_"), pd.concat(expected).filter(like="p_"), atol=1e-4)
    assert rows["time"].tolist() == [0, 0.04, 0, 0.04, 0, 0.04, 0.08] and rows["sample"].is_unique
    assert rows["label"].tolist() == ["fear"] * 2 + ["anger"] * 2 + ["fear"] * 3
    assert pd.read_csv("out/shares.csv")["participant"].tolist() == ["P2", "P1", "P1"]
    assert "matches no file" in run_expecting_error(
        "predict", "--ckpt_path", model, "--data.root", "clips", "--data.pattern", "{label}.mov"
    )
    assert "has only videos" in run_expecting_error("inspect", "--data.root", "clips")


def test_truncated_video_is_reported(model):
    path = Path(write_video("cam.avi", create_noise_frames(range(100)), "MJPG"))
    assert "truncated" not in predict_video(model, path, "--data.crop", "false")[0]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "of 4.0 s can be read" in predict_video(model, path, "--data.crop", "false")[0]


@pytest.mark.parametrize(
    ("timestamps_ms", "frame_count", "expected"),
    [
        ([80, 120, 160, 0, 0], 5, [0, 0.04, 0.08, 0.12, 0.16]),  # H.264 with B-frames in AVI
        ([0, 40, 240, 440, 640], 17, [0, 0.04, 0.24, 0.44, 0.64]),  # WebM with a variable frame rate
    ],
)
def test_times_start_at_zero_and_increase(model, monkeypatch, timestamps_ms, frame_count, expected):
    """OpenCV cannot write such files, so its capture reports the properties that it gives for them."""
    open_capture = cv2.VideoCapture

    class Capture:
        def __init__(self, *arguments):
            self.capture, self.timestamps_ms = open_capture(*arguments), iter(timestamps_ms)

        def __getattr__(self, name):
            return getattr(self.capture, name)

        def get(self, key):
            if key == cv2.CAP_PROP_POS_MSEC:
                return next(self.timestamps_ms)
            return frame_count if key == cv2.CAP_PROP_FRAME_COUNT else self.capture.get(key)

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    output, rows = predict_video(model, write_video("cam.avi", create_noise_frames(range(5))), "--data.crop", "false")
    assert rows["time"].tolist() == expected and "truncated" not in output
