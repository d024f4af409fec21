"""Reads `--data.root` into samples, for every supported data format."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from lightning_fer.data.config import DataConfig
from lightning_fer.data.directories import IMAGE_SUFFIXES, SYNTHETIC_MARKER, find_data_files, is_video, list_directory
from lightning_fer.data.duplicates import drop_duplicate_recordings
from lightning_fer.data.event_files import EventFiles
from lightning_fer.data.events import apply_events
from lightning_fer.data.inputs import FEA, IMAGE, SEQUENCE
from lightning_fer.data.paths import PATTERN_FIELDS, get_relative_name
from lightning_fer.data.readers.columns import select_region
from lightning_fer.data.readers.emohevrdb import read_emohevrdb
from lightning_fer.data.readers.formats import TABLE_SUFFIXES
from lightning_fer.data.readers.photos import read_photos
from lightning_fer.data.readers.rows import LogReader
from lightning_fer.data.readers.subsets import SEQUENCE_SUBSETS, STATIC_SUBSETS, find_subsets
from lightning_fer.data.readers.tables import read_tables
from lightning_fer.data.resolver import Rank, Source, get_rank, list_typed_options, match_pattern
from lightning_fer.data.samples import Samples
from lightning_fer.data.sequences import build_sequences
from lightning_fer.errors import UserError
from lightning_fer.schema import FEA_NAMES, VIEWS
from lightning_fer.utils.text import (
    canonicalize_values,
    format_truncated_list,
    get_class_key,
    get_participant_key,
    map_distinct_values,
    normalize_class_name,
)

_ALL_MODALITIES = (FEA.modality, SEQUENCE.modality, IMAGE.modality)
_DATA_SUFFIXES = TABLE_SUFFIXES | IMAGE_SUFFIXES


def read_samples(
    source: DataConfig,
    needs: Collection[str] = _ALL_MODALITIES,
    keep: Sequence[str] = (),
    optional: Collection[str] = (),
) -> Samples:
    """Read all rows of the data, with the extra columns `keep`.

    Subsets whose modality is in neither `needs` nor `optional` are skipped.
    """
    root = Path(source.root).expanduser()
    if not root.exists():
        raise UserError(f"{root} does not exist. Check --data.root.")
    if is_video(root):
        raise UserError(f"{root} is a video, which only `predict` takes. To train or score, save its frames as photos.")
    if subsets := find_subsets(root):
        if subsets.keys() <= SEQUENCE_SUBSETS.keys() and SEQUENCE.modality not in needs:
            raise UserError(
                f"{root} contains only 30-frame sequences, which are for --config lstm or sequence_plus. "
                f"For a model of single frames, add the static subsets, such as {STATIC_SUBSETS['json']}."
            )
        samples = _select_features(read_emohevrdb(subsets, source, {*needs, *optional}), source)
    else:
        needs_weights = bool({FEA.modality, SEQUENCE.modality} & set(needs))
        samples = _read_custom_data(root, source, LogReader(source, needs_weights, keep))
    _validate_table_options(samples, source, keep)
    is_cropped = samples.form == "emohevrdb" and samples.origin != "other" and source.is_inherited("crop")
    samples = replace(samples, crop=None if is_cropped else source.crop)
    unused = [view for view in VIEWS if IMAGE.modality not in needs or source.views not in (view, "both")]
    samples = samples.assign_columns(
        participant=canonicalize_values(samples.table["participant"], get_participant_key), **dict.fromkeys(unused, "")
    )
    if source.events and len(samples):
        samples = apply_events(samples, source)
    samples = drop_duplicate_recordings(apply_label_map(samples, source))
    return _add_sequences(samples) if SEQUENCE.modality in needs and samples.frames else samples


def _add_sequences(samples: Samples) -> Samples:
    """Add the sequence that ends at each tracked frame, unless every frame is isolated by time gaps."""
    table = samples.table
    recordings = table.groupby(["file", "participant"], sort=False).ngroup().to_numpy()
    sequences, indices = build_sequences(samples.fea, table["time"].to_numpy(), table["has_fea"].to_numpy(), recordings)
    if (sequences.members[:, 0] == sequences.members[:, -1]).all():
        return samples
    return replace(samples.assign_columns(sequence=indices), sequences=sequences)


def _read_custom_data(root: Path, source: DataConfig, reader: LogReader) -> Samples:
    if any(find_subsets(directory) for directory in list_directory(root) if directory.is_dir()):
        raise UserError(f"The data set is in a subdirectory of {root}. Point --data.root at that subdirectory.")
    files = [root] if root.is_file() else find_data_files(root, None)
    if source.events and root.is_dir():
        event_files = EventFiles(source.events, root)
        files = [file for file in files if file not in event_files]
    readable = [file for file in files if file == root or file.suffix.lower() in _DATA_SUFFIXES]
    matches = match_pattern(source, root, readable)
    selected = readable if matches is None else list(matches)
    photos = [file for file in selected if file.suffix.lower() in IMAGE_SUFFIXES]
    samples = read_tables(
        [file for file in selected if file.suffix.lower() not in IMAGE_SUFFIXES], root, reader, matches or {}
    )
    reasons = dict.fromkeys(files, "are neither tables nor images") | dict.fromkeys(
        readable, "do not match --data.pattern"
    )
    reasons |= dict.fromkeys(selected, "") | {file: error.reason for file, error in samples.skipped_files.items()}
    if len(samples) or samples.problems:
        reasons |= dict.fromkeys(photos, "no table names")
        named_images = set(map(os.path.abspath, samples.get_image_paths()))
        reasons |= {file: "" for file in readable if named_images and os.path.abspath(file) in named_images}  # noqa: PTH100
    elif photos:
        samples = read_photos(photos, root, source, source.pattern if matches else None)
        path_source = (
            Source(get_rank(source, "pattern"), "--data.pattern") if matches else Source(Rank.DETECTED, "the path")
        )
        samples.decisions.update(
            {(role, str(path_source)): len(samples) for role in PATTERN_FIELDS if (samples.table[role] != "").any()}
        )
    elif samples.skipped_files:
        return replace(samples, problems=list(map(str, samples.skipped_files.values())))
    elif any(map(is_video, files)):
        raise UserError(f"{root} has only videos. `predict` them with a model of images, or save frames as photos.")
    else:
        others = f", but {format_truncated_list([file.name for file in files], 3)}" if files else ""
        raise UserError(
            f"{root} contains no tables, no images and none of {', '.join(STATIC_SUBSETS.values())}{others}. "
            "Unpack the data or save it as CSV, and point --data.root at it."
        )
    if source.pattern and matches is None:
        samples.notes.append(f"The model's --data.pattern '{source.pattern}' does not fit {root}, and is not applied.")
    samples.notes[:0] = _describe_skipped_files(reasons, root)
    return samples


def _describe_skipped_files(reasons: dict[Path, str], root: Path) -> Iterable[str]:
    names_by_reason: dict[str, list[str]] = {}
    for file, reason in reasons.items():
        if reason and file.name != SYNTHETIC_MARKER:
            names_by_reason.setdefault(reason, []).append(get_relative_name(file, root))
    return (
        f"Skipped files that {reason}: {format_truncated_list(names, 5)}." for reason, names in names_by_reason.items()
    )


def _validate_table_options(samples: Samples, source: DataConfig, keep: Sequence[str]) -> None:
    """Reject options that apply only to custom tables if the data has another format."""
    options = [flag for flag in list_typed_options(source) if flag != "--data.pattern" or samples.form == "emohevrdb"]
    options += ["--keep"] if keep else []
    if options and samples.form != "tables":
        raise UserError(f"{options[0]} applies only to custom tables, and {source.root} has none. Remove the option.")


def _select_features(samples: Samples, source: DataConfig) -> Samples:
    if source.features is None:
        return samples
    matches = {
        glob: select_region(FEA_NAMES, glob) or [name for name in FEA_NAMES if fnmatch(name.lower(), glob.lower())]
        for glob in source.features
    }
    if unknown := [glob for glob in matches if not matches[glob]]:
        raise UserError(f"{source.root} has the Quest Pro's 63 activations, and no {format_truncated_list(unknown)}.")
    features = tuple(dict.fromkeys(name for names in matches.values() for name in names))
    columns = list(map(FEA_NAMES.index, features))
    sequences = samples.sequences and replace(samples.sequences, frames=samples.sequences.frames[:, columns])
    return replace(samples, fea=samples.fea[:, columns], features=features, sequences=sequences)


def apply_label_map(samples: Samples, source: DataConfig) -> Samples:
    renamed = {
        get_class_key(str(old)): normalize_class_name(new or "") for old, new in (source.label_map or {}).items()
    }
    labels = samples.table["label"]
    unused = sorted(renamed.keys() - set(map(get_class_key, labels.unique())))
    if unused and (labels != "").any():
        samples.notes.append(f"--data.label_map names classes that no row has: {', '.join(unused)}.")
    mapped = map_distinct_values(labels, lambda label: renamed.get(get_class_key(label), label))
    return samples.assign_columns(label=canonicalize_values(mapped, get_class_key))
