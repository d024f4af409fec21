"""Detect the EmoHeVRDB subsets under a path."""

import re
from pathlib import Path

from lightning_fer.errors import UserError

STATIC_SUBSETS = {
    "image": "emoji-hero-vr-db-si",
    "json": "emoji-hero-vr-db-sfea",
    "csv": "emoji-hero-vr-db-sfea-as-csv",
}
SEQUENCE_SUBSETS = {"sequence_json": "emoji-hero-vr-db-dfea", "sequence_csv": "emoji-hero-vr-db-dfea-as-csv"}
SUBSETS = STATIC_SUBSETS | SEQUENCE_SUBSETS
SPLIT_DIRECTORIES = {"training_set": "train", "validation_set": "validation", "test_set": "test"}
_IMAGE_SEQUENCES = "emoji-hero-vr-db-di"


def find_subsets(root: Path) -> dict[str, Path]:
    """Return the subsets in `root`, or `root` itself if it is one, by format. Empty for any other data."""
    # Unzipping often nests a directory in another of the same name.
    subsets = {
        kind: root / name / name if (root / name / name).is_dir() else root / name
        for kind, name in SUBSETS.items()
        if (root / name).is_dir()
    }
    if subsets:
        return subsets
    if root.resolve().name == _IMAGE_SEQUENCES or (root / _IMAGE_SEQUENCES).is_dir():
        raise UserError(
            f"{root} holds only sequences of images, which no model supports. Set --data.root to a directory that "
            f"contains {STATIC_SUBSETS['image']}, {STATIC_SUBSETS['json']} or {SEQUENCE_SUBSETS['sequence_json']}."
        )
    for name in SPLIT_DIRECTORIES:
        for file in (root / name).glob("*/[0-9]*-*.*"):
            return {"json" if file.suffix.lower() == ".json" else "image": root}
        for _ in (root / name).glob("*/[0-9]*-*/[0-9]*-*.json"):
            return {"sequence_json": root}
        if _has_sequence_ids(root if root.name == f"{name}.csv" else root / f"{name}.csv"):
            return {"sequence_csv": root}
    return {kind: root for kind in ("csv", "sequence_csv") if root.is_dir() and root.resolve().name == SUBSETS[kind]}


def _has_sequence_ids(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search(rb"sequence[ _-]?id", file.read(4096).lower()))
