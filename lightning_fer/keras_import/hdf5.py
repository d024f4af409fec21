"""Reading tensors from an untrusted HDF5 file."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from lightning_fer.errors import UserError

MAX_FILE_BYTES = 256 * 2**20  # EfficientNet-B0 with the state of its optimizer has 49 MB
# What h5py, zipfile and json raise for a damaged file, and what indexing raises for a config of another structure.
_PARSING_ERRORS = (
    *(AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error),
)


@contextmanager
def wrap_parsing_errors(path: Path, location: str) -> Iterator[None]:
    try:
        yield
    except _PARSING_ERRORS as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise UserError(f"{path}: cannot read {location} ({reason}). Download the file again.") from error


class TensorFile:
    """An HDF5 file in memory. Links, external storage and filters are rejected before any tensor is read."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        with wrap_parsing_errors(path, "its HDF5 weights"):
            self.root = h5py.File(io.BytesIO(content), "r")
            links: dict[str, Any] = {}
            self.root.visititems_links(links.__setitem__)  # it follows only hard links
            for name, link in links.items():
                if not isinstance(link, h5py.HardLink):
                    raise self._create_error(name, "is an HDF5 link, which Keras does not write")
            self._datasets = {name: item for name in links if isinstance(item := self.root[name], h5py.Dataset)}
            for name, dataset in self._datasets.items():
                if dataset.external or dataset.is_virtual:
                    raise self._create_error(name, "is stored in another file")
                if dataset.chunks:  # a filter of chunks would load a plugin, or unpack without a size limit
                    raise self._create_error(name, "is chunked or compressed, which Keras does not write")
        self.unread_names = set(self._datasets)

    def get_shape(self, name: str) -> tuple[int, ...]:
        if name not in self._datasets:
            raise self._create_error(name, "is missing")
        return self._datasets[name].shape

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return float32 values. The shape is checked first, because it determines the size of the allocation."""
        if self.get_shape(name) != shape:
            raise self._create_error(name, f"has the shape {self.get_shape(name)}, expected {shape}")
        with wrap_parsing_errors(self.path, f"the tensor {name}"):
            dataset = self._datasets[name]
            if dataset.dtype.kind not in "fi":
                raise self._create_error(name, f"has the type {dataset.dtype}, expected numbers")
            tensor = torch.from_numpy(np.array(dataset)).float()
        if not tensor.isfinite().all():
            raise self._create_error(name, "has NaN or infinite values")
        self.unread_names.discard(name)
        return tensor

    def read_variance(self, name: str, shape: tuple[int, ...]) -> Tensor:
        variance = self.read_tensor(name, shape)
        if (variance < 0).any():
            raise self._create_error(name, "is a variance, and has negative values")
        return variance

    def check_all_read(self) -> None:
        if self.unread_names:
            raise self._create_error(min(self.unread_names), "belongs to no layer of this architecture")

    def _create_error(self, name: str, problem: str) -> UserError:
        return UserError(f"{self.path}: the tensor {name} {problem}. Use an unmodified copy of the published file.")
