"""Image features, computed once for all fusion heads."""

import copy
import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning import Trainer
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from lightning_fer import __version__
from lightning_fer.data.augmentation import RANDOM_VALUES_PER_IMAGE, Augmentation
from lightning_fer.data.examples import Examples
from lightning_fer.data.images import compute_image_digest
from lightning_fer.data.inputs import INPUTS
from lightning_fer.data.loader import create_input_column, derive_seed, get_inference_batch_size
from lightning_fer.errors import UserError
from lightning_fer.utils.console import create_progress_bar
from lightning_fer.utils.devices import check_usable, enable_autocast, enforce_fp32, get_autocast_dtype, seed_device
from lightning_fer.utils.distributed import all_gather_items, run_on_rank_zero
from lightning_fer.utils.files import get_cache_directory, write_atomically

_LOCK_TIMEOUT_S = 1


@dataclass
class FeatureCache:
    """Each file name is a hash of everything that the features depend on, so entries are never stale."""

    trainer: Trainer
    network: Any
    network_key: str | None  # changes with the network's weights and settings. None: nothing is stored
    directory: str | None
    threads: int
    device: torch.device  # where the features are computed

    def load_features(self, examples: Examples, name: str, augment: Callable | None, draws: int) -> Tensor:
        """[draws, images, width] in fp16 for augmented images, else [1, images, width] in fp32."""
        device = self.device
        draws, dtype = (draws, get_autocast_dtype(device.type)) if augment else (1, None)
        if not (self.network_key and isinstance(augment, Augmentation | None)):  # user code has no cache key
            return self._compute_features(examples, name, augment, draws, dtype)
        key = hashlib.sha256(repr((__version__, self.network_key, augment, draws, dtype, device.type)).encode())
        key.update(b"".join(map(compute_image_digest, examples.table[name])) + b"cropped" * examples.crop)
        path = Path(self.directory or get_cache_directory()).expanduser() / f"{key.hexdigest()[:32]}.safetensors"
        if (features := run_on_rank_zero(self.trainer, lambda: _read_features(path))) is not None:
            return features
        with ExitStack() as exit_stack:
            # The ranks synchronize after each attempt, because a collective times out after 30 minutes.
            while not run_on_rank_zero(self.trainer, lambda: _try_lock(path, exit_stack)):
                pass
            features = run_on_rank_zero(self.trainer, lambda: _read_features(path))
            if features is None:
                features = self._compute_features(examples, name, augment, draws, dtype)
                if self.trainer.is_global_zero:
                    with write_atomically(path) as temporary_path:
                        temporary_path.write_bytes(save({"features": features, "sha256": _compute_checksum(features)}))
        return features

    @torch.no_grad()
    def _compute_features(
        self, examples: Examples, name: str, augment: Callable | None, draws: int, dtype: torch.dtype | None
    ) -> Tensor:
        trainer, device, network = self.trainer, self.device, self.network
        count = len(examples)
        if next(network.parameters()).device != device:
            check_usable(device)
            network = copy.deepcopy(network).to(device)
        load_images = create_input_column(examples, INPUTS[name], device, reused=False, threads=self.threads)
        # Independent of the run's seed and rank count, so that all runs can share the result.
        generator = torch.Generator().manual_seed(0)
        random_values = torch.rand(draws, count, RANDOM_VALUES_PER_IMAGE, generator=generator).to(device)
        features = torch.empty(draws, count, self.network.width, dtype=torch.float16 if augment else None)
        batches = torch.arange(count).split(get_inference_batch_size([name], device))
        local_batches = batches[trainer.global_rank :: trainer.world_size]
        for rows in create_progress_bar(local_batches, "Image features", disable=not trainer.is_global_zero):
            augmented = pixels = load_images(rows)
            for draw in range(draws):
                if isinstance(augment, Augmentation):
                    augmented = augment(pixels, random_values[draw, rows[0] : rows[-1] + 1])
                elif augment:
                    with torch.random.fork_rng([]):
                        seed_device(device, derive_seed(draw, int(rows[0])))
                        augmented = augment(pixels)
                with enforce_fp32(device), enable_autocast(device, dtype):
                    features[draw, rows] = network.forward_features(augmented).to("cpu", features.dtype)
        if trainer.world_size > 1:
            local_features = [(rows.clone(), features[:, rows]) for rows in local_batches]
            for rows, batch_features in all_gather_items(trainer, local_features):
                features[:, rows] = batch_features
        return features


def _try_lock(path: Path, exit_stack: ExitStack) -> bool:
    """Lock `path` until `exit_stack` closes. Return False on a timeout: another run is computing the same features."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        exit_stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S))
    except Timeout:
        return False
    except OSError as error:
        raise UserError(f"Cannot write {path.parent}: {error.strerror}. Choose another --model.cache.") from error
    return True


def _read_features(path: Path) -> Tensor | None:
    try:
        stored = load(path.read_bytes())
        return stored["features"] if torch.equal(stored["sha256"], _compute_checksum(stored["features"])) else None
    except (KeyError, OSError, SafetensorError):
        return None


def _compute_checksum(features: Tensor) -> Tensor:
    return torch.tensor(list(hashlib.sha256(features.view(torch.uint8).numpy().data).digest()), dtype=torch.uint8)
