"""Batched prediction for videos, optionally with the FEAs of a synchronized log."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_fer.data.calibration import check_calibrated_participant
from lightning_fer.data.config import DataConfig
from lightning_fer.data.directories import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_data_files, is_video
from lightning_fer.data.event_files import EventFiles
from lightning_fer.data.events import apply_events
from lightning_fer.data.examples import Examples
from lightning_fer.data.face_detection import get_face_detector
from lightning_fer.data.inputs import IMAGE, INPUTS, has_image_input
from lightning_fer.data.paths import get_relative_name, infer_class_pattern, infer_participant
from lightning_fer.data.preparation import PreparedData, normalize_labels
from lightning_fer.data.readers.formats import TABLE_SUFFIXES
from lightning_fer.data.readers.rows import KEPT_PREFIX
from lightning_fer.data.reading import apply_label_map
from lightning_fer.data.resolver import match_pattern
from lightning_fer.data.samples import Samples
from lightning_fer.data.timestamps import TimeParser, parse_floats
from lightning_fer.errors import DataError, UserError
from lightning_fer.inference.backend import Backend, predict_inputs
from lightning_fer.inference.image_inputs import ImageReader
from lightning_fer.inference.inputs import LazyInput
from lightning_fer.inference.video_file import VideoFile
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.text import (
    canonicalize_values,
    format_truncated_list,
    get_participant_key,
    normalize_class_name,
)

_MAX_TIME_DIFFERENCE_S = 0.1  # between a frame and its matching log row
_BATCH_SIZE = 8


def find_videos(source: DataConfig, inputs: Sequence[str]) -> list[Path]:
    """Return the videos to predict. A directory has none if it also has photos, or tables that the model can use."""
    root = Path(source.root).expanduser()
    if is_video(root):
        return [root]
    if not has_image_input(inputs):
        return []
    takes_tables = source.images or not all(INPUTS[name].is_image for name in inputs)
    files = _find_files(source, VIDEO_SUFFIXES | IMAGE_SUFFIXES | (TABLE_SUFFIXES if takes_tables else set()))
    return files if all(map(is_video, files)) else []


def _find_files(source: DataConfig, suffixes: set[str]) -> list[Path]:
    """List the files under `source.root` that are not events tables."""
    root = Path(source.root).expanduser()
    event_files = EventFiles(source.events, root) if source.events else ()
    return [file for file in find_data_files(root, suffixes) if file not in event_files]


class VideoPredictor:
    """Times are relative to each video's start. With a `log` they are log times, and the video starts at `offset`."""

    def __init__(
        self, backend: Backend, source: DataConfig, log: Samples | None, offset: float, keep: Sequence[str]
    ) -> None:
        self.backend, self.source, self.log, self.offset = backend, source, log, offset
        self.root = Path(source.root).expanduser()
        inputs = backend.inputs
        if not has_image_input(inputs):
            raise UserError(f"The model takes no images, and {self.root} is a video. Give it a log instead.")
        if log is None and len(inputs) > 1 and not backend.card.tolerates_missing:
            raise UserError("The model also takes FEAs. Pass their --log, and the --offset at which the video starts.")
        if log is None and keep:
            raise UserError("--keep copies columns of a --log, and a video has none. Remove --keep.")
        camera_view = "side" if source.views == "side" else "central"
        self.view = IMAGE.name if IMAGE.name in inputs else camera_view
        self._path_fields = self._parse_paths(find_videos(source, inputs))
        self.videos = list(map(VideoFile, self._path_fields))
        if tables := [get_relative_name(file, self.root) for file in _find_files(source, TABLE_SUFFIXES)]:
            print_lines(f"Skipped tables beside the videos: {format_truncated_list(tables, 5)}.")
        if source.crop is not False:
            get_face_detector()
        if log is not None:
            self._timed_rows = np.flatnonzero(log.table["time"].notna())
            self._log_times = log.table["time"].to_numpy()[self._timed_rows]
            is_single_recording = len(log.table.drop_duplicates(["file", "participant"])) == 1
            if not (is_single_recording and len(self._timed_rows) and (np.diff(self._log_times) >= 0).all()):
                raise UserError("--log must be one participant's recording, with non-decreasing times. Split the log.")

    def prepare_from_header(self) -> PreparedData:
        """Prepare the data from the frame counts in the headers, so that invalid options fail before decoding."""
        times = [self.offset + np.arange(max(video.frame_count, 1)) / video.fps for video in self.videos]
        if self.log is not None:
            start, end, log_start, log_end = times[0][0], times[0][-1], self._log_times[0], self._log_times[-1]
            if not (start <= log_end and end >= log_start):
                raise UserError(
                    f"With this --offset, the video runs from {start:.3f} to {end:.3f} s, outside the "
                    f"log's range of {log_start:.3f} to {log_end:.3f} s. Set --offset to the video's start in log time."
                )
        return self._prepare_data(times)

    def predict(self, backends: Mapping[str, Backend] | None = None) -> tuple[PreparedData, np.ndarray]:
        """`backends` has a model for each participant, in place of `backend`."""
        results = []
        for video in self.videos:
            participant = self._path_fields[video.path]["participant"]
            results.append(self._predict_video(video, backends[participant] if backends else self.backend))
        prepared = self._prepare_data([seconds for seconds, _ in results])
        prepared.find_leakage(prepared.samples if self.log is None else self.log, self.backend.card)
        return prepared, np.concatenate([probabilities for _, probabilities in results])

    def _parse_paths(self, paths: list[Path]) -> dict[Path, dict[str, str]]:
        """Return the participant and label of each video to predict."""
        class_directories = DataConfig("", pattern=infer_class_pattern(paths, self.root))
        matches = match_pattern(self.source, self.root, paths) or match_pattern(class_directories, self.root, paths)
        matches = matches or {path: {} for path in paths}
        if skipped := [get_relative_name(path, self.root) for path in paths if path not in matches]:
            print_lines(f"Skipped videos that do not match --data.pattern: {format_truncated_list(skipped, 5)}.")
        participants = [
            fields.get("participant") or infer_participant(path, self.root) for path, fields in matches.items()
        ]
        if self.log is not None:
            participants = self.log.table["participant"].tolist()[:1]
        return {
            path: {"participant": participant, "label": normalize_class_name(matches[path].get("label", ""))}
            for path, participant in zip(matches, canonicalize_values(participants, get_participant_key), strict=False)
        }

    def _predict_video(self, video: VideoFile, backend: Backend) -> tuple[np.ndarray, np.ndarray]:
        """Return the time and the probabilities of each frame."""
        images = ImageReader(self.view, crop=False)
        times, probabilities = [], []
        frames = video.iter_frames(self.source.crop is not False)
        while batch := list(islice(frames, _BATCH_SIZE)):
            seconds, pixels = zip(*batch, strict=True)
            times.append((self.offset + np.array(seconds)).round(6))
            inputs = [self._create_input(name, times[-1], images, pixels) for name in backend.inputs]
            probabilities.append(predict_inputs(backend, inputs))
        return np.concatenate(times), np.concatenate(probabilities)

    def _create_input(
        self, name: str, seconds: np.ndarray, images: ImageReader, pixels: Sequence[np.ndarray | None]
    ) -> LazyInput:
        spec, count = INPUTS[name], len(seconds)
        if spec.is_image:
            return images(pixels if name == self.view else images.create_missing(count))
        if self.log is None:
            features = self.backend.card.features
            return LazyInput(lambda rows: spec.create_dummy_input(len(rows), features), np.zeros(count, bool), False)
        rows = self._find_nearest_rows(seconds)
        examples = Examples.from_samples(self.log.take(rows), [name])
        return LazyInput(partial(spec.load, examples), spec.present(examples) & (rows >= 0), False)

    def _find_nearest_rows(self, seconds: np.ndarray) -> np.ndarray:
        """Return the index of the log row nearest to each time, or -1 beyond _MAX_TIME_DIFFERENCE_S."""
        later = self._log_times.searchsorted(seconds).clip(max=len(self._log_times) - 1)
        earlier = (later - 1).clip(0)
        nearest = np.where(self._log_times[later] - seconds < seconds - self._log_times[earlier], later, earlier)
        is_close = np.abs(self._log_times[nearest] - seconds) <= _MAX_TIME_DIFFERENCE_S
        return np.where(is_close, self._timed_rows[nearest], -1)

    def _create_table(self, path: Path, seconds: np.ndarray) -> pd.DataFrame:
        name = path.stem if path == self.root else get_relative_name(path, self.root)
        table = pd.DataFrame({"sample": [f"{name}:{row}" for row in range(len(seconds))], "time": seconds})
        return table.assign(file=str(path), has_fea=False, **self._path_fields[path])

    def _prepare_data(self, times: Sequence[np.ndarray]) -> PreparedData:
        """`times` has an array for each video."""
        source, log = self.source, self.log
        table = pd.concat(map(self._create_table, self._path_fields, times), ignore_index=True)
        if log is not None:
            rows = self._find_nearest_rows(times[0])
            for name in ("label", *(name for name in log.table if name.startswith(KEPT_PREFIX))):
                table[name] = np.where(rows >= 0, log.table[name].to_numpy(object)[rows], "")
        time_parsers = {str(video.path): TimeParser(parse_floats) for video in self.videos}
        samples = Samples.of(table, np.zeros((len(table), 0)), frames=True, time_parsers=time_parsers)
        if log is not None:
            events = [replace(event, file=str(self.root)) for event in log.events]
            samples = replace(samples, origin=log.origin, events=events)
        else:
            samples = apply_label_map(apply_events(samples, source, strict=False) if source.events else samples, source)
        if samples.problems:
            raise DataError(samples.problems)
        participants = table["participant"].unique()
        check_calibrated_participant(self.backend.card, participants, self.root, source.columns.participant)
        samples = normalize_labels(self.backend.card, samples)
        examples = Examples(samples.table.assign(view=""), samples.fea, self.backend.inputs)
        return PreparedData(samples, self.backend.card.classes, {"predict": examples})
