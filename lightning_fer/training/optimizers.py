"""A user's optimizer and scheduler, in place of the recipe's."""

from collections.abc import Callable
from typing import Any

from lightning import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from lightning_fer.errors import UserError
from lightning_fer.utils.hyperparameters import get_default_arguments


def get_adam_options(trainer: Trainer) -> dict[str, Any]:
    """Keras's eps. Lightning cannot clip the gradients of a fused step."""
    return {"eps": 1e-7, "foreach": True} if trainer.gradient_clip_val else {"eps": 1e-7, "fused": True}


def create_custom_optimizer(
    factory: Callable, groups: list[dict[str, Any]], option: str, lr: float, default_lr: float
) -> Optimizer:
    """It gets `lr`, the value of --model.<option>, unless only the optimizer has been given a learning rate."""
    optimizer = factory(groups)
    optimizer_lr = optimizer.defaults["lr"]
    if optimizer_lr != get_default_arguments(type(optimizer)).get("lr"):
        if lr not in (default_lr, optimizer_lr):
            raise UserError(
                f"The learning rate is given twice: --model.{option} {lr}, and {optimizer_lr} in the optimizer. "
                "Keep one."
            )
        lr = optimizer_lr
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("scale", 1)
    return optimizer


def pack_optimizer_config(optimizer: Optimizer, scheduler: Any, monitor: str, each_step: bool = False) -> Any:
    """As `configure_optimizers` returns them. It is not strict, because there may be no validation set."""
    interval = "step" if each_step or isinstance(scheduler, CyclicLR | OneCycleLR) else "epoch"
    config = {"scheduler": scheduler, "interval": interval, "monitor": monitor, "strict": False}
    return {"optimizer": optimizer, "lr_scheduler": config}
