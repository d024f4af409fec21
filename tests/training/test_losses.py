"""The options of the training loss, batch mixing, the selection of the best epoch, and epochs on logs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_IMAGE, create_log, load_weights, run_cli, run_expecting_error, write_log
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback, Trainer
from scipy.special import log_softmax
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import CutMix, MixUp

from lightning_fer import FeaData, FeaModel, PairedData, Predictor, UserError
from lightning_fer.schema import FEA_NAMES
from lightning_fer.training.losses import FocalLoss

FIT = "fit", "--config", "mlp", "--trainer.max_epochs", 4


class FirstStepRecorder(Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.batch, self.logits = batch, model(batch["fea"]).detach().double().numpy()

    def on_train_batch_end(self, trainer, model, outputs, *_):
        self.loss = outputs["loss"].item()


def run_first_step(mixing=None, **options):
    """On classes of unequal size."""
    log = create_log(3).assign(Label=np.tile(np.repeat(list("abc"), [24, 16, 8]), 3))
    data, recorder = FeaData(root=write_log(log, "log.csv"), mixing=mixing), FirstStepRecorder()
    trainer = Trainer(max_steps=1, callbacks=[recorder], logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(FeaModel(dropout=0, **options), data)
    return recorder


@given(seed=st.integers(0, 999), gamma=st.sampled_from([0, 0.5, 2]))
def test_focal_loss_equals_its_formula_and_has_finite_gradients(seed, gamma):
    rng = np.random.default_rng(seed)
    values, labels = rng.normal(0, rng.choice([1, 50]), (9, 4)), rng.integers(4, size=9)
    logits = torch.tensor(values, dtype=torch.float32, requires_grad=True)
    log_p = log_softmax(values, 1)[range(9), labels]
    losses = FocalLoss(gamma)(logits, torch.from_numpy(labels))
    np.testing.assert_allclose(losses.detach(), -((1 - np.exp(log_p)) ** gamma) * log_p, rtol=1e-4, atol=1e-6)
    assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize(
    ("options", "weights", "gamma"),
    [
        ({}, np.array([1 / 23, 1 / 16, 1 / 8]) / (1 / 23 + 1 / 16 + 1 / 8), 0),
        ({"class_weights": None, "label_smoothing": 0.3}, [1, 1, 1], 0),
        ({"class_weights": {"B": 3}, "loss": nn.CrossEntropyLoss(), "mixing": MixUp(alpha=9.0)}, [1, 3, 1], 0),
        ({"class_weights": {"c": 2}, "loss": FocalLoss(2), "label_smoothing": 0.3}, [1, 1, 2], 2),
    ],
)
def test_training_loss_equals_its_formula(options, weights, gamma):
    step = run_first_step(**options)
    log_p, labels = log_softmax(step.logits, 1), step.batch["label"].numpy()
    smoothing, share = options.get("label_smoothing", 0), np.array(step.batch.get("mixing_weight", 1.0))

    def compute_losses(labels):
        targets = np.eye(3)[labels] * (1 - smoothing) + smoothing / 3
        return -(targets * (1 - np.exp(log_p)) ** gamma * log_p).sum(1) * np.array(weights)[labels]

    expected = share * compute_losses(labels) + (1 - share) * compute_losses(np.roll(labels, 1))
    assert step.loss == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.parametrize("uses_datamodule", [True, False])
@pytest.mark.parametrize(
    ("validation_counts", "expected_shares"),
    [([20, 20, 20], [1 / 3] * 3), ([30, 18, 12], [0.5, 0.3, 0.2]), ([59, 1, 0], [0.6, 0.3, 0.1])],
)
def test_validation_class_weights_give_clamped_validation_shares(validation_counts, expected_shares, uses_datamodule):
    training_counts = [36, 18, 6]
    labels = np.repeat([0, 1, 2, 0, 1, 2], training_counts + validation_counts)
    fea = np.random.default_rng(0).uniform(0.1, 1, (120, 63)).astype("float32")
    model = FeaModel(class_weights="validation", classes=list("abc"))
    trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    if uses_datamodule:
        splits = np.repeat(["train", "validation"], 60)
        log = pd.DataFrame(fea, columns=FEA_NAMES).assign(Label=np.array(list("abc"))[labels], Split=splits)
        trainer.fit(model, FeaData(root=write_log(log.assign(Participant=np.repeat(["P1", "P2"], 60)), "log.csv")))
    else:
        examples = [{"fea": values, "label": label} for values, label in zip(fea, labels, strict=True)]
        trainer.fit(model, DataLoader(examples[:60], 8), DataLoader(examples[60:], 8))
    weighted_counts = model.class_weights.numpy() * training_counts
    np.testing.assert_allclose(weighted_counts / weighted_counts.sum(), expected_shares, rtol=1e-5)


def test_loss_that_cannot_be_weighted_needs_class_weights_off():
    def compute_mean_square(logits, labels):
        return logits.square().mean()

    with pytest.raises(UserError, match=r"set --model\.class_weights null"):
        run_first_step(loss=compute_mean_square)
    step = run_first_step(loss=compute_mean_square, class_weights=None)
    assert step.loss == pytest.approx(np.square(step.logits).mean(), rel=1e-5)
    with pytest.raises(UserError, match="Give weights of 0 or more for a, b, c"):
        run_first_step(class_weights={"d": 2})


@pytest.mark.parametrize("transform", [MixUp(alpha=9.0), CutMix(alpha=9.0)])
def test_mixing_combines_the_same_examples_in_every_input(data, transform):
    def load_batch(augmentation):
        torch.manual_seed(0)
        return next(iter(PairedData(root=data, augmentation=augmentation, batch_size=4).train_dataloader()))

    plain, mixed = load_batch([]), load_batch([transform])
    share, partners = mixed["mixing_weight"][0].item(), mixed["mixing_index"]
    assert 0 < share < 1
    assert partners.tolist() == [3, 0, 1, 2]
    torch.testing.assert_close(mixed["fea"], share * plain["fea"] + (1 - share) * plain["fea"][partners])
    images = plain["image"].float()
    if isinstance(transform, MixUp):
        torch.testing.assert_close(mixed["image"], share * images + (1 - share) * images[partners])
    else:
        is_patch = (mixed["image"] != images).any(1).any(0)
        assert torch.equal(mixed["image"], torch.where(is_patch, images[partners], images))
        assert 0 < is_patch.float().mean() <= 1 - share + 1e-6


def test_loss_options_work_from_the_command_line_to_inference(data):
    root = "--data.root", write_log(create_log(3), "log.csv")
    options = "--model.loss", "FocalLoss", "--model.loss.gamma", 1, "--model.class_weights", "null"
    run_cli(*FIT, *root, *options, "--data.mixing", "torchvision.transforms.v2.MixUp", "--out", "focal")
    run_cli(*FIT, *root, "--model.loss", "torch.nn.MultiMarginLoss", "--out", "margin")
    assert "model.loss" in run_expecting_error(*FIT, *root, "--out", "focal")
    weights = [load_weights(Path(name))["network.first.weight"] for name in ("focal", "margin")]
    assert not torch.allclose(*weights)
    for name in ("focal", "margin"):
        run_cli("test", "--ckpt_path", name, *root, "--report", "false")
        assert sum(Predictor.load(name)(np.full(63, 0.1)).values()) == pytest.approx(1)
    assert "CutMix needs images" in run_expecting_error(
        *FIT, *root, "--data.mixing", "torchvision.transforms.v2.CutMix"
    )
    mixing = "[{class_path: torchvision.transforms.v2.CutMix}, {class_path: torchvision.transforms.v2.MixUp}]"
    image = *TINY_IMAGE, "--data.root", data, "--trainer.fast_dev_run", 2, "--model.loss", "FocalLoss"
    assert "succeeded" in run_cli("fit", *image, "--data.mixing", mixing)


@pytest.mark.parametrize(("metric", "sign"), [("val_loss", -1), ("val_f1_smile", 1)])
def test_selection_metric_selects_the_epoch(metric, sign):
    log = create_log(3).assign(Label=lambda log: log["Label"].sample(frac=1, random_state=0).to_numpy())
    options = "--data.root", write_log(log, "log.csv"), "--trainer.max_epochs", 12, "--model.lr", 0.01
    run_cli(*FIT, *options, "--model.selection_metric", metric, "--out", "run")
    history = pd.read_csv("run/metrics.csv")
    kept_epoch = torch.load("run/best.ckpt", weights_only=True)["epoch"]
    assert kept_epoch == (sign * history[metric]).idxmax() != history["val_accuracy"].idxmax()
    assert "Choose one of: val_accuracy" in run_expecting_error(*FIT, *options, "--model.selection_metric", "lr")


def test_epoch_on_a_log_is_a_bounded_sample_spread_over_participants_and_clips():
    log = create_log(4, 400).assign(Label=np.tile(np.repeat(["long", "short"], [360, 40]), 4))
    log = log[(log["Participant"] != "P0") | (log.index >= 300)]  # one participant has a quarter of the frames
    log.loc[:, list(FEA_NAMES)] += 0.01
    split = {"train": ["P0", "P1", "P2"], "validation": ["P3"]}
    data = FeaData(root=write_log(log, "log.csv"), split=split, frames_per_epoch=120)
    loader = data.train_dataloader()
    epochs = [torch.cat([batch["row"] for batch in loader]) for _ in range(2)]
    counts = data.prepared.examples["train"].table.iloc[epochs[0]].groupby(["participant", "label"]).size()
    assert len(loader) == 4
    assert counts.tolist() == pytest.approx([20] * 6, abs=1)
    assert set(epochs[0].tolist()) != set(epochs[1].tolist())
    assert FeaData(root="log.csv", split=split, frames_per_epoch=None).train_dataloader().row_count == 900
