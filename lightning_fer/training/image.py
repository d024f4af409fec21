"""The image model, which unfreezes its backbone phase by phase within one `fit`."""

import math
from collections import Counter
from contextlib import nullcontext
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_fer.callbacks.unfreezing import GradualUnfreezing, get_phase
from lightning_fer.data.loader import Batch
from lightning_fer.errors import UserError
from lightning_fer.keras_import.imagenet import load_imagenet_weights
from lightning_fer.networks.image import ImageClassifier
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.schema import IMAGE_SIZE
from lightning_fer.training import checks
from lightning_fer.training.backbones import check_backbone, create_backbone
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.fea_distillation import compute_distillation_loss, compute_soft_labels
from lightning_fer.training.fea_regression import FeaRegression, LogitsWithFeatures
from lightning_fer.training.graphed_network import GraphedNetwork
from lightning_fer.training.optimizers import create_custom_optimizer, get_adam_options, pack_optimizer_config
from lightning_fer.utils.console import print_lines

_MIN_STEPS_TO_COMPILE = 2000  # compiling a graph takes about a minute
_MAX_FROZEN_OUTPUT_BYTES = 2**30
_DEFAULT_TRAIN_FROM = ("classifier", "blocks.6", "blocks.5", "blocks.2", "all", "all")
_DEFAULT_RATES = (1e-3, 1e-3, 1e-3, 1e-4, 1e-5, 1e-6)


class _PhaseScheduler(LambdaLR):
    """The recipe's per-phase learning rate schedule."""


class ImageModel(Classifier):
    """A pretrained timm backbone under a new linear layer.

    Args:
        backbone: The name of a timm model.
        pretrained: Start from its ImageNet weights.
        weights: A local file of those weights, instead of the download. For tf_efficientnet_b0, also Keras's .h5 file.
        train_from: For each phase, the first trainable layer: classifier, a timm layer name, or all.
        epochs: For each phase, the epoch count. With fewer than six entries, the recipe's first phases run.
        rates: For each phase, its learning rate.
        backbone_lr_scale: The backbone's learning rate, as a fraction of the phase's.
        dropout: The dropout probability before the last layer.
        stochastic_depth: The probability of skipping the deepest block.
        image_size: The size to which the 224 px images are resized for the backbone.
        learn_batchnorm: Train the BatchNorm layers of the unfrozen blocks.
        cosine: In each phase, warm up the learning rate for one epoch, with cosine decay to zero.
        weight_decay: AdamW's weight decay. Biases and normalization layers are excluded.
        label_smoothing: The fraction of each label that is distributed over all classes.
        fea_loss_weight: The weight of an auxiliary loss that regresses each training image's FEAs, where it has them.
        fea_distillation: The fraction of each label that is replaced by the prediction of a classifier of those FEAs.
        mirror_inference: At inference, average the features of each image and of its mirror image.
        head_init_scale: Scales the initial weights of the new output layers. Large ones distort pretrained features.
        compile: Run the long phases through torch.compile, in place of the network's CUDA graphs.
        cuda_graphs: On CUDA, replay the augmentation and the forward and backward passes from graphs.
    """

    inputs = ("image",)
    trains_backbone = has_constant_buffers = True
    runtime_options = (*Classifier.runtime_options, "weights", "compile", "cuda_graphs")

    def __init__(
        self,
        backbone: str = "efficientnet_b0.ra_in1k",
        pretrained: bool = True,
        weights: str | None = None,
        train_from: tuple[str, ...] = _DEFAULT_TRAIN_FROM,
        epochs: tuple[int, ...] = (20, 20, 20, 20, 40, 10),
        rates: tuple[float, ...] = _DEFAULT_RATES,
        backbone_lr_scale: float = 0.3,
        dropout: float = 0.2,
        stochastic_depth: float = 0.2,
        image_size: int = IMAGE_SIZE,
        learn_batchnorm: bool = False,
        cosine: bool = False,
        weight_decay: float = 0.0,
        compile: bool = False,
        label_smoothing: float = 0.0,
        cuda_graphs: bool = True,
        fea_loss_weight: float = 0.0,
        fea_distillation: float = 0.0,
        mirror_inference: bool = False,
        head_init_scale: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if tuple(train_from) == _DEFAULT_TRAIN_FROM:
            train_from = train_from[: len(epochs)]
        if tuple(rates) == _DEFAULT_RATES:
            rates = rates[: len(epochs)]
        if not len(train_from) == len(epochs) == len(rates) or min(epochs, default=-1) < 0 or not sum(epochs):
            raise UserError(
                f"--model.train_from, epochs and rates have {len(train_from)}, {len(epochs)} and {len(rates)} "
                "entries. Give each one entry per phase, with at least one epoch in total."
            )
        checks.check_positive(rates=min(rates), head_init_scale=head_init_scale)
        checks.check_non_negative(
            backbone_lr_scale=backbone_lr_scale, weight_decay=weight_decay, fea_loss_weight=fea_loss_weight
        )
        checks.check_fractions(label_smoothing=label_smoothing, fea_distillation=fea_distillation)
        if not 32 <= image_size <= 1024:
            raise UserError(f"--model.image_size must be from 32 to 1024, got {image_size}.")
        self.backbone, self.pretrained, self.weights = backbone, pretrained, weights
        self._keras_weights_path = Path(weights).expanduser() if weights and weights.endswith(".h5") else None
        check_backbone(backbone, self._keras_weights_path, self.initial_checkpoint)
        self.train_from, self.epochs, self.rates = train_from, epochs, rates
        self.backbone_lr_scale, self.cosine, self.weight_decay = backbone_lr_scale, cosine, weight_decay
        self.dropout, self.stochastic_depth, self.head_init_scale = dropout, stochastic_depth, head_init_scale
        self.image_size, self.learn_batchnorm, self.compiles = image_size, learn_batchnorm, compile
        self.label_smoothing, self.cuda_graphs = label_smoothing, cuda_graphs
        self._graphed_network: GraphedNetwork | None = None  # during `fit`
        self.fea_loss_weight, self.fea_distillation, self.mirror = fea_loss_weight, fea_distillation, mirror_inference
        self._training_features: Tensor | None = None  # of the current step, for the auxiliary loss
        self._soft_labels: Tensor | None = None  # of the training examples, times their class weights
        self.beyond_paper = any(
            (learn_batchnorm, cosine, weight_decay, label_smoothing, fea_loss_weight, fea_distillation, self.mirror)
        )
        self.start_epochs = [0, *accumulate(epochs)]
        self.epoch_limit = self.start_epochs[-1]
        self._compiled_forward: Any = None
        self._compiled_batch_size = 0
        self._frozen_outputs: dict[int, Tensor] = {}  # validation batch index → output of the frozen layers
        self._frozen_outputs_key: tuple[int, int] | None = None  # the phase, and the number of frozen steps
        self._is_compiled = False
        active_rates = {rate for rate, epoch_count in zip(rates, epochs, strict=True) if epoch_count}
        if self.lr_scheduler and (cosine or len(active_rates) > 1):
            raise UserError(
                "--model.lr_scheduler replaces the per-phase learning rates and --model.cosine. "
                "Set --model.cosine false, and give each phase the same rate in --model.rates."
            )

    @property
    def lr(self) -> float:
        """The first phase's learning rate. Setting it, as Lightning's Tuner does, scales those of all phases."""
        return self.rates[get_phase(self.start_epochs, 0) - 1]

    @lr.setter
    def lr(self, rate: float) -> None:
        self.rates = tuple(phase_rate * rate / self.lr for phase_rate in self.rates)

    def create_network(self, card: ModelCard) -> nn.Module:
        is_pretrained = self.pretrained and not self.has_weights
        uses_timm_weights = is_pretrained and not self._keras_weights_path
        backbone = create_backbone(
            self.backbone, uses_timm_weights, self.weights, self.stochastic_depth, self.image_size
        )
        network = ImageClassifier(backbone, len(card.classes), self.dropout, self.image_size, self.mirror)
        if is_pretrained and self._keras_weights_path:
            load_imagenet_weights(network, self._keras_weights_path)
        if self.learn_batchnorm:
            network.synchronize_batchnorm()
        else:
            network.freeze_batchnorm()
        for layer_name in self.train_from:
            network.get_parameters_from(layer_name)  # raises for an unknown layer, before training starts
        network.train_from(self.train_from[get_phase(self.start_epochs, 0) - 1])
        network.classifier.weight.data *= self.head_init_scale
        if self.fea_loss_weight:
            self.fea_regression = FeaRegression(network.width, card.features, self.dropout).to(self.device)
            self.fea_regression.get_parameter("output.1.weight").data *= self.head_init_scale
        if card.features_only:
            del network.classifier
        return network

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), GradualUnfreezing()]

    def create_optimizer(self) -> Optimizer:
        head = list(self.network.classifier.parameters())
        body = max(map(self.network.get_parameters_from, self.train_from), key=len)[: -len(head)]
        network_parameters = set(self.network.parameters())  # those that a subclass adds join the head's group
        head += [parameter for parameter in self.parameters() if parameter not in network_parameters]
        groups: list[dict[str, Any]] = [
            {"params": selected, "scale": scale, "lr": self.lr * scale, "weight_decay": self.weight_decay * has_decay}
            for parameters, scale in ((head, 1.0), (body, self.backbone_lr_scale))
            for has_decay in (True, False)
            if (selected := [parameter for parameter in parameters if (parameter.ndim > 1) == has_decay])
        ]
        if not self.optimizer:
            return AdamW(groups, **get_adam_options(self.trainer))
        if self.weight_decay:
            raise UserError(
                "--model.weight_decay is for the recipe's AdamW. Set it to 0, and give it to the optimizer."
            )
        groups = [{"params": group["params"], "scale": group["scale"]} for group in groups]
        return create_custom_optimizer(self.optimizer, groups, "rates", self.lr, _DEFAULT_RATES[0])

    def configure_optimizers(self) -> Any:
        optimizer = self.create_optimizer()
        if self.lr_scheduler:
            return pack_optimizer_config(optimizer, self.lr_scheduler(optimizer), self.monitor)
        steps_per_epoch = 1
        if self.cosine:
            self.trainer.estimated_stepping_batches  # noqa: B018, which counts the batches
            steps_per_epoch = math.ceil(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches)
        scheduler = _PhaseScheduler(optimizer, lambda step: self._compute_lr((step + 0.5) / steps_per_epoch) / self.lr)
        return pack_optimizer_config(optimizer, scheduler, self.monitor, each_step=self.cosine)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.cuda_graphs and self.device.type == "cuda" and not self.compiles:
            self._graphed_network = GraphedNetwork(self._create_training_network())
        if self.fea_loss_weight or self.fea_distillation:
            self._prepare_fea_targets()
        for config in self.trainer.lr_scheduler_configs:  # a run of format 1 resumes without a scheduler's state
            scheduler = config.scheduler
            if isinstance(scheduler, _PhaseScheduler):
                scheduler.last_epoch = self.global_step if self.cosine else self.current_epoch
                for group, base_lr in zip(scheduler.optimizer.param_groups, scheduler.base_lrs, strict=True):
                    group["lr"] = base_lr * scheduler.lr_lambdas[0](scheduler.last_epoch)

    def on_train_epoch_start(self) -> None:
        epochs_per_graph: Counter[str] = Counter()  # phases with the same trainable layers share a graph
        for layer_name, epoch_count in zip(self.train_from, self.epochs, strict=True):
            epochs_per_graph[layer_name] += epoch_count
        epoch_count = epochs_per_graph[self.train_from[self.phase - 1]]
        has_enough_steps = epoch_count * self.trainer.num_training_batches >= _MIN_STEPS_TO_COMPILE
        self._is_compiled = self.compiles and (has_enough_steps or epoch_count == max(epochs_per_graph.values()))

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        if self._graphed_network and self.training and torch.is_grad_enabled():
            if not self.has_custom_forward:
                return self._split_outputs(self._graphed_network(*inputs, *named.values()))
            self._graphed_network.report_eager(f"{type(self).__name__} has a user-defined forward")
        return super().forward(*inputs, **named)

    def compute_logits(self, batch: Batch) -> Tensor:
        (images,) = (batch[name] for name in self.inputs)
        if self.training and self._is_compiled:
            if self._compiled_forward is None:
                forward = self.forward if self.has_custom_forward else self._create_training_network().forward
                self._compiled_forward = torch.compile(forward, mode="reduce-overhead", dynamic=False)
                self._compiled_batch_size = len(images)
            if len(images) == self._compiled_batch_size:  # a smaller last batch would need another graph
                return self._split_outputs(self._compiled_forward(images).clone())  # a CUDA graph overwrites it
            if self.fea_loss_weight and not self.has_custom_forward:
                return self._split_outputs(self._create_training_network()(images))
        return self._forward_with_cache(images, batch["batch_index"]) if "batch_index" in batch else self(images)

    def compute_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        loss = super().compute_loss(logits, batch)
        if self._soft_labels is None or not self.training:
            return loss
        distillation_loss = compute_distillation_loss(logits, batch, self._soft_labels) * self.get_loss_scale(batch)
        return torch.lerp(loss, distillation_loss, self.fea_distillation)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if not self.fea_loss_weight:
            return super().training_step(batch, batch_idx)
        runs_whole_network = self.has_custom_forward or not (self._graphed_network or self._is_compiled)
        hook = self.network.backbone.register_forward_hook if runs_whole_network else lambda _: nullcontext()
        with hook(lambda _, __, features: setattr(self, "_training_features", features)):
            loss = super().training_step(batch, batch_idx)
        features, self._training_features = self._training_features, None
        # The class weights scale the cross-entropy, so that the two losses keep their ratio.
        weight = self.fea_loss_weight * self.class_weights.mean()
        return loss + weight * self.fea_regression(features, batch) * self.get_loss_scale(batch)

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Only an ExpressionData guarantees the same validation batches in each epoch.
        has_fixed_batches = self.datamodule and self.trainer.state.fn == "fit"
        if has_fixed_batches and type(self.network) is ImageClassifier and not (self.has_custom_forward or self.mirror):
            batch = batch | {"batch_index": batch_idx}
        return super().validation_step(batch, batch_idx)

    def teardown(self, stage: str) -> None:
        self._compiled_forward = self._graphed_network = self._soft_labels = None
        self._is_compiled = False
        self._frozen_outputs = {}

    def __getstate__(self) -> dict[str, Any]:
        """A CUDA graph cannot be copied or pickled."""
        return super().__getstate__() | {"_graphed_network": None}

    def _prepare_fea_targets(self) -> None:
        examples = self.datamodule.prepared.examples["train"] if self.datamodule else None
        if self.fea_loss_weight:
            self.fea_regression.set_targets(examples, self.device)
        if examples is None or not examples.table["has_fea"].any():
            rank_zero_only(print_lines)(
                "No training image has FEAs, so the model learns from the labels alone. "
                "For other features than the Quest Pro's, pass --data.features."
            )
        elif self.fea_distillation:
            labels = torch.from_numpy(examples.get_targets(self.classes))
            soft_labels = compute_soft_labels(examples, labels, self.card.features, len(self.classes))
            self._soft_labels = soft_labels.to(self.device) * self.class_weights[labels.to(self.device), None]

    def _create_training_network(self) -> nn.Module:
        return LogitsWithFeatures(self.network) if self.fea_loss_weight else self.network

    def _split_outputs(self, outputs: Tensor) -> Tensor:
        """Return the logits in an output of the training network, and keep the features that follow them."""
        class_count = len(self.classes)
        if outputs.shape[1] == class_count:
            return outputs
        self._training_features = outputs[:, class_count:]
        return outputs[:, :class_count]

    def _forward_with_cache(self, images: Tensor, batch_index: int) -> Tensor:
        """Compute the logits of a validation batch. The frozen layers' output is cached for the phase."""
        frozen_steps, trainable_steps = self.network.split()
        if self._frozen_outputs_key != (self.phase, len(frozen_steps)):
            self._frozen_outputs_key = (self.phase, len(frozen_steps))
            self._frozen_outputs = {}
        x = self._frozen_outputs.get(batch_index)
        if x is None:
            x = reduce(lambda x, step: step(x), frozen_steps, images)
            if len(frozen_steps) > 1 and x.nbytes * (len(self._frozen_outputs) + 1) <= _MAX_FROZEN_OUTPUT_BYTES:
                self._frozen_outputs[batch_index] = x
        return reduce(lambda x, step: step(x), trainable_steps, x.clone())  # the first step may be in-place

    def _compute_lr(self, epoch: float) -> float:
        index = get_phase(self.start_epochs, epoch) - 1
        if not self.cosine:
            return self.rates[index]
        elapsed = epoch - self.start_epochs[index]
        return self.rates[index] * min(elapsed, 1) * (1 + math.cos(math.pi * elapsed / self.epochs[index])) / 2
