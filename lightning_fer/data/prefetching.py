"""Decodes the images of upcoming batches in worker processes, for a set that does not fit on the device."""

import weakref
from collections.abc import Iterator, Sequence

import joblib
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_fer.data.examples import Examples
from lightning_fer.data.inputs import Input
from lightning_fer.errors import UserError


class ImagePrefetcher:
    def __init__(self, examples: Examples, kind: Input, device: torch.device, worker_count: int) -> None:
        self.device = device
        self._row_batches: list[list[int]] = []
        worker_count = min(max(worker_count, 0), joblib.cpu_count())
        self._loader = DataLoader(
            _ImageBatches(examples, kind),
            batch_size=None,
            sampler=self._row_batches,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or seeding the workers would advance the global generator
        )
        # A Trainer is in a reference cycle. If the garbage collector finalized the workers' queues with it, the
        # DataLoader would wait 5 s for each worker. This outside reference lasts until that collection.
        weakref.finalize(self, lambda _: None, self._loader)

    def iterate(self, row_batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """The images of each batch of rows, on the device."""
        self._row_batches[:] = [rows.tolist() for rows in row_batches]
        for images in self._loader:
            if isinstance(images, UserError):
                raise images
            yield images.to(self.device, non_blocking=True).permute(0, 3, 1, 2)


class _ImageBatches(Dataset):
    def __init__(self, examples: Examples, kind: Input) -> None:
        self.examples, self.kind = examples, kind

    def __getitem__(self, rows: list[int]) -> Tensor | UserError:
        """[rows, height, width, 3]. An error is returned, because a DataLoader would put a traceback into its text."""
        try:
            return torch.from_numpy(self.kind.load(self.examples, np.array(rows, int), 1)).permute(0, 2, 3, 1)
        except UserError as error:
            return error
