"""Face detection and cropping that reproduce EmoHeVRDB's preprocessing."""

import hashlib
import os
import threading
import urllib.request
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_fer.errors import UserError
from lightning_fer.schema import IMAGE_SIZE
from lightning_fer.utils.extras import require_extra
from lightning_fer.utils.files import get_cache_directory, write_atomically

DETECTOR_URL = (  # Google's BlazeFace, Apache-2.0
    "https://storage.googleapis.com/mediapipe-models/face_detector/blaze_face_short_range/float16/1/"
    "blaze_face_short_range.tflite"
)
_SHA256 = "b4578f35940bf5a1a655214a1cce5cab13eba73c1297cd78e1a04c2380b0152f"
_MODEL_BYTES = 229_746
_INPUT_SIZE = 128
_ANCHORS = np.concatenate(
    [
        (np.indices((cells, cells))[::-1].reshape(2, -1).T.repeat(anchor_count, 0) + 0.5) / cells
        for cells, anchor_count in ((16, 2), (8, 6))
    ]
)
_MIN_SCORE = 0.1
_IOU_THRESHOLD = 0.3  # boxes that overlap more show the same face
_DEFAULT_SCORE_THRESHOLD = 0.5
_MIN_UPRIGHT_SCORE = 0.8  # rotated faces score lower, so a face that reaches it needs no rotation check
_MAX_ROTATION_GAIN = 0.05
# In pixels of the data set's frames, whose shorter side is 720.
_REFERENCE_SIZE, _MIN_FACE_SIZE, _MIN_CROP_SIZE = 720, 150, 400
_LOCK = threading.Lock()  # an OpenCV network stores its input, so it is not thread-safe


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Detection(NamedTuple):
    box: Box
    is_confident: bool  # it reaches the score threshold


def find_face(rgb: np.ndarray) -> Box | None:
    """Return the box that the data set authors' pipeline gives for a [height, width, 3] uint8 frame, or None.

    That pipeline runs on BGR and assumes an upright face, so it accepts scores that a flower also reaches. Here, a box
    below the score threshold is accepted only if an overlapping detection on the RGB frame reaches the threshold.
    """
    for box, score in _detect_candidates(rgb)[:1]:
        is_confident = score >= _get_score_threshold() or any(
            are_overlapping(box, other) for other in _detect_confident_boxes(rgb)
        )
        if is_confident and (score >= _MIN_UPRIGHT_SCORE or not is_rotated(rgb)):
            return box
    return None


def detect_faces(rgb: np.ndarray) -> list[Detection]:
    """Return all boxes by descending score. A confident detection on the RGB frame counts for its best match."""
    candidates = _detect_candidates(rgb)
    confident_boxes = {box for box, score in candidates if score >= _get_score_threshold()}
    for rgb_box in _detect_confident_boxes(rgb) if candidates else ():
        confident_boxes.update([box for box, _ in candidates if are_overlapping(box, rgb_box)][:1])
    return [Detection(box, box in confident_boxes) for box, _ in candidates]


def is_rotated(rgb: np.ndarray) -> bool:
    """Whether a rotation by 90, 180 or 270° raises the best score, as the mean of BGR and RGB.

    The detector's keypoints are no substitute: for a rotated face under a headset, they are often upright.
    """
    if _get_score_threshold() == _MIN_SCORE:  # the authors' setting, which accepts every detection
        return False

    def compute_best_score(pixels: np.ndarray) -> float:
        return max((score for _, score in _run_detector(pixels)), default=0)

    rotations = (np.rot90(rgb, turn_count) for turn_count in range(4))
    scores = [(compute_best_score(pixels) + compute_best_score(pixels[..., ::-1])) / 2 for pixels in rotations]
    return max(scores[1:]) > scores[0] + _MAX_ROTATION_GAIN


def are_overlapping(first: Box, second: Box) -> bool:
    return bool(_compute_iou(np.array([first]), second)[0] > _IOU_THRESHOLD)


def crop_face(rgb: np.ndarray, face: Box) -> np.ndarray:
    """Return a [224, 224, 3] uint8 crop that includes the headset, resized and JPEG-compressed like the data set."""
    import cv2

    height, width = rgb.shape[:2]
    max_side = min(height, width)
    side = np.clip(max(1.8 * face.width, face.height), _MIN_CROP_SIZE * max_side / _REFERENCE_SIZE, max_side)
    left = np.clip(face.x + face.width / 2 - side / 2, 0, width - side)
    top = np.clip(face.y + 0.3 * face.height - side / 2, 0, height - side)
    square = rgb[int(top) : int(top + side), int(left) : int(left + side)]
    resized = cv2.resize(square, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_LANCZOS4)
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(resized, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 95])
    return cv2.cvtColor(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)  # type: ignore[arg-type]


def extract_face(rgb: np.ndarray) -> np.ndarray | None:
    face = find_face(rgb)
    return None if face is None else crop_face(rgb, face)


def _get_score_threshold() -> float:
    value = os.environ.get("LIGHTNING_FER_FACE_SCORE", _DEFAULT_SCORE_THRESHOLD)
    try:
        if _MIN_SCORE <= float(value) <= 1:
            return float(value)
    except ValueError:
        pass
    raise UserError(f"LIGHTNING_FER_FACE_SCORE is '{value}'. Set it to a number from 0.1 to 1, or unset it.")


def get_face_detector() -> Any:
    """Return the detector network, and download it on first use."""
    with _LOCK:
        return _load_detector(os.environ.get("LIGHTNING_FER_DETECTOR"), get_cache_directory())


@cache
def _load_detector(custom_path: str | None, cache_directory: Path) -> Any:
    require_extra("live", "Finding a face", "cv2")
    import cv2

    path = Path(custom_path).expanduser() if custom_path else cache_directory / DETECTOR_URL.rpartition("/")[2]
    remedy = f"Download {DETECTOR_URL}, and set LIGHTNING_FER_DETECTOR to its path."
    if not (path.is_file() and _has_expected_hash(path.read_bytes())):
        if custom_path:
            raise UserError(f"{path} is not the face detector: it is missing, or has an unexpected hash. {remedy}")
        try:
            with urllib.request.urlopen(DETECTOR_URL, timeout=20) as response:
                content = response.read(_MODEL_BYTES + 1)
        except OSError as error:
            raise UserError(f"Cannot fetch the face detector ({error}). {remedy}") from error
        if not _has_expected_hash(content):
            raise UserError(f"The downloaded face detector has an unexpected hash, and is not used. {remedy}")
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    return cv2.dnn.readNetFromTFLite(np.frombuffer(path.read_bytes(), np.uint8))


def _has_expected_hash(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == _SHA256


def _detect_candidates(rgb: np.ndarray) -> list[tuple[Box, float]]:
    """Return the detections on the BGR frame whose size and aspect ratio the authors' pipeline accepts."""
    min_size = _MIN_FACE_SIZE * min(rgb.shape[:2]) / _REFERENCE_SIZE
    return [
        (box, score)
        for box, score in _run_detector(rgb[..., ::-1])
        if min(box.width, box.height) >= min_size and 0.5 <= box.height / box.width <= 2
    ]


def _detect_confident_boxes(pixels: np.ndarray) -> list[Box]:
    return [box for box, score in _run_detector(pixels) if score >= _get_score_threshold()]


def _run_detector(pixels: np.ndarray) -> list[tuple[Box, float]]:
    """Return boxes and scores in descending score order, after MediaPipe's weighted non-maximum suppression."""
    network = get_face_detector()
    size = max(pixels.shape[:2])
    padding = (size - np.array(pixels.shape[1::-1])) / 2  # left and top
    with _LOCK:
        network.setInput(_preprocess_frame(pixels, padding, size))
        outputs = network.forward(network.getUnconnectedOutLayersNames())
    logits, offsets = (output.reshape(len(_ANCHORS), -1) for output in sorted(outputs, key=np.size))
    scores = 1 / (1 + np.exp(-logits[:, 0].clip(-80, 80)))
    kept = np.argsort(-scores, kind="stable")[: (scores >= _MIN_SCORE).sum()]
    sizes = offsets[kept, 2:4] / _INPUT_SIZE
    centers = _ANCHORS[kept] + offsets[kept, :2] / _INPUT_SIZE
    boxes = np.hstack([(centers - sizes / 2) * size - padding, sizes * size])
    scores = scores[kept]
    detections = []
    while len(boxes):
        overlapping = _compute_iou(boxes, boxes[0]) > _IOU_THRESHOLD
        overlapping[0] = True  # even if it has no area
        detections.append((Box(*map(int, np.average(boxes[overlapping], 0, scores[overlapping]))), float(scores[0])))
        boxes, scores = boxes[~overlapping], scores[~overlapping]
    return detections


def _preprocess_frame(pixels: np.ndarray, padding: np.ndarray, size: int) -> np.ndarray:
    """Pad to a black square and subsample to [1, 3, 128, 128] in [-1, 1]. Interpolation would shift the boxes."""
    x, y = np.rint(np.arange(_INPUT_SIZE) * size / _INPUT_SIZE - padding[:, None]).astype(int)
    columns, rows = (x >= 0) & (x < pixels.shape[1]), (y >= 0) & (y < pixels.shape[0])
    square = np.zeros((_INPUT_SIZE, _INPUT_SIZE, 3), np.float32)
    square[np.ix_(rows, columns)] = pixels[np.ix_(y[rows], x[columns])]
    return np.ascontiguousarray(square.transpose(2, 0, 1))[None] / np.float32(127.5) - 1


def _compute_iou(boxes: np.ndarray, box: Any) -> np.ndarray:
    corner, size = np.array(box[:2]), np.array(box[2:])
    intersection_size = np.minimum(boxes[:, :2] + boxes[:, 2:], corner + size) - np.maximum(boxes[:, :2], corner)
    area = intersection_size.clip(0).prod(1)
    return area / (boxes[:, 2:].prod(1) + size.prod() - area).clip(1e-9)
