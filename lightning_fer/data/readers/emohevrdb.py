"""Reader for EmoHeVRDB: static images, and FEA vectors and sequences as either JSON trees or CSV files."""

import json
import os
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_fer.data.config import DataConfig
from lightning_fer.data.directories import IMAGE_SUFFIXES, is_synthetic, list_directory
from lightning_fer.data.ids import ReenactmentId, parse_id
from lightning_fer.data.inputs import FEA, IMAGE, SEQUENCE
from lightning_fer.data.readers.rows import KEPT_PREFIX, LogReader
from lightning_fer.data.readers.subsets import SPLIT_DIRECTORIES
from lightning_fer.data.readers.tables import read_tables
from lightning_fer.data.samples import Samples
from lightning_fer.data.sequences import SEQUENCE_LENGTH, Sequences
from lightning_fer.data.timestamps import parse_floats
from lightning_fer.data.tracking import find_lost_frames
from lightning_fer.schema import EMOTIONS, FEA_NAMES, VIEWS, Origin, is_emohevrdb
from lightning_fer.utils.text import get_column_key, normalize_class_name

_FORMATS = {
    IMAGE.modality: ["image"],
    FEA.modality: ["json", "csv"],
    SEQUENCE.modality: ["sequence_json", "sequence_csv"],
}
_MAX_CACHED_VECTORS = 100_000  # EmoHeVRDB has about 54,000
_TIME_TOLERANCE_MS = 100  # between the time in a sequence's id and its nearest frame
_EMOTION_BY_INDEX = {str(index): name for index, name in enumerate(EMOTIONS)}


def read_emohevrdb(subsets: dict[str, Path], source: DataConfig, needs: Collection[str]) -> Samples:
    """Return one row per reenactment, sorted by ID. A JSON tree takes precedence over the equivalent CSV files."""
    reader = _SubsetReader(source.seal_test)
    readers = {"image": reader.add_images, "json": reader.add_json, "csv": reader.add_csv}
    readers |= {"sequence_json": reader.add_sequence_json, "sequence_csv": reader.add_sequence_csv}
    for modality, supported in _FORMATS.items():
        formats = [name for name in supported if name in subsets]
        if modality in needs and formats:
            readers[formats[0]](subsets[formats[0]])
    return reader.build_samples(any(map(is_synthetic, subsets.values())))


def find_problems_in_skipped_formats(subsets: dict[str, Path], source: DataConfig) -> list[str]:
    """Return the problems of the CSV subsets that `read_emohevrdb` skips in favor of a JSON tree."""
    unread = {names[1]: subsets[names[1]] for names in _FORMATS.values() if len(subsets.keys() & set(names)) > 1}
    return read_emohevrdb(unread, source, _FORMATS).problems


class _SubsetReader:
    def __init__(self, seal_test: bool) -> None:
        self.seal_test = seal_test
        self.ids: dict[str, ReenactmentId] = {}
        self.files: dict[str, dict[str, str]] = {}  # id → "central", "side", "fea" or "sequence" → its file
        self.vectors: dict[str, np.ndarray] = {}
        self.sequences: dict[str, np.ndarray] = {}  # id → [30, 63]
        self.labeled_frames: dict[str, np.ndarray] = {}
        self.problems: list[str] = []

    def add_images(self, subset: Path) -> None:
        for file, split, label in _iter_entries(subset, IMAGE_SUFFIXES):
            name, _, camera = file.stem.rpartition("-")
            if camera in ("0", "1"):
                self._add(name, VIEWS[int(camera)], str(file), split, label)
            else:
                self.problems.append(f"{file} is not named <id>-0 or <id>-1. Rename or remove it.")

    def add_json(self, subset: Path) -> None:
        for file, split, label in _iter_entries(subset, {".json"}):
            if not self._add(file.stem, FEA.name, str(file), split, label) or self._is_excluded(split):
                continue
            if (vectors := self._read_vectors([str(file)])) is not None:
                self.vectors[file.stem] = vectors[0]

    def add_csv(self, subset: Path) -> None:
        for file, split in self._iter_tables(subset):
            rows = read_tables([file], file, LogReader(DataConfig(str(file))))
            self.problems += [*rows.problems, *map(str, rows.skipped_files.values())]
            for sample, label, vector in zip(rows.table["sample"], rows.table["label"], rows.fea, strict=True):
                if self._add(sample, FEA.name, f"{file} ({sample})", split, label):
                    self.vectors[sample] = vector

    def add_sequence_json(self, subset: Path) -> None:
        for directory, split, label in _iter_entries(subset, None):
            if not self._add(directory.name, SEQUENCE.name, str(directory), split, label) or self._is_excluded(split):
                continue
            # os.scandir, because pathlib would take as long as reading the files.
            entries = os.scandir(directory)
            files = [file for file in entries if file.name.lower().endswith(".json") and file.name[0] != "."]
            name_parts = np.array([file.name[:-5].partition("-") for file in files], object).reshape(-1, 3)
            times = parse_floats(name_parts[:, 0])
            expected_suffix = directory.name.partition("-")[2]
            is_misnamed = (name_parts[:, 2] != expected_suffix) | np.isnan(times)
            if is_misnamed.any():
                path = files[is_misnamed.argmax()].path
                self.problems.append(f"{path} is not named <ms>-{expected_suffix}, like its directory. Move it out.")
            elif (vectors := self._read_vectors([file.path for file in files])) is not None:
                self._add_frames(directory.name, times, vectors)

    def add_sequence_csv(self, subset: Path) -> None:
        for file, split in self._iter_tables(subset):
            reader = LogReader(DataConfig(str(file)), keep=("sequence_id", "timestamp"), reads_recordings=False)
            reader.missing_keep_remedy = "Unpack it again"
            rows = read_tables([file], file, reader)
            self.problems += [*rows.problems, *map(str, rows.skipped_files.values())]
            if rows.problems or rows.skipped_files:
                continue
            kept = {
                get_column_key(name.removeprefix(KEPT_PREFIX)): rows.table[name]
                for name in rows.table
                if KEPT_PREFIX in name
            }
            times = parse_floats(kept["timestamp"].to_numpy(object))
            labels = rows.table["label"].to_numpy()
            for name, indices in rows.table.groupby(kept["sequenceid"]).indices.items():
                label = " and ".join(sorted({_EMOTION_BY_INDEX.get(cell, cell) for cell in labels[indices] if cell}))
                if self._add(str(name), SEQUENCE.name, f"{file} ({name})", split, label):
                    self._add_frames(str(name), times[indices], rows.fea[indices])

    def build_samples(self, synthetic: bool) -> Samples:
        names = sorted(self.ids)
        table = pd.DataFrame([self.ids[name] for name in names], columns=list(ReenactmentId._fields))
        for view in VIEWS:
            table[view] = [self.files[name].get(view, "") for name in names]
        table["file"] = [next(iter(self.files[name].values())) for name in names]
        # Leakage detection identifies a sequence by its labeled frame, which static models do not receive.
        vectors = self.labeled_frames | self.vectors
        zeros = np.zeros(len(FEA_NAMES), np.float32)
        fea = np.array([vectors.get(name, zeros) for name in names]).reshape(-1, len(FEA_NAMES))
        table["has_fea"] = ~find_lost_frames(fea) & table["sample"].isin(self.vectors)
        table["sequence"] = pd.Index(list(self.sequences)).get_indexer(pd.Index(names))
        sequences = Sequences.from_array(np.array(list(self.sequences.values()))) if self.sequences else None
        is_original = is_emohevrdb(table["sample"][table["split"] == "test"])
        origin: Origin = "synthetic" if synthetic else "emohevrdb" if is_original else "other"
        return Samples.of(table, fea, sequences=sequences, origin=origin, form="emohevrdb", problems=self.problems)

    def _is_excluded(self, split: str) -> bool:
        return self.seal_test and split == "test"

    def _iter_tables(self, subset: Path) -> Iterator[tuple[Path, str]]:
        for name, split in SPLIT_DIRECTORIES.items():
            file = subset if subset.name == f"{name}.csv" else subset / f"{name}.csv"
            if file.is_file() and not self._is_excluded(split):
                yield file, split

    def _read_vectors(self, files: list[str]) -> np.ndarray | None:
        """Return an array [files, 63], or record the problem and return None if any file is invalid."""
        vectors = np.empty((len(files), len(FEA_NAMES)), np.float32)
        for index, file in enumerate(files):
            try:
                status = os.stat(file)  # noqa: PTH116
                vector = _parse_vector(file, status.st_ino, status.st_size, status.st_ctime_ns)
            except (OSError, ValueError, TypeError):
                self.problems.append(f"{file} is not a JSON list of numbers. Unpack it again.")
                return None
            if vector.shape != (len(FEA_NAMES),):
                self.problems.append(f"{file} has {vector.size} values, not a flat list of 63. Unpack it again.")
                return None
            vectors[index] = vector
        invalid_rows = np.flatnonzero(~((vectors >= 0) & (vectors <= 1)).all(1))
        for index in invalid_rows.tolist():
            description = "NaN" if np.isnan(vectors[index]).any() else "a value outside [0, 1]"
            self.problems.append(f"{files[index]} holds {description}. Unpack it again, or remove it.")
        return None if len(invalid_rows) else vectors

    def _add_frames(self, name: str, times: np.ndarray, vectors: np.ndarray) -> None:
        """`times` are in Unix ms. The labeled frame is the one at the time in the ID, which is not always the last."""
        location = self.files[name][SEQUENCE.name]
        offsets_ms = np.abs(times - 1000 * self.ids[name].time)
        if len(times) != SEQUENCE_LENGTH:
            self.problems.append(
                f"{location} has {len(times)} frames, not {SEQUENCE_LENGTH}. Unpack it again, or remove it."
            )
        elif len(np.unique(times[~np.isnan(times)])) < SEQUENCE_LENGTH:
            self.problems.append(f"{location} has missing or duplicate timestamps. Unpack it again.")
        elif offsets_ms.min() > _TIME_TOLERANCE_MS:
            self.problems.append(f"{location} has no frame at the time in its id. Unpack it again, or remove it.")
        elif not find_lost_frames(vectors[[offsets_ms.argmin(), times.argmax()]]).any():
            self.sequences[name], self.labeled_frames[name] = vectors[times.argsort()], vectors[offsets_ms.argmin()]

    def _add(self, name: str, input_name: str, file: str, split: str, label: str) -> bool:
        parsed = parse_id(name)
        if parsed is None:
            problem = "is not named <ms>-<set>-<participant>-<level>-<emoji>-<emotion>. Rename or remove it"
        elif input_name in self.files.get(name, {}):
            problem = f"is a duplicate of {self.files[name][input_name]}. Remove one"
        else:
            if label and parsed.label != label:
                self.problems.append(f"{file} is filed as {label}, but its id says {parsed.label}. Move it back.")
            if parsed.split != split:
                self.problems.append(
                    f"{file} of participant {parsed.participant} is in the {split} split, but its id says "
                    f"{parsed.split}. Move it back, and use --data.split for a custom split."
                )
            self.ids[name] = parsed
            self.files.setdefault(name, {})[input_name] = file
            return True
        self.problems.append(f"{file} {problem}.")
        return False


@lru_cache(_MAX_CACHED_VECTORS)
def _parse_vector(file: str, *_version: int) -> np.ndarray:
    """Cached until the file changes, because each stage of an experiment reads the data again."""
    with open(file, "rb", buffering=0) as content:  # noqa: PTH123
        return np.array(json.loads(content.read()), np.float32)


def _iter_entries(subset: Path, suffixes: Collection[str] | None) -> Iterator[tuple[Path, str, str]]:
    """Yield (path, split, label) for the files in <set>/<Emotion>/, or the directories if `suffixes` is None."""
    for name, split in SPLIT_DIRECTORIES.items():
        for directory in list_directory(subset / name):
            for entry in list_directory(directory):
                if entry.is_dir() if suffixes is None else entry.suffix.lower() in suffixes:
                    yield entry, split, normalize_class_name(directory.name)
