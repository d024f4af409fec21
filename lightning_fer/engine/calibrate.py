"""Calibrating a model to one participant, and scoring it with and without calibration."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from lightning_fer.data.config import DataConfig
from lightning_fer.data.examples import select_split_examples
from lightning_fer.data.inputs import FEA, has_image_input
from lightning_fer.data.labeling import filter_labeled_rows, validate_samples
from lightning_fer.data.leakage import compute_data_digest
from lightning_fer.data.modules import SCORED_SPLITS, ExpressionData
from lightning_fer.data.preparation import normalize_labels
from lightning_fer.data.reading import read_samples
from lightning_fer.data.resolver import inherit_options
from lightning_fer.data.samples import Samples
from lightning_fer.engine.evaluate import create_metadata, get_input_paths, prepare_inference
from lightning_fer.errors import UserError
from lightning_fer.evaluation.predictions import write_predictions
from lightning_fer.inference.torch_backend import load_run
from lightning_fer.runs.checkpoint import Checkpoint, compute_weights_digest
from lightning_fer.runs.directories import write_finished_run
from lightning_fer.runs.settings import Settings
from lightning_fer.schema import ROUND_COLUMN
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.personal import calibrate_model, find_personal_network
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import create_unique_directory, validate_output_path
from lightning_fer.utils.output_directory import PREDICTIONS, REPORT, OutputDirectory
from lightning_fer.utils.text import format_truncated_list, get_participant_key


def calibrate(ckpt_path: Path, data: DataConfig, out: Path | None = None, config: Path | None = None) -> None:
    """Calibrate a model to the person in a short labeled recording.

    Args:
        ckpt_path: A run of fea_plus, or of a fusion that contains one.
        data: One person's recording, with a label column or events.
        out: Output directory. By default a new one in the run.
        config: A YAML file that names the checkpoint's custom classes.
    """
    model = load_run(ckpt_path, config)
    requested_directory = out or Checkpoint.read(ckpt_path).get_default_output_path("calibrated")
    find_personal_network(model)
    validate_output_path(requested_directory, data.root)
    samples = _read_calibration_samples(model, data)
    personal_model = calibrate_model(model, samples)
    settings = Settings(
        {"calibrated model": compute_weights_digest(model.state_dict()), "calibrated on": compute_data_digest(samples)}
    )
    card = replace(
        personal_model.card,
        name=f"{personal_model.card.name.removesuffix('_calibrated')}_calibrated",
        run=replace(personal_model.card.run, settings=settings.values, finished=True),
    )
    directory = out or create_unique_directory(requested_directory)
    write_finished_run(directory, card, personal_model.state_dict())
    frame_counts = samples.table["label"].value_counts()
    print_lines(
        "Calibrated on "
        + ", ".join(f"{name} ({frame_counts[name]:,})" for name in model.classes if name in frame_counts)
        + "."
    )
    if missing_classes := [name for name in model.classes if name not in frame_counts]:
        print_lines(f"The recording lacks {', '.join(missing_classes)}, which the model predicts uncalibrated.")
    print_lines(f"The calibrated model holds this person's data. It is in {directory}")


def _read_calibration_samples(model: Classifier, data: DataConfig) -> Samples:
    source = inherit_options(data, model.card, ("columns", "label_map", "time_unit", "features"))
    if source.columns.participant == ROUND_COLUMN and not data.columns.participant:  # all rounds are of one person
        source.columns = replace(source.columns, participant=None)
    all_samples = validate_samples(read_samples(source, {FEA.modality}))
    if list(all_samples.features) != model.card.features:
        raise UserError("--data.features lists other features than the model's. Leave it out.")
    samples = select_calibration_samples(normalize_labels(model.card, all_samples), model.classes, source)
    print_lines(*samples.notes)
    participants = samples.table["participant"].unique()
    if len(participants) > 1:
        names = format_truncated_list(participants)
        raise UserError(f"{data.root} has the participants {names}. Calibrate on one person's recording.")
    return samples


def select_calibration_samples(samples: Samples, classes: list[str], source: DataConfig) -> Samples:
    """Return the tracked and labeled rows, as `calibrate_model` takes them."""
    samples = validate_samples(filter_labeled_rows(samples, source))
    samples = samples.assign_columns(split="train").take(samples.table["has_fea"])
    select_split_examples(samples, "train", [FEA.name], classes, source)  # rejects unknown classes
    return samples


def evaluate_calibrated(
    model: Classifier, data: ExpressionData, checkpoint: Checkpoint, stage: str, name: str, count: int, out: Path
) -> list[Path]:
    """Calibrate on `count` examples per participant and class. Returns the uncalibrated and calibrated outputs."""
    OutputDirectory(out, REPORT, split=SCORED_SPLITS[stage]).check()
    prepare_inference(model, data, checkpoint, stage, out)
    find_personal_network(model.cpu().eval())
    if has_image_input(model.inputs) or count < 1:
        raise UserError("--calibrate takes 1 or more examples, and a model of FEAs alone, such as fea_plus.")
    examples = data.prepared.examples[SCORED_SPLITS[stage]]
    samples = replace(data.prepared.samples, table=examples.table, fea=examples.fea)
    is_calibration = _sample_calibration_rows(samples.table, count, model.card.config.get("seed_everything", 0))
    scored_samples = samples.take(~is_calibration)
    with torch.inference_mode():
        uncalibrated = model(torch.from_numpy(scored_samples.fea)).softmax(1).numpy()
    calibrated = uncalibrated.copy()
    for participant, rows in scored_samples.table.groupby("participant").indices.items():
        calibration_samples = samples.take(is_calibration & (samples.table["participant"] == participant))
        if len(calibration_samples):
            personal_model = calibrate_model(model, calibration_samples)
            calibrated[rows] = personal_model(torch.from_numpy(scored_samples.fea[rows])).softmax(1).detach().numpy()
    metadata = create_metadata(model, data, name, SCORED_SPLITS[stage])
    metadata = replace(
        metadata, protocol="calibrated", data=compute_data_digest(scored_samples), validation_accuracy=None, recipe=None
    )
    results = {name: uncalibrated, f"{name}_calibrated": calibrated}
    for subdirectory, (title, probabilities) in zip(("without", "with"), results.items(), strict=True):
        with OutputDirectory(out / subdirectory, PREDICTIONS, get_input_paths(data)).stage_files() as staging:
            write_predictions(staging, scored_samples.table, probabilities, model.classes)
            replace(metadata, name=title, uncalibrated_name=None if title == name else name).write(staging)
    return [out / "without", out / "with"]


def _sample_calibration_rows(table: pd.DataFrame, count: int, seed: int) -> np.ndarray:
    """Mask of the calibration rows. At least one example per participant and class remains for scoring."""
    selected_examples, undersampled = [], set()
    for (participant, label), examples in table.groupby(["participant", "label"])["example"].unique().items():  # type: ignore[misc]
        rng = np.random.default_rng([seed, zlib.crc32(f"{get_participant_key(participant)}/{label}".encode())])
        selected_examples += list(rng.permutation(examples)[: min(count, len(examples) - 1)])
        if len(examples) <= count:
            undersampled.add(participant)
    if not selected_examples:
        raise UserError(
            "--calibrate needs two or more separate samples, trials or files of a class from a test person: one to "
            "calibrate on, and one to score. Record each class twice."
        )
    if undersampled:
        names = format_truncated_list(sorted(undersampled))
        print_lines(f"{names} have too few examples of some classes, and calibrate on all but one of those.")
    return table["example"].isin(selected_examples).to_numpy()
