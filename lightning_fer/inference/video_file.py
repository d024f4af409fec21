"""Decodes a video file, and finds the time and the face of each frame."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_fer.data.face_detection import Detection, crop_face, detect_faces, is_rotated
from lightning_fer.errors import UserError
from lightning_fer.inference.face_tracking import Track, track_face
from lightning_fer.utils.console import create_progress_bar, print_lines
from lightning_fer.utils.extras import require_extra

_ROTATION_CHECK_INTERVAL = 15  # in frames with a face. A check runs the detector eight times


class VideoFile:
    """`frame_count` (0 if unknown) and `fps` (30 if unknown) are from the header, and may be estimates."""

    def __init__(self, path: Path) -> None:
        require_extra("live", "A video", "cv2")
        for name, level in (("OPENCV_FFMPEG_LOGLEVEL", "-8"), ("OPENCV_LOG_LEVEL", "ERROR")):
            os.environ.setdefault(name, level)
        import cv2

        self.path = path
        capture = self._open_capture()
        count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.frame_count = int(count) if 0 < count < 10**8 else 0
        self.fps = capture.get(cv2.CAP_PROP_FPS) or 30
        capture.release()

    def iter_frames(self, crop: bool) -> Iterator[tuple[float, np.ndarray | None]]:
        """Yield (seconds from the first frame, RGB pixels). With `crop`, the pixels are the face, or None."""
        boxes = self._track_face() if crop else {}
        times = []
        for index, (seconds, pixels) in enumerate(self._decode_frames(self.path.name)):
            times.append(seconds)
            if crop:
                yield seconds, crop_face(pixels, boxes[index]) if index in boxes else None
            else:
                yield seconds, pixels
        self._check_duration(times)

    def _open_capture(self) -> Any:
        import cv2

        if not self.path.is_file():
            raise UserError(f"{self.path} does not exist. Check --data.root.")
        capture = cv2.VideoCapture(str(self.path.resolve()), cv2.CAP_FFMPEG)
        if not capture.isOpened():
            raise UserError(f"{self.path} is unreadable as a video. Copy it again, or convert it to H.264.")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        return capture

    def _decode_frames(self, description: str) -> Iterator[tuple[float, np.ndarray]]:
        """Times are the file's timestamps, since a webcam's frame rate varies."""
        import cv2

        capture = self._open_capture()
        start_time, seconds = None, -1 / self.fps
        with create_progress_bar(None, description, total=self.frame_count or None, unit="frame") as progress:
            while (bgr := capture.read()[1]) is not None:
                timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                start_time = timestamp if start_time is None else start_time
                # AVI has no presentation times, so the frames that the decoder holds back at the end have the time 0.
                seconds = timestamp - start_time if timestamp - start_time > seconds else seconds + 1 / self.fps
                yield seconds, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
                progress.update()
        capture.release()

    def _check_duration(self, times: list[float]) -> None:
        """Compare durations as well as counts, because WebM's frame count is its duration times a nominal rate."""
        if not times:
            raise UserError(f"{self.path} has no frame that can be decoded. Convert it to H.264, or copy it again.")
        duration = times[-1] + np.diff(times[-2:]).sum()
        if max(len(times), duration * self.fps) < 0.98 * self.frame_count - 2:
            print_lines(
                f"{self.path} may be truncated: only {duration:.1f} of {self.frame_count / self.fps:.1f} s can be read."
            )

    def _track_face(self) -> Track:
        """Decode the whole video once, so that a face is also followed backward from its first confident detection."""
        detections: list[list[Detection]] = []

        def iter_frames_with_face() -> Iterator[np.ndarray]:
            for _, pixels in self._decode_frames(f"Finding faces in {self.path.name}"):
                detections.append(detect_faces(pixels))
                if any(detection.is_confident for detection in detections[-1]):
                    yield pixels

        votes = list(map(is_rotated, islice(iter_frames_with_face(), 0, None, _ROTATION_CHECK_INTERVAL)))
        if sum(votes) > len(votes) / 2:
            print_lines(f"The face in {self.path} is sideways or upside down, and is not used. Rotate the video.")
            return {}
        boxes, has_other_faces = track_face(detections)
        if has_other_faces:
            x, y, width, height = np.median(list(boxes.values()), axis=0)
            print_lines(
                f"{self.path} shows several faces. Only the one near x={x + width / 2:.0f}, y={y + height / 2:.0f} px "
                "is used. To choose another, crop the video."
            )
        return boxes
