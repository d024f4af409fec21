"""A synthetic data set in EmoHeVRDB's layout, for trying the tool without the licensed data."""

import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_fer.data.directories import SYNTHETIC_MARKER, list_directory
from lightning_fer.data.drawing import draw_face
from lightning_fer.data.readers.subsets import SEQUENCE_SUBSETS, SPLIT_DIRECTORIES, STATIC_SUBSETS, SUBSETS
from lightning_fer.data.sequences import SEQUENCE_LENGTH, SEQUENCE_RATE_HZ
from lightning_fer.errors import UserError
from lightning_fer.schema import EMOTIONS, FEA_NAMES, SYNTHETIC_NOTICE
from lightning_fer.utils.console import create_progress_bar, print_lines
from lightning_fer.utils.output_directory import OutputDirectory, read_manifest

MAX_SCALE = 100

# EmoHeVRDB's reenactment counts by set and class, and the counts of training reenactments without an FEA.
_REENACTMENT_COUNTS = ((75, 106, 110, 200, 207, 137, 180), (55,) * 7, (54,) * 7)
_MISSING_FEA_COUNTS = (9, 4, 5, 9, 10, 6, 8)
_VALIDATION_IDS = (2, 5, 6, 9, 14, 29, 32, 36)
_TEST_IDS = (1, 8, 10, 13, 15, 18, 23, 27)
_ID_WITHOUT_FEA = 7
_TRAINING_IDS = tuple(sorted(set(range(1, 38)) - {*_VALIDATION_IDS, *_TEST_IDS, _ID_WITHOUT_FEA}))

_ACTIVE_FEATURES = {
    "anger": ("BrowLowerer", "LidTightener", "ChinRaiser"),
    "disgust": ("NoseWrinkler", "BrowLowerer", "LidTightener", "UpperLipRaiser"),
    "fear": ("InnerBrowRaiser", "OuterBrowRaiser", "UpperLidRaiser", "JawDrop"),
    "happiness": ("LipCornerPuller", "Dimpler", "CheekRaiser"),
    "neutral": (),
    "sadness": ("LipCornerDepressor", "ChinRaiser"),
    "surprise": ("JawDrop", "InnerBrowRaiser", "OuterBrowRaiser", "JawThrust"),
}
_PROTOTYPES = np.array(
    [[name.startswith(_ACTIVE_FEATURES[emotion]) for name in FEA_NAMES] for emotion in EMOTIONS], float
)
_SPARSE_MASK = np.array([name.startswith("CheekSuck") for name in FEA_NAMES])
_IDLE_VALUE = 1.401298e-45  # what the headset reports for an idle channel


@dataclass(frozen=True)
class _Reenactment:
    id: str
    directory: Path  # <set>/<Emotion>
    participant: int
    emotion: int
    number: int
    has_fea: bool


def synth(out: Path, scale: float = 1.0, seed: int = 0, sequences: bool = False) -> None:
    """Write a synthetic data set in EmoHeVRDB's layout.

    Args:
        out: The output directory. An earlier synthetic data set in it is replaced, and other files are kept.
        scale: 1 gives EmoHeVRDB's sample counts.
        seed: Random seed. Each seed gives a different study with different participants.
        sequences: Also write 30 frames around each FEA vector.
    """
    if not 0 < scale <= MAX_SCALE:
        raise UserError(f"--scale must be above 0 and at most {MAX_SCALE}, got {scale}.")
    if seed < 0:
        raise UserError(f"--seed must be 0 or more, got {seed}.")
    subsets = (SUBSETS if sequences else STATIC_SUBSETS).values()
    markers = {name: out / name / SYNTHETIC_MARKER for name in SUBSETS.values()}
    if foreign := [
        marker.parent for marker in markers.values() if list_directory(marker.parent) and not marker.is_file()
    ]:
        raise UserError(f"{foreign[0]} contains files that `synth` did not write. Choose a new --out.")
    reenactments = list(_generate_reenactments(scale, seed))
    with_fea = [reenactment for reenactment in reenactments if reenactment.has_fea]
    with OutputDirectory(out, "synth", legacy_files=_list_format_1_files(out)).stage_files() as staging:
        for name in subsets:
            _write_file(staging / name / SYNTHETIC_MARKER, f"{SYNTHETIC_NOTICE}\nscale {scale}, seed {seed}\n")
        _write_fea(staging, with_fea, seed)
        if sequences:
            _write_sequences(staging, with_fea, seed)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = pool.map(lambda reenactment: _write_images(staging, reenactment, seed), reenactments)
            list(create_progress_bar(results, "Drawing faces", total=len(reenactments)))
    suffix = ", each with its sequence," if sequences else ""
    print_lines(
        f"Wrote {2 * len(reenactments):,} synthetic images and {len(with_fea):,} synthetic FEAs{suffix} to {out}"
    )


def _list_format_1_files(out: Path) -> list[str]:
    """Format 1 wrote no manifest, so derive its file names from the scale and seed in the marker file."""
    marker = out / SUBSETS["csv"] / SYNTHETIC_MARKER
    match = marker.is_file() and re.search(r"scale ([\d.e-]+), seed (\d+)", marker.read_text(encoding="utf-8"))
    if not match or read_manifest(out):
        return []
    names = [
        *(f"{name}/{SYNTHETIC_MARKER}" for name in STATIC_SUBSETS.values()),
        *(f"{SUBSETS['csv']}/{name}.csv" for name in SPLIT_DIRECTORIES),
    ]
    for reenactment in _generate_reenactments(min(float(match[1]), MAX_SCALE), int(match[2])):
        stem = f"{reenactment.directory.as_posix()}/{reenactment.id}"
        names += [f"{SUBSETS['json']}/{stem}.json", *(f"{SUBSETS['image']}/{stem}-{camera}.jpg" for camera in (0, 1))]
    return names


def _generate_reenactments(scale: float, seed: int) -> Iterator[_Reenactment]:
    start_ms = 1_000_000_000_000 + seed % 5000 * 10**9
    number = 0
    for set_number, (name, ids) in enumerate(
        zip(SPLIT_DIRECTORIES, (_TRAINING_IDS, _VALIDATION_IDS, _TEST_IDS), strict=True)
    ):
        for emotion, count in enumerate(_REENACTMENT_COUNTS[set_number]):
            missing_count = round(scale * _MISSING_FEA_COUNTS[emotion]) if set_number == 0 else 0
            for index in range(max(1, round(scale * count))):
                number += 1
                has_fea = index >= missing_count
                participant = ids[number % len(ids)] if has_fea else _ID_WITHOUT_FEA
                id_ = f"{start_ms + 2500 * number}-{set_number}-{participant}-{1 + index % 4}-{index}-{emotion}"
                yield _Reenactment(id_, Path(name, EMOTIONS[emotion].title()), participant, emotion, number, has_fea)


def _sample_expression_mix(emotion: int, rng: np.random.Generator) -> np.ndarray:
    """Sample the expression mix that one sensor measures: mostly `emotion`, plus one random expression."""
    weights = np.zeros(len(EMOTIONS))
    other_weight = rng.beta(1, 2.5)
    weights[emotion] += 1 - other_weight
    weights[rng.integers(len(EMOTIONS))] += other_weight
    return weights * rng.uniform(0.75, 1.2)


def _sample_activations(reenactment: _Reenactment, emotion: int, seed: int, rng: np.random.Generator) -> np.ndarray:
    """Sample the activations of the reenactment's participant for `emotion`."""
    participant_rng = np.random.default_rng([seed, 0, reenactment.participant])
    resting = participant_rng.exponential(0.03, len(FEA_NAMES))
    gain = participant_rng.uniform(0.4, 0.9, len(FEA_NAMES))
    values = (
        resting + gain * (_sample_expression_mix(emotion, rng) @ _PROTOTYPES) + rng.normal(-0.03, 0.08, len(FEA_NAMES))
    )
    values[_SPARSE_MASK & (rng.random(len(FEA_NAMES)) < 0.85)] = 0
    return values


def _sample_static_activations(reenactment: _Reenactment, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, 1, reenactment.number])
    return _sample_activations(reenactment, reenactment.emotion, seed, rng)


def _round_to_log_precision(values: np.ndarray) -> list[float]:
    return [float(f"{value:.7g}") for value in values.clip(_IDLE_VALUE, 1).tolist()]


def _write_sequences(out: Path, reenactments: list[_Reenactment], seed: int) -> None:
    """Write transitions from a random expression to the labeled one. The static sample is one of the frames."""
    for name in SPLIT_DIRECTORIES:
        rows = []
        members = [reenactment for reenactment in reenactments if reenactment.directory.parts[0] == name]
        for reenactment in create_progress_bar(members, "Writing sequences"):
            rng = np.random.default_rng([seed, 4, reenactment.number])
            timestamp, _, rest = reenactment.id.partition("-")
            labeled_index = (
                SEQUENCE_LENGTH - 1 if rng.random() < 0.85 else rng.integers(SEQUENCE_LENGTH // 2, SEQUENCE_LENGTH - 1)
            )
            times = np.rint(rng.uniform(0.7, 1.3, SEQUENCE_LENGTH) * 1000 / SEQUENCE_RATE_HZ).astype(int).cumsum()
            times += int(timestamp) - times[labeled_index]
            initial = _sample_activations(reenactment, int(rng.integers(len(EMOTIONS))), seed, rng)
            static = _sample_static_activations(reenactment, seed)
            onset, rise = rng.uniform(0.2, 0.6) * labeled_index, rng.uniform(0.15, 0.4) * labeled_index
            transition = ((np.arange(SEQUENCE_LENGTH) - onset) / rise).clip(0, 1)[:, None]
            noise = rng.normal(0, 0.02, (SEQUENCE_LENGTH, len(FEA_NAMES))) * ~_SPARSE_MASK
            frames = initial + transition * (static - initial) + noise
            frames[labeled_index] = static
            directory = out / SEQUENCE_SUBSETS["sequence_json"] / reenactment.directory / reenactment.id
            for time, vector in zip(times, map(_round_to_log_precision, frames), strict=True):
                _write_file(directory / f"{time}-{rest}.json", json.dumps(vector))
                rows.append([reenactment.id, time, *vector, reenactment.emotion])
        table = pd.DataFrame(rows, columns=["sequence_id", "timestamp", *FEA_NAMES, "Label"])
        _write_file(out / SEQUENCE_SUBSETS["sequence_csv"] / f"{name}.csv", table.to_csv(index=False))


def _write_fea(out: Path, reenactments: list[_Reenactment], seed: int) -> None:
    rows: dict[str, list[list[object]]] = {name: [] for name in SPLIT_DIRECTORIES}
    for reenactment in reenactments:
        vector = _round_to_log_precision(_sample_static_activations(reenactment, seed))
        _write_file(out / SUBSETS["json"] / reenactment.directory / f"{reenactment.id}.json", json.dumps(vector))
        timestamp = reenactment.id.partition("-")[0]
        rows[reenactment.directory.parts[0]].append([reenactment.id, timestamp, *vector, reenactment.emotion])
    for name, content in rows.items():
        table = pd.DataFrame(content, columns=["file_id", "timestamp", *FEA_NAMES, "Label"])
        _write_file(out / SUBSETS["csv"] / f"{name}.csv", table.to_csv(index=False))


def _write_images(out: Path, reenactment: _Reenactment, seed: int) -> None:
    directory = out / SUBSETS["image"] / reenactment.directory
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng([seed, 2, reenactment.number])
    expression = _sample_expression_mix(reenactment.emotion, rng)
    for camera in (0, 1):
        participant_rng = np.random.default_rng([seed, 3, reenactment.participant])
        image = draw_face(expression, camera == 1, participant_rng, rng)
        image.save(directory / f"{reenactment.id}-{camera}.jpg", quality=90)


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
