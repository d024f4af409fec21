"""Batches indexed from tensors on the device, without worker processes or host-to-device copies."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fer.data.examples import Examples
from lightning_fer.data.inputs import FEA, IMAGE, INPUTS, SEQUENCE, Input, has_image_input
from lightning_fer.data.prefetching import ImagePrefetcher
from lightning_fer.data.sampling import sample_rows
from lightning_fer.schema import IMAGE_SIZE

Column = Callable[[Tensor], Tensor]  # row indices → those rows, on the device
Batch = dict[str, Any]

_MAX_CPU_IMAGE_BYTES = 2**29  # a split of 3,566 images; EmoHeVRDB's largest has 2,030
_IMAGE_BATCH_SIZES = {"cpu": IMAGE.inference_batch_size, "cuda": 128}


def get_inference_batch_size(inputs: Sequence[str], device: torch.device) -> int:
    """The batch size for validation, testing and prediction."""
    if has_image_input(inputs):
        return _IMAGE_BATCH_SIZES.get(device.type, 32)
    if device.type != "cpu":
        return FEA.inference_batch_size
    return min(INPUTS[name].inference_batch_size for name in (*inputs, FEA.name))


def derive_seed(*parts: int) -> int:
    """Independent seeds for consecutive runs, epochs and ranks."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def create_tensor_column(values: np.ndarray, device: torch.device) -> Column:
    tensor = torch.from_numpy(values).to(device)
    return lambda rows: tensor.index_select(0, rows)


def can_fit_on_device(image_count: int, device: torch.device) -> bool:
    budget = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else _MAX_CPU_IMAGE_BYTES
    return image_count * 3 * IMAGE_SIZE**2 <= budget


def create_input_column(
    examples: Examples, model_input: Input, device: torch.device, reused: bool, threads: int
) -> Column:
    """A column that is `reused` is loaded onto the device once, and any other for each batch."""

    def load_rows(rows: np.ndarray) -> Tensor:
        return torch.from_numpy(model_input.load(examples, rows, threads)).to(device)

    if not reused:
        return lambda rows: load_rows(rows.cpu().numpy())
    if model_input is SEQUENCE:  # all of them at once would hold each frame of a log 30 times
        sequences = examples.get_sequences()
        frames = torch.from_numpy(sequences.frames).to(device)
        frame_indices = create_tensor_column(sequences.members, device)
        return lambda rows: frames[frame_indices(rows)]
    tensor = load_rows(np.arange(len(examples)))
    return lambda rows: tensor[rows]  # which keeps images channels-last


@dataclass
class DeviceBatchLoader:
    """Each global batch is sharded across the ranks.

    Nothing is padded or dropped, and all ranks take the same number of steps, so a shard can be empty.
    Besides its columns, a batch has `row`, and `global_size`: the row count of all ranks together.
    """

    columns: Mapping[str, Column]
    row_count: int
    batch_size: int  # global in training, otherwise per rank
    device: torch.device
    shuffle_seed: Callable[[], int] | None = None  # called at the start of each epoch
    prefetched: Mapping[str, ImagePrefetcher] = field(default_factory=dict)  # further columns
    transforms: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # by column
    rank: int = 0
    world_size: int = 1
    batch_transform: Callable[[Batch], Batch] | None = None
    sampling_weights: Tensor | None = None  # with them, an epoch is `row_count` rows drawn from all of the columns'

    @property
    def _global_batch_size(self) -> int:
        return self.batch_size if self.shuffle_seed else self.batch_size * self.world_size

    def __len__(self) -> int:
        return math.ceil(self.row_count / self._global_batch_size)

    def __iter__(self) -> Iterator[Batch]:
        if self.shuffle_seed:
            generator = torch.Generator().manual_seed(self.shuffle_seed())
            if self.sampling_weights is None:
                order = torch.randperm(self.row_count, generator=generator)
            else:
                order = sample_rows(self.sampling_weights, self.row_count, generator)
            shard = slice(self.rank, None, self.world_size)
        else:  # the same blocks of rows for any world size, and so the same rounding
            order = torch.arange(self.row_count)
            shard = slice(self.rank * self.batch_size, (self.rank + 1) * self.batch_size)
        streams = {
            name: prefetcher.iterate([global_rows[shard] for global_rows in order.split(self._global_batch_size)])
            for name, prefetcher in self.prefetched.items()
        }
        for global_rows in order.to(self.device).split(self._global_batch_size):
            local_rows = global_rows if self.world_size == 1 else global_rows[shard]
            batch = {name: column(local_rows) for name, column in self.columns.items()}
            for name, stream in streams.items():
                batch[name] = next(stream)
            for name, transform in self.transforms.items():
                batch[name] = transform(batch[name])
            batch |= {"row": local_rows, "global_size": global_rows.shape[0]}
            yield self.batch_transform(batch) if self.batch_transform else batch
