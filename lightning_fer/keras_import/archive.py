"""A .keras file: a zip archive of metadata.json, config.json and model.weights.h5."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_fer.errors import InputTooLargeError, UserError
from lightning_fer.keras_import.hdf5 import MAX_FILE_BYTES, TensorFile, wrap_parsing_errors

_MAX_JSON_BYTES = 4 * 2**20  # the config of a fusion has 170 kB
_TRAINING_STATE = {"optimizer", "metrics", "seed_generator"}  # HDF5 groups that inference does not use


@dataclass(frozen=True)
class KerasArchive:
    path: Path
    keras_version: str
    config: Any
    tensors: TensorFile

    @classmethod
    def read(cls, path: Path) -> "KerasArchive":
        """Nothing is extracted to the file system."""
        if not zipfile.is_zipfile(path):
            raise UserError(f"{path} is truncated or unreadable, or is not a .keras archive. Download the file again.")
        with wrap_parsing_errors(path, "the archive"), zipfile.ZipFile(path) as archive:
            metadata = _read_member(path, archive, "metadata.json", _MAX_JSON_BYTES)
            config = _read_member(path, archive, "config.json", _MAX_JSON_BYTES)
            weights = _read_member(path, archive, "model.weights.h5", MAX_FILE_BYTES)
        with wrap_parsing_errors(path, "metadata.json"):
            keras_version = str(json.loads(metadata)["keras_version"])[:20]
        with wrap_parsing_errors(path, "config.json"):
            config = json.loads(config)
        tensors = TensorFile(path, weights)
        tensors.unread_names = {name for name in tensors.unread_names if _TRAINING_STATE.isdisjoint(name.split("/"))}
        return cls(path, keras_version, config, tensors)


def _read_member(path: Path, archive: zipfile.ZipFile, name: str, max_bytes: int) -> bytes:
    member = archive.getinfo(name)
    if member.file_size > max_bytes:
        raise InputTooLargeError(
            f"{path}: {name} unpacks to {member.file_size:,} bytes, and the limit is {max_bytes:,}. "
            "Use one of the models that `lightning-fer import` lists."
        )
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others without a limit
        raise UserError(f"{path}: {name} has a compression that Keras does not write. Download the file again.")
    with archive.open(member) as file:
        return file.read(member.file_size)  # without a size, zipfile would inflate more than the header declares
