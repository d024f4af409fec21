"""Content hashes that identify data and participants despite moved paths, copied files and reused IDs."""

import hashlib
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from lightning_fer.data.ids import parse_id
from lightning_fer.data.images import compute_image_digest
from lightning_fer.data.paths import extract_participant_id, iter_name_keys
from lightning_fer.data.tracking import MIN_FULL_FACE_FEATURES, has_distinct_values
from lightning_fer.errors import UserError
from lightning_fer.runs.model_card import EMOHEVRDB_TRAINING_SET, TrainingSetRecord
from lightning_fer.schema import FEA_NAMES, VIEWS
from lightning_fer.utils.text import get_participant_key

if TYPE_CHECKING:
    from lightning_fer.data.samples import Samples

# Frames with fewer features are hashed in windows, since a few round values recur in any study.
_MIN_VALUES_PER_HASH = 48
_MIN_HASH_COUNT = 64  # smallest hashes stored per participant (MinHash), so that any large subset contains some
_BLOCK_ROWS = 200  # any 300 consecutive rows span a block boundary, and the hashes on both sides of each are stored
_MIN_SHARED_FRAMES = 3  # for two recordings to be duplicates. Trackers can start from the same default pose
_EMOHEVRDB_PERIOD_S = (1_700_438_400, 1_701_475_200)  # it was recorded from 20 November to 1 December 2023, in UTC


def compute_data_digest(samples: "Samples") -> str:
    """Hash the IDs, splits, labels, features and images, but not the data's path."""
    metadata = samples.table[["sample", "participant", "split", "label"]].to_numpy().ravel()
    digest = hashlib.sha256("\0".join(metadata).encode())
    digest.update(samples.fea.tobytes())
    if samples.sequences is not None:
        sequences = samples.sequences.select_sequences(
            samples.table["sequence"].to_numpy()[samples.table["sequence"] >= 0]
        )
        digest.update(sequences.frames.tobytes() + sequences.members.tobytes())
    digest.update(b"".join(map(compute_image_digest, samples.get_image_paths())))
    digest.update(b"cropped" if samples.crop and samples.get_image_paths() else b"")
    return digest.hexdigest()[:16]


def compute_format_1_digest(samples: "Samples") -> str:
    """Return the digest of format 1, which replaced zeros with 1e-30 in small custom feature sets."""
    if len(samples.features) < MIN_FULL_FACE_FEATURES and not set(samples.features) <= set(FEA_NAMES):
        samples = replace(samples, fea=samples.fea + np.float32(1e-30) * samples.table[["has_fea"]].to_numpy())
    return compute_data_digest(samples)


@dataclass
class ParticipantOverlap:
    """The participants of a data set that overlap with a model's training data."""

    is_same_study: bool = False
    leaked: set[str] = field(default_factory=set)  # matched by sample hash, or by ID within the same study
    matching_ids: set[str] = field(default_factory=set)  # ID matches a training ID, but no sample is shared


@dataclass
class Fingerprints:
    """64-bit hashes of IDs, frames and images. Checkpoints store them, so their computation must never change."""

    table: pd.DataFrame  # `Samples.table`
    participants: np.ndarray  # [rows]: the participant ID, or a placeholder in parentheses if it is unknown
    rows: np.ndarray  # the row of each hash, or -1 for the hash of all of a participant's data
    hashes: np.ndarray
    indices_by_participant: dict[str, np.ndarray]  # participant → indices into `hashes`
    is_synthetic: bool

    @classmethod
    def from_samples(cls, samples: "Samples") -> "Fingerprints":
        table = samples.table
        placeholder = "(" + table["split"].where(table["split"] != "", table["file"]) + ")"
        participants = table["participant"].where(table["participant"] != "", placeholder).to_numpy(object)
        sample_ids, paths = table["sample"].to_numpy(), table[list(VIEWS)].to_numpy()
        tracked = (table["has_fea"] | (table["sequence"] >= 0)).to_numpy()
        labeled = (table["label"] != "").to_numpy()
        chunks: list[tuple[np.ndarray, np.ndarray]] = [(np.zeros(0, int), np.zeros(0, np.uint64))]
        indices, offset = {}, 0
        for participant, rows in table.groupby(participants, sort=False).indices.items():
            new_chunks = [_hash_ids_and_images(rows, sample_ids, paths), _hash_frames(rows[tracked[rows]], samples.fea)]
            if len(labeled_rows := rows[tracked[rows] & labeled[rows]]):
                # 48 bits, so that it is among the smallest hashes and always stored.
                digest = hashlib.sha256(_quantize_features(samples.fea[labeled_rows]).tobytes()).digest()[:6]
                new_chunks.append((np.array([-1]), np.array([int.from_bytes(digest)], np.uint64)))
            chunks += new_chunks
            hash_count = sum(len(hashes) for _, hashes in new_chunks)
            indices[str(participant)] = np.arange(offset, offset + hash_count)
            offset += hash_count
        rows, hashes = map(np.concatenate, zip(*chunks, strict=True))
        return cls(table, participants, rows, hashes, indices, samples.origin == "synthetic")

    def create_record(self, train_ids: Collection[str]) -> TrainingSetRecord:
        """Select the hashes that a checkpoint stores, enough to match any 300 consecutive frames of a participant."""
        stored_hashes = {}
        for participant, indices in self.indices_by_participant.items():
            hashes, rows = self.hashes[indices], self.rows[indices]
            order = np.argsort(rows, kind="stable")
            blocks = (
                np.searchsorted(np.flatnonzero(self.participants == participant), rows[order]) // _BLOCK_ROWS
                if len(rows) > _MIN_HASH_COUNT
                else rows[:0]
            )
            edges = np.flatnonzero(np.diff(blocks, prepend=-2, append=-2))
            selected = np.r_[
                np.unique(hashes)[:_MIN_HASH_COUNT], hashes[order[edges[:-1]]], hashes[order[edges[1:] - 1]]
            ]
            stored_hashes[participant] = np.unique(selected).astype(">u8").tobytes().hex()
        return TrainingSetRecord(stored_hashes, sorted(name or "(train)" for name in train_ids))

    def find_overlap(self, records: Sequence[TrainingSetRecord]) -> ParticipantOverlap:
        """One shared sample implies the same study, and identifies a renamed participant."""
        overlap = ParticipantOverlap()
        matches = [(record, self._match_participants(record)) for record in records]
        distinct_digests = {digest for record, aliases in matches if aliases for digest in record.distinct_from}
        known_ids = {id_ for id_ in self.indices_by_participant if not id_.startswith("(")}
        for record, aliases in matches:
            training_keys = _get_training_keys(record)
            matching_ids = {id_ for id_ in known_ids if get_participant_key(id_) in training_keys}
            if aliases:
                overlap.is_same_study = True
                overlap.leaked |= matching_ids | {id_ for id_ in aliases if aliases[id_] & set(record.train_ids)}
            if record.digest not in distinct_digests:
                new_ids = known_ids - record.hashes.keys()
                similar_ids = {id_ for id_ in new_ids if not training_keys.isdisjoint(iter_name_keys(id_))}
                overlap.matching_ids |= matching_ids | similar_ids  # as anna_day2 beside anna
        if EMOHEVRDB_TRAINING_SET in records:
            overlap.leaked |= self._find_emohevrdb_training_participants()
        overlap.matching_ids -= overlap.leaked
        return overlap

    def find_duplicates(self) -> list[str]:
        """Report files with identical frames, and images that occur under two participants or in two splits."""
        has_row = self.rows >= 0
        rows, hashes = self.rows[has_row], self.hashes[has_row]
        repeated = pd.Series(hashes).duplicated(keep=False).to_numpy()
        if not repeated.any():
            return []
        files = self.table["file"].to_numpy(object)
        sizes = pd.Series(hashes).groupby([files[rows], self.participants[rows]]).nunique()
        occurrences = pd.DataFrame({"hash": hashes, "file": files[rows], "participant": self.participants[rows]})
        occurrences = occurrences[repeated].drop_duplicates()
        pairs = occurrences.merge(occurrences.drop_duplicates("hash"), on="hash", suffixes=("", "_first"))
        pairs = pairs[(pairs["file"] != pairs["file_first"]) | (pairs["participant"] != pairs["participant_first"])]
        problems = []
        counts = pairs.groupby(["file", "participant", "file_first", "participant_first"]).size()
        for (file, participant, first_file, other), count in counts.items():  # type: ignore[misc]
            smaller_size = min(sizes[file, participant], sizes[first_file, other])
            if count >= min(_MIN_SHARED_FRAMES, smaller_size) and (participant != other or count >= _MIN_SHARED_FRAMES):
                problem = f"{first_file} and {file} share {count:,} samples"
                if file == first_file:
                    problem = f"{file} contains {count:,} samples twice"
                if participant != other and participant[:1] != "(":
                    problem += f", as participants {other} and {participant}"
                problems.append(f"{problem}, so one is a copy. Move the copy out of the data.")
        return problems

    def _find_emohevrdb_training_participants(self) -> set[str]:
        """A sample ID holds its recording time and its original split, so any subset or other split is recognized."""
        if self.is_synthetic:
            return set()
        start_s, end_s = _EMOHEVRDB_PERIOD_S
        ids = map(parse_id, self.table["sample"])
        return {
            participant
            for participant, id_ in zip(self.participants, ids, strict=True)
            if id_ and id_.split == "train" and start_s <= id_.time < end_s
        }

    def _match_participants(self, record: TrainingSetRecord) -> dict[str, set[str]]:
        """Map each participant to the participants of `record` with whom they share a sample."""
        stored = {
            name: np.frombuffer(bytes.fromhex(stored_hashes), ">u8").tolist()
            for name, stored_hashes in record.hashes.items()
        }
        owners: dict[int, str] = {}
        for name, hashes in stored.items():
            owners |= {hash_: "" if hash_ in owners else name for hash_ in hashes}  # "": shared, so ambiguous
        is_stored = np.isin(self.hashes, np.array(list(owners), np.uint64))
        if record.is_calibration:  # unlabeled rows are not scored
            is_stored &= (self.rows < 0) | (self.table["label"] != "").to_numpy()[self.rows]
        hits = {
            id_: self.hashes[indices[is_stored[indices]]].tolist()
            for id_, indices in self.indices_by_participant.items()
        }
        return {id_: {owners[hash_] for hash_ in hashes} for id_, hashes in hits.items() if hashes}


def _get_training_keys(record: TrainingSetRecord) -> set[str]:
    """Format 1 stored file names such as P03_day1 as participant IDs."""
    names = () if record.is_calibration else record.train_ids
    return {get_participant_key(id_) for name in names for id_ in (name, extract_participant_id(name)) if id_}


def _hash_ids_and_images(rows: np.ndarray, names: np.ndarray, paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and hashes of EmoHeVRDB sample IDs and of image files."""
    digests = []
    for row in rows if len(rows) and parse_id(names[rows[0]]) else ():
        if id_ := parse_id(names[row]):
            digests.append((row, hashlib.sha256(f"{id_.time}-{id_.participant}".encode()).digest()))
    for index, view in np.argwhere(paths[rows] != ""):
        with suppress(UserError):  # an unreadable image is reported when a model needs it
            digests.append((rows[index], compute_image_digest(paths[rows[index], view])))
    hashes = np.array([int.from_bytes(digest[:8]) for _, digest in digests], np.uint64)
    return np.array([row for row, _ in digests], int), hashes


def _quantize_features(fea: np.ndarray) -> np.ndarray:
    """Round to two decimals, so that hashes survive saving a table at another precision."""
    return np.rint(fea * 100).astype(np.int64).view(np.uint64)


def _hash_frames(rows: np.ndarray, fea: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    chunks = [(rows[:0], np.zeros(0, np.uint64))]
    frames = math.ceil(_MIN_VALUES_PER_HASH / max(fea.shape[1], 1))
    multipliers = np.full(frames * fea.shape[1], 0x9E3779B97F4A7C15, np.uint64).cumprod()
    for start in range(0, len(rows) - frames + 1, 50_000):
        chunk = rows[start : start + 50_000 + frames - 1]
        windows = sliding_window_view(_quantize_features(fea[chunk]).ravel(), len(multipliers))[:: fea.shape[1]]
        values = windows.astype(np.int32)
        # Also hash frames with few distinct values if over 60% of adjacent features differ: collisions are unlikely.
        distinctive = np.flatnonzero(
            has_distinct_values(values) | ((frames == 1) & ((np.diff(values) != 0).mean(1) > 0.6))
        )
        chunks.append((chunk[distinctive], (windows @ multipliers)[distinctive]))
    return np.concatenate([rows for rows, _ in chunks]), np.concatenate([hashes for _, hashes in chunks])
