"""The schedule of the FEA models and the fusion heads: Adam, learning rate decay on plateaus, and early stopping."""

from typing import Any, Literal

from lightning import Callback
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_fer.callbacks.history import HistoryEarlyStopping
from lightning_fer.errors import UserError
from lightning_fer.runs.history import Mode
from lightning_fer.training import checks, metrics
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.optimizers import create_custom_optimizer, get_adam_options, pack_optimizer_config

_DEFAULT_LR = 1e-3


class PlateauClassifier(Classifier):
    """A model that trains until it stops improving.

    Args:
        lr: The initial learning rate, of any optimizer.
        monitor: The logged score for learning rate decay and early stopping. It does not select the best epoch.
        mode: Whether the monitor is minimized or maximized. By default, what its metric declares.
        plateau: Epochs without improvement after which the learning rate falls to a fifth.
        patience: Epochs without improvement after which training stops. Null: never.
    """

    plateau_factor = 0.2
    default_lr = _DEFAULT_LR

    def __init__(
        self,
        lr: float = _DEFAULT_LR,
        monitor: str = "val_loss",
        plateau: int = 8,
        patience: int | None = 20,
        mode: Literal["min", "max"] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        checks.check_positive(lr=lr, plateau=plateau, patience=patience)
        self.lr, self.plateau, self.patience = lr, plateau, patience
        self.monitor, self._mode = monitor, mode

    @property
    def monitor_mode(self) -> Mode:
        if mode := self._mode or metrics.infer_mode(self.metrics, self.monitor):
            return mode
        raise UserError(
            f"--model.monitor is {self.monitor}, which is none of the model's metrics with a known direction "
            f"({', '.join(metrics.list_score_names(self.metrics, self.classes))}). "
            "Choose one of those, or for a score that you log yourself, set --model.mode to min or max."
        )

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), HistoryEarlyStopping()]

    def create_parameter_groups(self) -> list[dict[str, Any]]:
        """A group's `scale` is its learning rate as a fraction of `lr`."""
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def create_optimizer(self) -> Optimizer:
        groups = self.create_parameter_groups()
        if self.optimizer:
            return create_custom_optimizer(self.optimizer, groups, "lr", self.lr, self.default_lr)
        groups = [group | {"lr": self.lr * group.get("scale", 1)} for group in groups]
        return Adam(groups, self.lr, **get_adam_options(self.trainer))

    def configure_optimizers(self) -> Any:
        optimizer = self.create_optimizer()
        if self.lr_scheduler:
            return pack_optimizer_config(optimizer, self.lr_scheduler(optimizer), self.monitor)
        # Keras's rule. By default, torch waits an epoch longer, and for a relative improvement.
        mode, factor = self.monitor_mode, self.plateau_factor
        scheduler = ReduceLROnPlateau(optimizer, mode, factor, self.plateau - 1, 1e-4, "abs", min_lr=1e-6)
        return pack_optimizer_config(optimizer, scheduler, self.monitor)
