"""Writes predictions for recordings, images or a video to an output directory. Does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_fer.data.config import SHARED_OPTIONS, DataConfig
from lightning_fer.data.directories import is_video
from lightning_fer.data.inputs import FEA, INPUTS, find_usable_examples, get_modalities
from lightning_fer.data.labeling import validate_samples
from lightning_fer.data.paths import get_relative_name
from lightning_fer.data.preparation import PreparedData
from lightning_fer.data.reading import read_samples
from lightning_fer.data.resolver import inherit_options
from lightning_fer.data.samples import Samples
from lightning_fer.errors import UserError
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.evaluation.predictions import PREDICTIONS_FILE, write_predictions
from lightning_fer.inference.backend import Backend, predict_examples
from lightning_fer.inference.smoothing import smooth
from lightning_fer.inference.video import VideoPredictor, find_videos
from lightning_fer.reporting import events, style
from lightning_fer.reporting.table_formats import write_csv
from lightning_fer.reporting.timeline import compute_frame_durations, plot_timeline
from lightning_fer.reporting.trials import add_trial_column, name_trials
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import create_unique_directory, make_safe_file_names, validate_output_path
from lightning_fer.utils.output_directory import PREDICTIONS, OutputDirectory

MAX_TIMELINES = 100  # each takes a third of a second
_MAX_PRINTED_RECORDINGS = 10
_SPLIT = "mixed"
_TRIALS_FILE = "trials.csv"  # `tune` writes a file of the same name


@dataclass
class PredictOptions:
    """The options of the `predict` command."""

    source: DataConfig
    card: ModelCard
    name: str
    default_output_directory: Path
    out: Path | None = None
    smoothing: float = 0.0  # seconds
    keep: Sequence[str] = ()
    by: Sequence[str] = ()  # condition columns of the events
    log: Path | None = None  # the FEA log recorded with a video
    offset: float | None = None

    def __post_init__(self) -> None:
        self.keep, self.by = ([value] if isinstance(value, str) else value or [] for value in (self.keep, self.by))
        if (self.log or self.offset is not None) and not is_video(self.source.root):
            raise UserError("--log and --offset require one video in --data.root. Remove them.")
        if (self.log is None) != (self.offset is None):
            raise UserError("--log and --offset require each other. Pass the log, and the video's start in log time.")
        validate_output_path(self.output_path, self.source.root)
        if self.out:
            self._create_output(self.out).check()
        if self.out and self.source.events:
            self._create_output(self.out).check([_TRIALS_FILE])

    @property
    def output_path(self) -> Path:
        return self.out or self.default_output_directory

    def run(self, backend: Backend) -> None:
        """Predict without a Trainer, for an exported model or a video."""
        source, inputs = self._resolve_source(), backend.inputs
        if find_videos(source, inputs):
            videos, _ = self.prepare_videos(backend)
            self.write(*videos.predict())
            return
        prepared = PreparedData.prepare_prediction(self._read_samples(source, inputs), source, inputs, self.card)
        self.check(prepared)
        self.write(prepared, predict_examples(backend, prepared.examples["predict"]))

    def prepare_videos(self, backend: Backend) -> tuple[VideoPredictor, PreparedData]:
        """Open the videos, and check the options against the data that their headers describe."""
        source, log = self._resolve_source(), None
        if self.log:
            log_source = replace(source, root=str(self.log))
            log = validate_samples(self._read_samples(log_source, backend.inputs, only_feas=True))
        videos = VideoPredictor(backend, source, log, self.offset or 0, self.keep)
        prepared = videos.prepare_from_header()
        self.check(prepared)
        return videos, prepared

    def check(self, prepared: PreparedData) -> None:
        """Validate `smoothing` and `by` against the data, before inference starts."""
        if not self.smoothing >= 0:
            raise UserError(f"--smoothing must be at least 0 seconds, got {self.smoothing}.")
        examples = prepared.examples["predict"]
        is_untimed = examples.table["time"].isna().to_numpy()
        lacks_time = (
            is_untimed.any() and is_untimed[find_usable_examples(examples.present(), self.card.tolerates_missing)].any()
        )
        if self.smoothing and (lacks_time or not _is_log(prepared.samples)):
            raise UserError(
                "--smoothing requires a recording with a time in each row. "
                "If the time column is constant or has another name, pass --data.columns.time, or remove --smoothing."
            )
        self.by = events.resolve_condition_columns(prepared.samples.events, self.by) if self.by else []

    def write(self, prepared: PreparedData, probabilities: np.ndarray) -> None:
        prepared = replace(prepared, samples=replace(prepared.samples, events=name_trials(prepared.samples.events)))
        samples, examples, classes = prepared.samples, prepared.examples["predict"], self.card.classes
        table = examples.table
        directory = self.out or create_unique_directory(self.default_output_directory)
        recordings = table.groupby(["file", "participant", "view"], sort=False).indices if _is_log(samples) else {}
        for rows in recordings.values() if self.smoothing else ():
            probabilities[rows] = smooth(probabilities[rows], table["time"].to_numpy()[rows], self.smoothing)
        metadata = PredictionMetadata(
            self.name, _SPLIT, samples.origin, self.card.synthetic, frames=samples.frames, is_leakage_unchecked=True
        )
        titles = {key: self._format_title(*key) for key in recordings}
        metadata.inputs = list(examples.inputs)
        metadata.leaked = prepared.leaked
        metadata.matching_ids = prepared.matching_ids
        metadata.duplicates = prepared.duplicates
        with (
            self._create_output(directory).stage_files() as staging,
            style.apply_figure_style([*classes, *table["participant"].unique(), *titles.values()]),
        ):
            frames = add_trial_column(table, samples.events) if samples.events else table
            write_predictions(staging, frames, probabilities, classes, timed=True)
            metadata.write(staging)
            if recordings:
                _write_recordings(staging, prepared, recordings, titles, probabilities, metadata.synthetic)
            if samples.events:
                _write_events(staging, prepared, recordings, probabilities, list(self.by), metadata.synthetic)
            tables = sorted(path.name for path in staging.glob("*.csv") if path.name != PREDICTIONS_FILE)
        if metadata.synthetic:
            print_lines(SYNTHETIC_NOTICE)
        suffix = f", beside {', '.join(tables)}" if tables else ""
        predicted_count = (~np.isnan(probabilities[:, 0])).sum()
        print_lines(
            f"{len(table):,} rows, {predicted_count:,} of them with a prediction, "
            f"are in {directory / PREDICTIONS_FILE}{suffix}"
        )

    def _resolve_source(self) -> DataConfig:
        return inherit_options(self.source, self.card, (*SHARED_OPTIONS, "features"))

    def _format_title(self, file: str, participant: str, view: str) -> str:
        """Without a participant ID, only the relative path tells recordings of the same name apart."""
        path, root = Path(file), Path(self.source.root).expanduser()
        name = get_relative_name(path, root) if not participant and path.is_relative_to(root) else path.name
        return " ".join(filter(None, (name, participant, view)))

    def _read_samples(self, source: DataConfig, inputs: Sequence[str], only_feas: bool = False) -> Samples:
        fea_inputs = [name for name in inputs if INPUTS[name].part == FEA.part]
        if only_feas and not fea_inputs:
            raise UserError("The model takes only images, and would not use --log. Remove it, or use a fusion model.")
        samples = read_samples(source, get_modalities(fea_inputs if only_feas else inputs), self.keep)
        if fea_inputs and len(samples) and list(samples.features) != self.card.features:
            raise UserError("--data.features lists other features than the model's. Remove the option.")
        print_lines(*samples.notes)
        return samples

    def _create_output(self, directory: Path) -> OutputDirectory:
        inputs = (self.source.root, self.source.events, self.log)
        paths = [Path(path).expanduser() for path in inputs if path]
        return OutputDirectory(directory, PREDICTIONS, paths, split=_SPLIT)


def _is_log(samples: Samples) -> bool:
    return samples.form == "tables" and (samples.frames or bool(samples.events))


def _write_recordings(
    directory: Path, prepared: PreparedData, recordings: dict, titles: dict, probabilities: np.ndarray, synthetic: bool
) -> None:
    seconds = prepared.examples["predict"].table["time"].to_numpy()
    summary_rows = []
    timed_events = [event for event in prepared.samples.events if not np.isnan(event.start)]
    stems = make_safe_file_names(f"{number} {title}" for number, title in enumerate(titles.values(), 1))
    for (key, rows), stem in zip(recordings.items(), stems.values(), strict=True):
        frame_durations = compute_frame_durations(seconds[rows])
        summary = events.summarize_frames(probabilities[rows], frame_durations, prepared.classes)
        length = np.nan if np.isnan(seconds[rows]).all() else frame_durations.sum().round(6)
        summary_rows.append({"recording": key[0], "participant": key[1], "view": key[2], "seconds": length} | summary)
        if len(recordings) <= MAX_TIMELINES:
            spans = [(event.start, event.end) for event in timed_events if (event.file, event.participant) == key[:2]]
            figure = plot_timeline(probabilities[rows], seconds[rows], prepared.classes, titles[key], spans)
            style.save_figure(
                figure, directory / ("timeline" if len(recordings) == 1 else f"timeline_{stem}"), synthetic
            )
        if len(recordings) <= _MAX_PRINTED_RECORDINGS:
            fractions = {name: summary[f"share_{name}"] for name in (*prepared.classes, "untracked")}
            print_lines(
                f"{titles[key]}: " + ", ".join(f"{name} {value:.1%}" for name, value in fractions.items() if value)
            )
    if len(recordings) > MAX_TIMELINES:
        print_lines(
            f"No timelines are drawn for more than {MAX_TIMELINES} recordings. Predict fewer at a time to get them."
        )
    _write_table(directory / "shares.csv", pd.DataFrame(summary_rows), synthetic)


def _write_events(
    directory: Path, prepared: PreparedData, recordings: dict, probabilities: np.ndarray, by: list[str], synthetic: bool
) -> None:
    frames = prepared.examples["predict"].table
    seconds = frames["time"].to_numpy()
    trials = events.summarize_events(
        prepared.samples.events, recordings, seconds, probabilities, prepared.classes, frames
    )
    _write_table(directory / _TRIALS_FILE, trials, synthetic)
    if by:
        conditions = events.summarize_conditions(trials, by)
        _write_table(directory / "conditions.csv", conditions, synthetic)
        style.save_figure(events.plot_conditions(conditions, by, prepared.classes), directory / "conditions", synthetic)


def _write_table(path: Path, table: pd.DataFrame, synthetic: bool) -> None:
    empty_columns = [name for name in ("participant", "view") if name in table and (table[name] == "").all()]
    write_csv(path, table.drop(columns=empty_columns), synthetic)
