"""The files that write_keras_files.py has stored, and modified copies of them."""

import io
import json
import zipfile
from contextlib import contextmanager
from pathlib import Path

import h5py

FILES = Path(__file__).with_name("files")


def get_keras_path(name):
    return FILES / ("image_model.keras" if name == "image" else f"{name}.keras")


def read_expected(name):
    return json.loads((FILES / f"{name}.json").read_text(encoding="utf-8"))


@contextmanager
def modify_archive(name, path="modified.keras"):
    """Yield the layer configs and the open HDF5 file of a stored model, and write the modified copy to `path`."""
    with zipfile.ZipFile(get_keras_path(name)) as archive:
        metadata, config = archive.read("metadata.json"), json.loads(archive.read("config.json"))
        buffer = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(buffer, "r+") as weights:
        yield config["config"]["layers"], weights
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", metadata)
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("model.weights.h5", buffer.getvalue())
