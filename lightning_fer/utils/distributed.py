"""Process group setup and collective operations."""

from collections.abc import Callable
from typing import Any, TypeVar

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed

from lightning_fer.errors import UserError
from lightning_fer.utils.processes import register_parent_pid

T = TypeVar("T")


def init_process_group(trainer: Trainer) -> None:
    """Start and connect the ranks ahead of the Trainer, so that they can agree on a run directory."""
    if trainer.strategy.launcher is not None:
        register_parent_pid()
        trainer.strategy.launcher.launch(trainer.strategy.setup_environment, trainer=trainer)
    elif isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy.setup_environment()


def destroy_process_group() -> None:
    if distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()


def run_on_rank_zero(trainer: Trainer, function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and broadcast its result or UserError to every rank."""
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = function()
        except UserError as error:
            outcome = error
    outcome = trainer.strategy.broadcast(outcome)
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def all_gather_items(trainer: Trainer, local_items: list[T]) -> list[T]:
    """Every rank's items, in the order of the ranks."""
    if trainer.world_size == 1:
        return local_items
    items_by_rank: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(items_by_rank, local_items)
    return [item for items in items_by_rank for item in items]
