"""The model of activations that can be calibrated to a participant."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_fer.data.loader import Batch
from lightning_fer.data.samples import Samples
from lightning_fer.errors import UserError
from lightning_fer.networks.personal import Personal
from lightning_fer.runs.model_card import ModelCard, Provenance
from lightning_fer.schema import FEA_NAMES
from lightning_fer.training import checks
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.plateau import PlateauClassifier


class PersonalModel(PlateauClassifier):
    """Two small networks on features of any range: a generic one, and one for a calibrated participant.

    Args:
        hidden: The width of their hidden layer.
        dropout: The dropout probability after the hidden layer.
        noise: The scale of the noise added to the standardized features in training.
        label_smoothing: The fraction of each label that is distributed over all classes.
    """

    inputs = ("fea",)
    network: Personal
    beyond_paper = has_constant_buffers = True

    def __init__(
        self, hidden: int = 256, dropout: float = 0.3, noise: float = 0.5, label_smoothing: float = 0.1, **options: Any
    ) -> None:
        super().__init__(**options)
        checks.check_positive(hidden=hidden)
        checks.check_non_negative(noise=noise)
        checks.check_fractions(dropout=dropout, label_smoothing=label_smoothing)
        if self.has_custom_forward:  # its second loss and its calibration read the network's inner layers
            raise UserError(f"{type(self).__name__} cannot override PersonalModel's forward. Subclass FeaModel.")
        self.hidden, self.dropout, self.noise, self.label_smoothing = hidden, dropout, noise, label_smoothing

    def create_network(self, card: ModelCard) -> nn.Module:
        return Personal(len(card.features), len(card.classes), self.hidden, self.dropout, self.noise)

    def on_train_start(self) -> None:
        if self.datamodule is None:
            raise UserError("PersonalModel needs the participant ID of each training row. Train it with a FeaData.")
        # The statistics are computed on the CPU, where sums are identical on every rank.
        examples = self.datamodule.prepared.examples["train"]
        network = Personal(len(self.card.features), len(self.classes), 1, 0, 0)
        fea = torch.from_numpy(examples.fea)
        labels = torch.from_numpy(examples.get_targets(self.classes))
        participants = torch.from_numpy(pd.factorize(examples.table["participant"])[0])
        # The lower bound keeps a constant Quest Pro feature from being amplified. Other features may have any scale.
        network.describe(fea, labels, participants, 0.01 if set(self.card.features) <= set(FEA_NAMES) else 0)
        example_counts = torch.full((len(self.classes),), 100)
        calibrations = [
            network.compute_calibration(fea[participants == index], labels[participants == index], example_counts)
            for index in participants.unique()
        ]
        self._participants = participants.to(self.device)
        self._offsets = torch.stack([calibration["offset"] for calibration in calibrations]).to(self.device)
        self._scales = torch.stack([calibration["scale"] for calibration in calibrations]).to(self.device)
        self.network.load_state_dict(dict(network.named_buffers()), strict=False)
        super().on_train_start()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        participants = self._participants[batch["row"]]
        features = self.network.normalize_features(batch[self.inputs[0]])
        logits = self.network.forward_calibrated(features, self._offsets[participants], self._scales[participants])
        return super().training_step(batch, batch_idx) + self.compute_loss(logits.float(), batch)


def calibrate_model(model: Classifier, samples: Samples) -> Classifier:
    """Return a copy calibrated on one participant's tracked rows. Each needs an `example` and a known class."""
    model = copy.deepcopy(model)
    device = find_personal_network(model).centre.device
    labels = pd.Index(model.classes).get_indexer(samples.table["label"])
    counts = np.bincount(labels[~samples.table["example"].duplicated()], minlength=len(model.classes))
    tensors = [torch.from_numpy(array).to(device) for array in (samples.fea, labels, counts)]
    for network in model.modules():  # an ensemble has several
        if isinstance(network, Personal):
            network.load_state_dict(network.compute_calibration(*tensors), strict=False)
    fingerprints = samples.fingerprints
    record = replace(fingerprints.create_record(set(fingerprints.participants)), is_calibration=True)
    provenance = model.card.provenance.inherit(Provenance((record,), synthetic=samples.origin == "synthetic"))
    model.update_card(
        provenance=replace(provenance, calibrated_participant=str(samples.table["participant"].iloc[0])),
        history=replace(model.card.history, weights_epoch=None),  # its scores are those of the uncalibrated model
    )
    return model


def find_personal_network(model: Classifier) -> Personal:
    for module in model.modules():
        if isinstance(module, Personal):
            return module
    raise UserError(f"{model.card.name} cannot be calibrated. Train a model that can, with --config fea_plus.")
