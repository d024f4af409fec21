"""The base of all models: building the network, the weighted loss, the logged scores, and the checkpoint's card."""

import copy
import multiprocessing
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import MetricCollection

from lightning_fer.callbacks.history import HistoryCallback
from lightning_fer.callbacks.seeding import EpochSeeding, draw_seed, use_seed
from lightning_fer.data.inputs import IMAGE, find_usable_examples
from lightning_fer.data.loader import Batch
from lightning_fer.data.modules import ExpressionData, get_data_class
from lightning_fer.internals.torch_private import disable_buffer_broadcast
from lightning_fer.runs.checkpoint import CARD_KEY, Checkpoint, create_card_entry, read_card
from lightning_fer.runs.history import TrainingHistory
from lightning_fer.runs.migrations import migrate_training_state
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.runs.settings import strip_runtime_options
from lightning_fer.schema import EMOTIONS, FEA_NAMES
from lightning_fer.training import checks, metrics
from lightning_fer.training.finetuning import TRAINING_ONLY_PREFIX, load_initial_weights
from lightning_fer.training.loading import load_model
from lightning_fer.training.losses import compute_loss_sum, prepare_loss_module
from lightning_fer.training.training_set import compute_class_weights
from lightning_fer.utils.devices import enforce_fp32
from lightning_fer.utils.hyperparameters import as_hyperparameters, get_class_path, save_init_arguments, unwrap_factory
from lightning_fer.utils.text import normalize_class_name


class Classifier(LightningModule):
    """A model of facial expressions.

    Args:
        init_from: A run or checkpoint of the same architecture to fine-tune. Its classes may differ.
        optimizer: Replaces the recipe's Adam.
        lr_scheduler: Replaces the recipe's schedule. It steps once an epoch.
        classes: By default those of the data. For a DataLoader of your own, the seven expressions.
        features: By default those of the data. For a DataLoader of your own, the Quest Pro's 63.
        loss: Replaces the cross-entropy, as FocalLoss does. It is called with logits and labels.
        class_weights: balanced for equal class shares, validation for that set's, null for none, or weights by name.
        label_smoothing: The fraction of each label that is distributed over all classes.
        selection_metric: The validation score that selects the best epoch. By default the recipe's.
    """

    inputs: tuple[str, ...] = ()  # the keys of a batch that `forward` takes, in its order
    network: Any  # an nn.Module, once `configure_model` has run
    runtime_options: tuple[str, ...] = ("init_from",)  # arguments that a checkpoint does not store
    selection_metric = "val_accuracy"  # selects the best epoch
    monitor = "val_loss"  # the score that a plateau scheduler and early stopping follow
    epoch_limit: int | None = None  # for a model that has its own schedule
    trains_backbone = False  # and so gains from mixed precision
    beyond_paper = False  # reports list such models in a section of their own
    has_constant_buffers = False  # or ones that all ranks change alike
    class_weights_average_one = False  # else they sum to 1
    label_smoothing = 0.0
    phase = 1

    def __init__(
        self,
        init_from: str | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        classes: list[str] | None = None,
        features: list[str] | None = None,
        loss: nn.Module | None = None,
        class_weights: Literal["balanced", "validation"] | dict[str | int, float] | None = "balanced",
        label_smoothing: float | None = None,
        selection_metric: str | None = None,
    ) -> None:
        super().__init__()
        self.label_smoothing = self.label_smoothing if label_smoothing is None else label_smoothing
        checks.check_fractions(label_smoothing=self.label_smoothing)
        self.selection_metric = selection_metric or self.selection_metric
        self.class_weighting = class_weights
        self._loss_modules = [] if loss is None else [prepare_loss_module(loss)]  # a list keeps it out of checkpoints
        self._weight_seed = draw_seed()
        self.optimizer = optimizer and unwrap_factory(optimizer)
        self.lr_scheduler = lr_scheduler and unwrap_factory(lr_scheduler)
        self.card = ModelCard(
            name=type(self).__name__,
            config=strip_runtime_options({"model": save_init_arguments(self)}, self.runtime_options),
            classes=[normalize_class_name(name) for name in classes or ()],
            features=list(features or ()),
            inputs=list(self.inputs),
            history=TrainingHistory(selection_metric=self.selection_metric),
        )
        self.initial_checkpoint = Checkpoint.read(init_from) if init_from else None
        if self.initial_checkpoint:
            ancestor = self.initial_checkpoint.card
            provenance = self.card.provenance.inherit(ancestor.provenance)
            self.update_card(provenance=provenance, features=self.card.features or ancestor.features)
        self.has_weights = self.initial_checkpoint is not None  # from training, or from a checkpoint
        self.scores: dict[str, float] = {}  # the latest logged ones, in double precision
        self._built_for: ModelCard | None = None
        self._training_scores = metrics.TrainingScores()
        self._is_spawned_worker = False

    # Extension points

    def create_network(self, card: ModelCard) -> nn.Module:
        """A network for `card.features` and `card.classes`, from `inputs` to logits."""
        raise NotImplementedError

    def create_metrics(self, classes: list[str]) -> MetricCollection:
        """Each is updated with logits and labels, and logged as val_<name> and test_<name>."""
        return metrics.create_default_metrics(len(classes))

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        """[B, classes] logits. Training, scoring, prediction, export and fusion all call this."""
        if self._built_for is None:
            self.configure_model()
        return self.network(*inputs, *(named[name] for name in self.inputs[len(inputs) :]))

    def compute_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        loss, weights = next(iter(self._loss_modules), None), self.class_weights if self.class_weighting else None
        return compute_loss_sum(logits, batch, loss, weights, self.label_smoothing) * self.get_loss_scale(batch)

    def get_loss_scale(self, batch: Batch) -> float:
        """The recipe divides by the batch size, not by the weights' sum. DDP then averages over the ranks."""
        return self.trainer.world_size / batch["global_size"] if "global_size" in batch else 1 / len(batch["label"])

    # Inference

    @property
    def classes(self) -> list[str]:
        return self.card.classes or list(EMOTIONS)

    @property
    def has_custom_forward(self) -> bool:
        """If so, no shortcut may call `network` directly."""
        return not type(self).forward.__module__.startswith("lightning_fer.")

    def compute_logits(self, batch: Batch) -> Tensor:
        return self(*(batch[name] for name in self.inputs))

    def compute_probabilities(self, batch: Batch) -> Tensor:
        """In fp32, and NaN where the batch's `present` says that an example lacks a required input."""
        with enforce_fp32(self.device):
            probabilities = self.compute_logits(batch).softmax(1)
        if "present" in batch:
            probabilities[~find_usable_examples(batch["present"], self.card.tolerates_missing)] = torch.nan
        return probabilities

    # Building and restoring

    @property
    def datamodule(self) -> ExpressionData | None:
        """The Trainer's, if it is one of ours."""
        try:
            data = getattr(self.trainer, "datamodule", None)
        except RuntimeError:  # there is no Trainer
            return None
        return data if isinstance(data, ExpressionData) else None

    def update_card(self, **changes: Any) -> None:
        self.card = replace(self.card, **changes)

    def get_learned_weights(self) -> dict[str, Tensor]:
        """The part of the state dict that training can change."""
        return {key: value for key, value in super().state_dict().items() if value.numel()}

    def configure_model(self, data: ExpressionData | None = None) -> None:
        """The network's sizes follow from the data, so it is built after `__init__`."""
        data = data or self.datamodule
        if data is not None and data.is_prepared:
            may_change_features = self.initial_checkpoint and self.inputs == (IMAGE.name,)  # no input depends on them
            features = data.features if may_change_features else self.card.features or data.features
            self.update_card(classes=self.card.classes or data.classes, features=features)
            checks.check_data(self, data)
        self._build()

    def _complete_card(self) -> ModelCard:
        return replace(self.card, classes=self.classes, features=self.card.features or list(FEA_NAMES))

    def _build(self) -> None:
        card, previous = self._complete_card(), self._built_for
        if previous and (previous.classes, previous.features) == (card.classes, card.features):
            return
        with use_seed(self._weight_seed):
            self.network = self.create_network(card).train(self.training).to(self.device)
        self.metrics = self.create_metrics(card.classes).to(self.device)
        self._built_for = card
        if self.initial_checkpoint:
            load_initial_weights(self, card, self.initial_checkpoint)

    def restore(self, card: ModelCard, weights: Mapping[str, Tensor] | None = None, strict: bool = True) -> None:
        """Become the model that `card` describes."""
        self.card, self.initial_checkpoint, self.has_weights = card, None, True
        self._build()
        if weights is not None:
            self.load_state_dict(self._add_empty_tensors(weights), strict=strict)

    def _add_empty_tensors(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Also those that only training uses, which a fusion does not store for its parts."""
        state = super().state_dict()
        optional = {key: state[key] for key in state if not state[key].numel() or key.startswith(TRAINING_ONLY_PREFIX)}
        return optional | dict(weights)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._build()
        checkpoint.update(create_card_entry(self._complete_card()))
        checkpoint["hyper_parameters"] = as_hyperparameters(self.card.config["model"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The model keeps the arguments that it was constructed with."""
        card = read_card(checkpoint)
        migrate_training_state(checkpoint, checkpoint[CARD_KEY])
        self.restore(replace(card, config=card.config | {"model": self.card.config["model"]}))
        checkpoint["state_dict"] = self._add_empty_tensors(checkpoint["state_dict"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = None,
        trust: list[str] | None = None,
        strict: bool | None = True,
        **changes: Any,
    ) -> Self:
        """A run directory or checkpoint, in eval mode. Lightning's own method would import what the file names.

        `trust` lists further classes that it may instantiate, and `changes` replace the model's arguments.
        """
        changes.pop("weights_only", None)  # it always is
        model: Any = load_model(Checkpoint.read(checkpoint_path), trust or (), cls, changes, strict is not False)
        return model.to(map_location) if map_location else model

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """After `ddp_spawn` or `ddp_notebook`, this is all that returns to the process that called `fit`."""
        state = super().state_dict(*args, **kwargs)
        return state | create_card_entry(self.card) if self._is_spawned_worker else state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if CARD_KEY in state_dict:
            self.restore(ModelCard.from_dict(state_dict[CARD_KEY]))
        self._build()
        return super().load_state_dict({key: state_dict[key] for key in state_dict if key != CARD_KEY}, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """SWA copies the model before the Trainer has built its network."""
        if self._built_for is None:
            self.configure_model()
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    # Training

    def configure_callbacks(self) -> list[Callback]:
        return [HistoryCallback(), EpochSeeding()]

    def lr_scheduler_step(self, scheduler: LRScheduler, metric: Any) -> None:  # type: ignore[override]
        if not (isinstance(scheduler, ReduceLROnPlateau) and 0 < len(self.card.history.rows) == scheduler.last_epoch):
            super().lr_scheduler_step(scheduler, metric)  # else the history callback has stepped it

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        checks.check_trainer(trainer)
        if isinstance(trainer.strategy, DDPStrategy) and self.has_constant_buffers:
            disable_buffer_broadcast(trainer.strategy)
        if stage != "fit":
            return
        if self.epoch_limit and not 0 <= (trainer.max_epochs or -1) <= self.epoch_limit:
            trainer.fit_loop.max_epochs = self.epoch_limit
        config = {"data": {"class_path": get_class_path(get_data_class(self.inputs))}} | self.card.config
        config["seed_everything"] = trainer.strategy.broadcast(torch.initial_seed())
        provenance = self.card.provenance
        if data := self.datamodule:
            config |= strip_runtime_options({"data": data.config})
            provenance = replace(provenance.inherit(data.provenance), split=data.provenance.split)
        self.update_card(config=config, provenance=provenance, run=replace(self.card.run, finished=False))

    def on_fit_start(self) -> None:
        self.train()  # Lightning would leave a loaded model in eval mode

    def on_train_start(self) -> None:
        self.class_weights = compute_class_weights(self).to(self.device)
        self._loss_modules = [
            loss.to(self.device) if isinstance(loss, nn.Module) else loss for loss in self._loss_modules
        ]
        self.card, self.has_weights = self._complete_card(), True
        mode = checks.check_selection_metric(self)
        self.update_card(
            history=replace(self.card.history, selection_metric=self.selection_metric, selection_mode=mode)
        )
        self._training_scores = metrics.TrainingScores()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if not batch_idx and self.datamodule is None:
            checks.check_batch(self, batch)
        logits = self.compute_logits(batch).float()
        self._training_scores.update(logits, batch)
        return self.compute_loss(logits, batch)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._training_scores.learning_rate = optimizer.param_groups[0]["lr"]

    def on_train_epoch_end(self) -> None:
        self._log_scores(self._training_scores.pop(self.trainer))  # unless a validation has logged them

    def on_fit_end(self) -> None:
        self._is_spawned_worker = self.trainer.world_size > 1 and multiprocessing.parent_process() is not None

    # Scoring

    def on_validation_epoch_start(self) -> None:
        self.metrics.reset()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Returns the logits."""
        with enforce_fp32(self.device):
            logits = self.compute_logits(batch)
        if len(logits):  # a rank's part of a batch can be empty
            self.metrics.update(logits, batch["label"])
        return logits

    def test_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Returns [B, classes] probabilities, and NaN for an example that gets no prediction."""
        return self.compute_probabilities(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores(self._training_scores.pop(self.trainer) | self.compute_epoch_scores("val"))

    def on_test_epoch_end(self) -> None:
        self._log_scores(self.compute_epoch_scores("test"))

    def compute_epoch_scores(self, prefix: str) -> dict[str, float]:
        return metrics.compute_scores(self.metrics, self.classes, prefix, self.trainer)

    def _log_scores(self, scores: dict[str, float]) -> None:
        """They are reduced over all ranks already, so their maximum changes none."""
        if scores:
            self.scores = scores
            self.log_dict(scores, sync_dist=isinstance(self.trainer.strategy, DDPStrategy), reduce_fx="max")
