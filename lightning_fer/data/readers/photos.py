"""Reader for a directory of photos. They have no camera view, and are stored in the column of one view."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_fer.data.config import DataConfig
from lightning_fer.data.directories import READABLE_IMAGE_SUFFIXES, is_synthetic
from lightning_fer.data.paths import (
    PATTERN_FIELDS,
    compile_pattern,
    get_relative_name,
    infer_class_pattern,
    infer_participant,
)
from lightning_fer.data.samples import Samples
from lightning_fer.errors import UserError
from lightning_fer.schema import FEA_NAMES, SPLIT_ALIASES
from lightning_fer.utils.text import format_truncated_list, get_column_key, normalize_class_name


def read_photos(files: Sequence[Path], root: Path, source: DataConfig, pattern: str | None) -> Samples:
    """Read `files` as samples, skipping those that do not match `pattern` or that Pillow cannot decode."""
    unsupported = [file for file in files if file.suffix.lower() not in READABLE_IMAGE_SUFFIXES]
    files = [file for file in files if file.suffix.lower() in READABLE_IMAGE_SUFFIXES]
    notes = []
    if unsupported:
        names = format_truncated_list((get_relative_name(file, root) for file in unsupported), 5)
        if not files:
            raise UserError(f"{root} has only images in an unsupported format: {names}. Convert them to JPEG or PNG.")
        notes.append(f"Skipped images in an unsupported format: {names}. Convert them to JPEG or PNG.")
    pattern = pattern or infer_class_pattern(files, root)
    files = sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))  # 2 before 10
    match = compile_pattern(pattern, root) if pattern else lambda _: {}
    matches = {file: fields for file in files if (fields := match(file)) is not None}
    rows = [{"participant": infer_participant(file, root)} | fields for file, fields in matches.items()]
    table = pd.DataFrame(rows, columns=list(PATTERN_FIELDS), dtype=object).fillna("")
    splits = [SPLIT_ALIASES.get(get_column_key(word), "") for word in table["split"]]
    invalid = sorted({word for word, split in zip(table["split"], splits, strict=True) if word and not split})
    paths = list(map(str, matches))
    if skipped_files := [get_relative_name(file, root) for file in files if file not in matches]:
        notes.append(f"Skipped files that do not match --data.pattern: {format_truncated_list(skipped_files, 5)}.")
    table = table.assign(
        sample=[get_relative_name(file, root) for file in matches],
        file=paths,
        label=table["label"].map(normalize_class_name),
        split=splits,
        has_fea=False,
        **{"side" if source.views == "side" else "central": paths},
    )
    return Samples.of(
        table,
        np.zeros((len(table), len(FEA_NAMES))),
        form="photos",
        origin="synthetic" if is_synthetic(files[0]) else "other",
        problems=[f"{root}: invalid split {format_truncated_list(invalid)}. Use train, validation or test."]
        if invalid
        else [],
        notes=notes,
    )
