"""A fusion head on two trained models."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_fer.data.augmentation import Augmentation
from lightning_fer.data.inputs import FEA, IMAGE, INPUTS, resolve_input_names
from lightning_fer.data.loader import Batch, get_inference_batch_size
from lightning_fer.data.modules import ExpressionData
from lightning_fer.errors import UserError
from lightning_fer.networks.fusion import Fusion, Head, Sizes
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.training import checks
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.fusion_parts import (
    create_part_card,
    create_part_network,
    extract_part,
    list_trainable_parameters,
    rebuild_part,
    runs_user_code,
)
from lightning_fer.training.fusion_tables import FusionTables, fit_head_on_validation, load_image_features
from lightning_fer.training.loading import load_model
from lightning_fer.training.plateau import PlateauClassifier
from lightning_fer.utils.devices import enable_autocast, enforce_fp32, get_autocast_dtype
from lightning_fer.utils.hyperparameters import unwrap_factory


class FusionModel(PlateauClassifier):
    """Joins a trained image model and a trained FEA model, which by default stay frozen.

    Args:
        head: How to join them: a subclass of Head.
        image_ckpt: The image model's run or checkpoint.
        fea_ckpt: The run or checkpoint of the FEA model, of single frames or of sequences.
        draws: Augmented versions of each training image, whose features are computed once.
        live: Augment and run the backbone in every step, in place of those versions.
        cache: The directory for those features. By default ~/.cache/lightning-fer.
        feature_device: The device that computes them, as in cuda for a head on the CPU. By default the Trainer's.
        parts_lr_scale: Above 0, both models are fine-tuned end to end, at this fraction of the learning rate.
        input_dropout: The probability that a training example lacks one input. The fusion then survives a lost one.
    """

    network: Fusion
    has_constant_buffers = True
    runtime_options = (*Classifier.runtime_options, "image_ckpt", "fea_ckpt", "cache", "feature_device")

    def __init__(
        self,
        head: Callable[[Sizes], Head],
        image_ckpt: str | None = None,
        fea_ckpt: str | None = None,
        draws: int = 8,
        live: bool = False,
        cache: str | None = None,
        feature_device: str | None = None,
        parts_lr_scale: float = 0.0,
        input_dropout: float = 0.0,
        **options: Any,
    ) -> None:
        head = unwrap_factory(head)
        head_class: Any = getattr(head, "func", head)  # of a function, it is known only once the head is built
        recipe = getattr(head_class, "recipe", {})
        options.update(recipe | options)
        super().__init__(**options)
        checks.check_positive(draws=draws)
        checks.check_non_negative(parts_lr_scale=parts_lr_scale)
        checks.check_fractions(input_dropout=input_dropout)
        self.parts_lr_scale, self.input_dropout = parts_lr_scale, input_dropout
        self.trains_backbone = parts_lr_scale > 0
        live = live or self.trains_backbone
        if feature_device and (live or not re.fullmatch(r"cpu|mps|cuda(:\d+)?", feature_device)):
            raise UserError(
                "--model.feature_device must be cpu, cuda, cuda:N or mps, without --model.live or "
                f"--model.parts_lr_scale, got {feature_device}."
            )
        self.create_head, self._set_options = head, set(options)
        self.draws, self.live, self.cache, self.feature_device = draws, live, cache, feature_device
        self.has_trainable_head = True
        self._tables = FusionTables()
        self.parts: dict[str, Classifier] = {}
        for name, run in {IMAGE.part: image_ckpt, FEA.part: fea_ckpt}.items():
            if run is not None:
                self._add_part(name, Checkpoint.read(run))
            elif self.initial_checkpoint and name in self.initial_checkpoint.card.parts:
                self._add_part(name, extract_part(self.initial_checkpoint, name))
                self.update_card(bypasses_part_forward=self.initial_checkpoint.card.bypasses_part_forward)
        self._set_inputs(getattr(head_class, "inputs", Head.inputs))

    # Building and restoring

    def create_network(self, card: ModelCard) -> Fusion:
        if len(self.parts) < 2:
            raise UserError(
                "A fusion needs two trained models. Pass --model.image_ckpt RUN and --model.fea_ckpt RUN, "
                "or let `reproduce` train all three."
            )
        widths = {name: getattr(part.network, "width", 0) for name, part in self.parts.items()}
        head = self.create_head(Sizes(len(card.classes), **widths))
        self._adapt_to_head(head)
        networks = {
            name: create_part_network(name, part, head, card.bypasses_part_forward) for name, part in self.parts.items()
        }
        unfrozen = [list_trainable_parameters(part) for part in networks.values() if self.trains_backbone]
        fusion = Fusion(networks, {name: INPUTS[name].part for name in self.inputs}, head)
        for parameter in chain.from_iterable(unfrozen):
            parameter.requires_grad_(True)
        fusion.trains_parts = self.trains_backbone
        return fusion

    def configure_model(self, data: Any = None) -> None:
        """Without parts it waits for those of the Trainer's `ckpt_path`, and else fails at its first use."""
        if len(self.parts) == 2 or data is not None:
            super().configure_model(data)

    def restore(self, card: ModelCard, weights: Mapping[str, Tensor] | None = None, strict: bool = True) -> None:
        for name in card.parts.keys() - self.parts.keys():
            self.parts[name] = rebuild_part(card, name)
        super().restore(card, weights, strict)
        self._describe_head(self.network.head)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("frozen_weights_in_best"):
            if len(self.parts) < 2:
                raise UserError("This last.ckpt holds only the head. Give image_ckpt and fea_ckpt again.")
            checkpoint["state_dict"] = self.state_dict() | checkpoint["state_dict"]
        super().on_load_checkpoint(checkpoint)

    def get_learned_weights(self) -> dict[str, Tensor]:
        if self.trains_backbone:
            return super().get_learned_weights()
        part_prefixes = tuple(f"network.{name}." for name in self.parts)
        weights = self.network.head.state_dict(prefix="network.head.")
        if any(name not in ("network", "metrics", "ablation_accuracies") for name, _ in self.named_children()):
            weights = super().get_learned_weights()  # slower, but a subclass has added modules
        weights |= {name: value.detach() for name, value in self.named_parameters(recurse=False) if value.numel()}
        return {key: value for key, value in weights.items() if not key.startswith(part_prefixes)}

    def _add_part(self, name: str, checkpoint: Checkpoint) -> None:
        part, card = load_model(checkpoint), self.card
        if [INPUTS[input_name].part for input_name in part.inputs] != [name]:
            raise UserError(f"--model.{name}_ckpt: {checkpoint.path} is not a model of {name} inputs alone. Give one.")
        if card.classes and part.classes != card.classes:
            raise UserError(
                f"The {INPUTS[name].title} model has the classes {', '.join(part.classes)}, but the rest of the fusion "
                f"{', '.join(card.classes)}. Train both on the same classes."
            )
        self.parts[name] = part
        self.update_card(
            classes=part.classes,
            features=card.features if INPUTS[name].is_image else part.card.features,
            parts=card.parts | {name: create_part_card(part.card)},
            provenance=card.provenance.inherit(part.card.provenance),
        )

    def _set_inputs(self, head_inputs: tuple[str, ...]) -> None:
        self.inputs = resolve_input_names(head_inputs, [name for part in self.parts.values() for name in part.inputs])
        self.update_card(inputs=list(self.inputs))

    def _adapt_to_head(self, head: Head) -> None:
        self._describe_head(head)
        for name in head.recipe.keys() - self._set_options:
            setattr(self, name, head.recipe[name])
        self.default_lr = head.recipe.get("lr", self.default_lr)
        self.ablation_accuracies: Any = nn.ModuleList(MeanMetric() for _ in self.inputs).to(self.device)
        self.has_trainable_head = self.trains_backbone or any(value.requires_grad for value in head.parameters())
        if not self.has_trainable_head:
            has_loss_options = self._loss_modules or self.label_smoothing or self.class_weighting != "balanced"
            if self.optimizer or self.lr_scheduler or self.input_dropout or has_loss_options:
                raise UserError(
                    f"{type(head).__name__} has nothing to train. Leave out its optimizer, scheduler, loss options "
                    "and input dropout, or fine-tune its parts with --model.parts_lr_scale."
                )
            # Without a parameter DDP would raise, and without a step ModelCheckpoint would not save.
            # The name is a key of stored checkpoints.
            self.idle, self.epoch_limit = nn.Parameter(torch.zeros(0, device=self.device)), 1

    def _describe_head(self, head: Head) -> None:
        self._set_inputs(head.inputs)
        parameters = inspect.signature(self.forward).parameters.values()
        takes_mask = any(value.name == "present" or value.kind is value.VAR_KEYWORD for value in parameters)
        provenance = replace(self.card.provenance, fitted_on_validation=head.fitted_on_validation)
        if self.input_dropout and not takes_mask:
            raise UserError(
                f"--model.input_dropout needs a `present` argument in the forward of {type(self).__name__}."
            )
        tolerates_missing = takes_mask and (head.tolerates_missing or self.input_dropout > 0)
        self.update_card(provenance=provenance, tolerates_missing=tolerates_missing)
        has_extensions = head.fitted_on_validation or self.trains_backbone or self.input_dropout > 0
        self.beyond_paper = has_extensions or any(part.beyond_paper for part in self.parts.values())

    # From inputs to logits

    def forward(self, *inputs: Tensor, present: Tensor | None = None, **named: Tensor) -> Tensor:
        """[B, classes] logits. `present` is [B, inputs], for a head that tolerates missing inputs."""
        self._build()
        return self.network(*inputs, *(named[name] for name in self.inputs[len(inputs) :]), present=present)

    def compute_logits(self, batch: Batch) -> Tensor:
        """Equal to `forward`, but from cached features, and without the backbone for a missing image."""
        kept = self._sample_kept_inputs(len(batch["label"])) if self.training and self.input_dropout else None
        if self.has_custom_forward:
            present = batch.get("present") if kept is None else kept
            mask = {"present": present} if present is not None and self.card.tolerates_missing else {}
            return self(*(batch[name] for name in self.inputs), **mask)
        self._build()
        encoded = batch["encoded"] if "encoded" in batch else self._encode(batch)
        if kept is not None:
            encoded = [x * is_kept for x, is_kept in zip(encoded, kept.split(1, 1), strict=True)]
        return self.network.head(*encoded)

    def _sample_kept_inputs(self, count: int) -> Tensor:
        """[count, inputs]: a mask in which each example lacks at most one input."""
        dropped = torch.randint(len(self.inputs), (count, 1), device=self.device)
        is_complete = torch.rand(count, 1, device=self.device) >= self.input_dropout
        return is_complete | (dropped != torch.arange(len(self.inputs), device=self.device))

    @property
    def cached_inputs(self) -> tuple[str, ...]:
        """Those that batches need not have, because the head reads them from tables."""
        stage, data = self.trainer.state.fn, self.datamodule
        needs_inputs = self.has_custom_forward or self.trains_backbone or data is None or data.mixing
        if needs_inputs or stage == "predict" or not (stage == "fit" or self.cache):
            return ()
        return tuple(name for name in self.inputs if not (self.live and INPUTS[name].is_image))

    def uses_feature_cache(self, data: ExpressionData) -> bool:
        """Whether all its image features come from files. No key could describe what a user's code computes."""
        has_custom_code = self.has_custom_forward or runs_user_code(self.network.get_submodule(IMAGE.part))
        return not (self.live or has_custom_code or data.mixing) and isinstance(data.augment, Augmentation | None)

    def cache_features(self, trainer: Trainer, data: ExpressionData) -> None:
        """Fill the feature cache for the splits that `data` has been set up with."""
        for split in data.prepared.examples:
            for name in self.inputs:
                if INPUTS[name].is_image and (split != "train" or self.has_trainable_head):
                    load_image_features(self, trainer, data, split, name)

    def _encode(self, batch: Batch) -> list[Tensor]:
        """What the head reads of each input."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.trains_backbone):
            return [
                self._run_part(name, batch) if name in batch else self._tables.look_up(self, name, batch["row"])
                for name in self.inputs
            ]

    def _run_part(self, name: str, batch: Batch) -> Tensor:
        """A missing input is masked to zeros."""
        values, device = batch[name], batch[name].device
        if "present" in batch and not (present := batch["present"][:, self.inputs.index(name)]).all():
            encoded = self._run_part(name, {name: values[present] if present.any() else values[:1]})
            return encoded.new_zeros(len(values), encoded.shape[1]).index_put_((present,), encoded[: present.sum()])
        if not INPUTS[name].is_image:
            return self.network.encode(name, values)
        if self.training and self.trains_backbone:  # in the Trainer's precision
            return self.network.encode(name, values)
        with enable_autocast(device, get_autocast_dtype(device.type) if self.training else None):
            return torch.cat(
                [self.network.encode(name, chunk) for chunk in values.split(get_inference_batch_size([name], device))]
            )

    # Training and scoring

    def setup(self, stage: str) -> None:
        self.configure_model()  # a head without parameters limits the epochs
        super().setup(stage)

    def create_parameter_groups(self) -> list[dict[str, Any]]:
        (group,) = super().create_parameter_groups()
        part_parameters = {value for name in self.parts for value in self.network.get_submodule(name).parameters()}
        head = [parameter for parameter in group["params"] if parameter not in part_parameters]
        parts = [parameter for parameter in group["params"] if parameter in part_parameters]
        groups: list[dict[str, Any]] = [{"params": head}, {"params": parts, "scale": self.parts_lr_scale}]
        return [group for group in groups if group["params"]]

    def configure_optimizers(self) -> Any:
        self._build()
        return super().configure_optimizers() if self.has_trainable_head else torch.optim.SGD([self.idle], lr=0)

    def on_train_start(self) -> None:
        for name in () if self.trains_backbone else self.parts:
            if any(parameter.requires_grad for parameter in self.network.get_submodule(name).parameters()):
                raise UserError(
                    f"The {name} model inside this fusion has trainable parameters, which would not learn. "
                    "To fine-tune the parts, set --model.parts_lr_scale above 0."
                )
        super().on_train_start()
        if self.card.provenance.fitted_on_validation:
            fit_head_on_validation(self)
        for name in self.cached_inputs if self.has_trainable_head else ():
            self._tables.get_table(self, "train", name)
            self._tables.get_table(self, "validation", name)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = super().training_step(batch, batch_idx) if self.has_trainable_head else self.idle.sum()
        if self.trains_backbone and self.trainer.world_size > 1:  # DDP expects gradients for layers that the head skips
            loss = loss + 0 * sum(parameter.sum() for parameter in self.parameters() if parameter.requires_grad)
        return loss

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        for accuracy in self.ablation_accuracies:
            accuracy.reset()

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self._scores_ablations:
            with enforce_fp32(self.device):
                encoded = self._encode(batch)
                for index, accuracy in enumerate(self.ablation_accuracies):
                    masked = [*encoded[:index], torch.zeros_like(encoded[index]), *encoded[index + 1 :]]
                    accuracy.update(self.network.head(*masked).argmax(1) == batch["label"])
            batch = batch | {"encoded": encoded}
        return super().validation_step(batch, batch_idx)

    def compute_epoch_scores(self, prefix: str) -> dict[str, float]:
        scores = super().compute_epoch_scores(prefix)
        for name, accuracy in zip(self.inputs, self.ablation_accuracies, strict=True) if self._scores_ablations else ():
            scores[f"{prefix}_accuracy_without_{name}"] = accuracy.compute().item()
        return scores

    @property
    def _scores_ablations(self) -> bool:
        return self.card.tolerates_missing and not self.has_custom_forward and self.trainer.state.fn != "fit"

    def teardown(self, stage: str) -> None:
        self._tables = FusionTables()
