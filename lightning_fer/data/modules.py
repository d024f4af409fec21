"""The LightningDataModules. They differ only in which inputs make an example."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torchvision.transforms.v2 import Transform

from lightning_fer.data.augmentation import Augmentation, create_batch_transform
from lightning_fer.data.config import DataConfig
from lightning_fer.data.images import DECODE_THREAD_COUNT
from lightning_fer.data.inputs import FEA, INPUTS, get_modalities, resolve_input_names
from lightning_fer.data.loader import (
    Batch,
    Column,
    DeviceBatchLoader,
    can_fit_on_device,
    create_input_column,
    create_tensor_column,
    derive_seed,
    get_inference_batch_size,
)
from lightning_fer.data.mixing import BatchMixer, split_mixing_transforms
from lightning_fer.data.prefetching import ImagePrefetcher
from lightning_fer.data.preparation import PreparedData
from lightning_fer.data.reading import read_samples
from lightning_fer.data.resolver import LAYOUT_OPTIONS, inherit_options
from lightning_fer.data.samples import Samples
from lightning_fer.data.sampling import compute_sampling_weights, is_log
from lightning_fer.errors import UserError
from lightning_fer.runs.model_card import ModelCard, Provenance
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.cuda_graphs import GraphedTransform
from lightning_fer.utils.hyperparameters import save_init_arguments

SCORED_SPLITS = {"fit": "validation", "validate": "validation", "test": "test"}  # by Lightning's stage


class ExpressionData(LightningDataModule):
    """Reads, checks and splits the data. With a trained model, it takes that model's classes, features and split.

    Args:
        batch_size: Examples in one training step, on all devices together.
        num_workers: Threads that decode images, or processes for a set that does not fit on the device.
        allow_leakage: Allow scoring participants that the model was trained on.
        other_study: Treat participant IDs that match training IDs as different participants.
        frames_per_epoch: On logs, an epoch is at most this many frames, spread over participants and clips. Null: all.
        mixing: torchvision's MixUp or CutMix, applied to each training batch. Of several, one is chosen at random.
    """

    inputs: tuple[str, ...] = ()  # for a model of sequences, "fea" becomes "sequence"
    augment: Callable[[Tensor], Tensor] | None = None  # for a batch of training images
    prepared: PreparedData  # after `setup`

    def __init__(
        self,
        batch_size: int = 32,
        num_workers: int = DECODE_THREAD_COUNT,
        allow_leakage: bool = False,
        other_study: bool = False,
        frames_per_epoch: int | None = 8192,
        mixing: Transform | list[Transform] | None = None,
        **source: Any,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise UserError("--data.batch_size must be 1 or more.")
        if frames_per_epoch is not None and frames_per_epoch < 1:
            raise UserError(f"--data.frames_per_epoch must be 1 or more, or null, got {frames_per_epoch}.")
        self.frames_per_epoch = frames_per_epoch
        self.mixing, others = split_mixing_transforms(mixing)
        if others:
            raise UserError(f"--data.mixing takes MixUp and CutMix, got {type(others[0]).__name__}.")
        self.config = save_init_arguments(self)
        self.batch_size, self.num_workers = batch_size, num_workers
        self.allow_leakage, self.other_study = allow_leakage, other_study
        self.source = DataConfig(**source)
        self.seed = torch.initial_seed()
        self._stage = "fit"
        self._card = ModelCard()
        self._kept_columns: Sequence[str] = ()
        self._printed_notes: set[str] = set()
        self._prepared_for: tuple[str, object] | None = None  # the stage, and the card's identity

    @property
    def classes(self) -> list[str]:
        """Class names, by label index."""
        return self.prepared.classes

    @property
    def features(self) -> list[str]:
        return list(self.prepared.samples.features)

    @property
    def provenance(self) -> Provenance:
        return self.prepared.provenance

    @property
    def is_prepared(self) -> bool:
        return self._prepared_for is not None

    @property
    def sampling_weights(self) -> Tensor | None:
        """Each training example's probability, if an epoch is a sample of a log's frames."""
        examples = self.prepared.examples["train"]
        is_sampled = len(examples) > (self.frames_per_epoch or math.inf) and self.prepared.samples.frames
        return compute_sampling_weights(examples.table) if is_sampled and is_log(examples) else None

    def read(self, source: DataConfig) -> Samples:
        """Every row of the data. Override this for a custom format."""
        optional = {FEA.modality} if self._stage == "fit" and self._card.learns_from_fea else set()
        return read_samples(source, get_modalities(self.inputs), self._kept_columns, optional)

    def permit_overlap(self, allow_leakage: bool, other_study: bool) -> None:
        """Add a command's flags to the arguments of the same names."""
        self.allow_leakage |= allow_leakage
        self.other_study |= other_study

    def setup_for_model(
        self, stage: str, card: ModelCard, kept_columns: Sequence[str] = (), config: dict[str, Any] | None = None
    ) -> None:
        """`setup` without a Trainer.

        Args:
            stage: Lightning's name of the stage.
            card: That of the model.
            kept_columns: Further columns of a log to read, for predictions.csv.
            config: The config that this module was built from. Unlike the arguments, it names a transform's class.
        """
        self._card, self._kept_columns, self.config = card, kept_columns, config or self.config
        self.setup(stage)

    def setup(self, stage: str = "fit") -> None:
        self.seed = self.trainer.strategy.broadcast(torch.initial_seed()) if self.trainer else torch.initial_seed()
        self._prepare(stage)

    def train_dataloader(self) -> DeviceBatchLoader:
        self._prepare("fit")
        epoch_counter = count()
        trainer = self.trainer
        loader = self._create_loader("train")
        loader.batch_size = self.batch_size
        loader.batch_transform = BatchMixer(self.mixing, self.inputs) if self.mixing else None
        if self.frames_per_epoch and (weights := self.sampling_weights) is not None:
            loader.sampling_weights, loader.row_count = weights, self.frames_per_epoch
        loader.shuffle_seed = lambda: derive_seed(self.seed, trainer.current_epoch if trainer else next(epoch_counter))
        return loader

    def val_dataloader(self) -> DeviceBatchLoader:
        self._prepare("fit" if self._stage == "fit" else "validate")
        return self._create_loader("validation")

    def test_dataloader(self) -> DeviceBatchLoader:
        self._prepare("test")
        return self._create_loader("test")

    def predict_dataloader(self) -> DeviceBatchLoader:
        """Every row, in order. `present` is [B, inputs], and says which inputs each has."""
        self._prepare("predict")
        return self._create_loader("predict")

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch  # the loader creates it on the device

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]

    def _prepare(self, stage: str) -> None:
        """Each loader calls this again, because a Trainer restores the model from `ckpt_path` after `setup`."""
        self._stage = stage
        card = self._card = getattr(self._model, "card", self._card)
        if self._prepared_for == (stage, card.identity):
            return
        self._prepared_for = None
        self.inputs = resolve_input_names(type(self).inputs, card.inputs)
        source = inherit_options(self.source, card, ("features", "crop") if stage == "fit" else LAYOUT_OPTIONS)
        samples = self.read(source)
        if samples.form != "emohevrdb":  # here, so that it also applies to an overridden `read`
            samples = replace(samples, crop=source.crop)
        if stage == "fit":
            self.prepared = PreparedData.prepare_training(samples, source, self.inputs, card)
        elif stage == "predict":
            self.prepared = PreparedData.prepare_prediction(samples, source, self.inputs, card)
        else:
            self.prepared = PreparedData.prepare_scoring(samples, source, self.inputs, card, SCORED_SPLITS[stage])
        if stage != "predict":
            self.prepared.check_leakage(source.root, card, self.allow_leakage, self.other_study)
        notes = self.prepared.samples.notes
        rank_zero_only(print_lines)(*(note for note in notes if note not in self._printed_notes))
        self._printed_notes.update(notes)
        self._prepared_for = stage, card.identity

    @property
    def _model(self) -> Any:
        return self.trainer.lightning_module if self.trainer else None

    def _create_loader(self, split: str) -> DeviceBatchLoader:
        examples = self.prepared.examples[split]
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        # A fusion looks up the features of its `cached_inputs` by `row`, so those inputs are not loaded.
        input_names = [name for name in self.inputs if name not in getattr(self._model, "cached_inputs", ())]
        columns: dict[str, Column] = {}
        prefetched, transforms = {}, {}
        is_reused = self._stage == "fit"
        for name in input_names:
            model_input = INPUTS[name]
            if model_input.is_image and is_reused and not can_fit_on_device(len(examples), device):
                prefetched[name] = ImagePrefetcher(examples, model_input, device, self.num_workers)
            else:
                columns[name] = create_input_column(examples, model_input, device, is_reused, self.num_workers)
            if self.augment and model_input.is_image and split == "train":
                is_graphed = device.type == "cuda" and self._captures_augmentation
                transforms[name] = GraphedTransform(self.augment) if is_graphed else self.augment
        if split == "predict":
            columns["present"] = create_tensor_column(examples.present(), device)
        else:
            columns["label"] = create_tensor_column(examples.get_targets(self.classes), device)
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        batch_size = get_inference_batch_size(input_names, device)
        return DeviceBatchLoader(
            columns, len(examples), batch_size, device, None, prefetched, transforms, rank, world_size
        )

    @property
    def _captures_augmentation(self) -> bool:
        """Other transforms may draw random numbers on the host."""
        return getattr(self._model, "cuda_graphs", False) and type(self.augment) is Augmentation


class FeaData(ExpressionData):
    """Each FEA vector is an example."""

    inputs = ("fea",)


class SequenceData(ExpressionData):
    """Each second of FEA vectors that ends in a labeled one is an example."""

    inputs = ("sequence",)


class ImageData(ExpressionData):
    """Each image is an example.

    Args:
        augmentation: The paper's training augmentation, or torchvision v2 transforms, applied to each uint8 image
            separately. An empty list disables it. MixUp and CutMix among them count as `mixing`.
    """

    inputs: tuple[str, ...] = ("image",)

    def __init__(
        self,
        augmentation: Augmentation | Transform | list[Transform] | None = Augmentation(),  # noqa: B008
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(augmentation, Augmentation):
            mixing, augmentation = split_mixing_transforms(augmentation)
            self.mixing += mixing
        self.augment = create_batch_transform(augmentation)


class PairedData(ImageData):
    """Each image is an example, with the FEA vector that has its id."""

    inputs = ("image", "fea")


class AllViewsData(ImageData):
    """Each reenactment is an example: both of its images and its FEA vector."""

    inputs = ("central", "side", "fea")


def get_data_class(inputs: tuple[str, ...]) -> type[ExpressionData]:
    data_classes = (FeaData, ImageData, PairedData, AllViewsData)
    return next((cls for cls in data_classes if resolve_input_names(cls.inputs, inputs) == inputs), ExpressionData)
