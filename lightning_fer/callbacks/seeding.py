"""The random numbers of a model's initialization and training, apart from those of the user's program."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from lightning import Callback, Trainer

from lightning_fer.data.loader import derive_seed
from lightning_fer.utils.devices import seed_device

if TYPE_CHECKING:
    from lightning_fer.training.classifier import Classifier


def draw_seed() -> int:
    """For a network that is built later. Right after seeding it is the user's seed, as if it were built now."""
    seed = torch.initial_seed()
    is_unused = torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
    drawn_seed = int(torch.randint(2**62, (), device="cpu"))
    return seed if is_unused else drawn_seed


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    with torch.random.fork_rng([]):
        seed_device(torch.device("cpu"), seed)
        yield


class EpochSeeding(Callback):
    """Seeds each epoch and rank, so that a resumed run repeats an uninterrupted one. Then restores the user's state."""

    _cpu_state: torch.Tensor | None = None  # during training

    def on_train_start(self, trainer: Trainer, model: "Classifier") -> None:
        self._cpu_state = torch.get_rng_state()
        self._cuda_states = torch.cuda.get_rng_state_all() if model.device.type == "cuda" else []

    def on_train_epoch_start(self, trainer: Trainer, model: "Classifier") -> None:
        seed = derive_seed(model.card.config["seed_everything"], trainer.current_epoch, 1 + trainer.global_rank)
        seed_device(model.device, seed)

    def on_train_end(self, *_: object) -> None:
        if self._cpu_state is not None:
            torch.set_rng_state(self._cpu_state)
            torch.cuda.set_rng_state_all(self._cuda_states)
            self._cpu_state = None

    on_exception = on_train_end
