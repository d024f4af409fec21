"""The models beyond the paper: FEA regression, end-to-end fusion, ensembles and sequence_plus."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TINY_BACKBONE,
    assert_same_weights,
    create_log,
    export_run,
    get_fusion_args,
    load_predictions,
    load_weights,
    run_cli,
    run_expecting_error,
    write_log,
)
from lightning import Callback, Trainer
from sklearn.linear_model import LogisticRegression
from torchvision.transforms.v2 import MixUp

from lightning_fer import ImageData, ImageModel, Predictor
from lightning_fer.networks.window import shift_windows
from lightning_fer.schema import FEA_NAMES, mirror_feature_name

NAMES = list(FEA_NAMES)
TINY_PHASE = TINY_BACKBONE | {
    "train_from": ["all"],
    "epochs": [1],
    "rates": [1e-3],
    "dropout": 0,
    "stochastic_depth": 0,
}


class StepRecorder(Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        with torch.no_grad():
            features = model.network.forward_features(batch["image"])
            self.rows, self.regressed = batch["row"].numpy(), model.fea_regression.output(features).numpy()
            self.class_loss = model.compute_loss(model.network.forward_head(features), batch).item()

    def on_train_batch_end(self, trainer, model, outputs, *_):
        self.loss = outputs["loss"].item()


def list_images(data, count=3):
    return sorted(data.glob("*-si/test_set/*/*-0.jpg"))[:count]


@pytest.mark.parametrize("compiles", [False, True])
def test_image_model_regresses_symmetric_feas_where_an_image_has_them(data_copy, monkeypatch, compiles):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    for path in data_copy.glob("*-sfea/training_set/Fear/*.json"):
        path.unlink()
    module, recorder = ImageData(root=data_copy, batch_size=256), StepRecorder()
    trainer = Trainer(max_steps=1, callbacks=[recorder], logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(ImageModel(fea_loss_weight=2, compile=compiles, **TINY_PHASE), module)
    examples = module.prepared.examples["train"]
    fea, has_fea = pd.DataFrame(examples.fea, columns=NAMES), examples.table["has_fea"].to_numpy()
    assert 0 < has_fea.mean() < 1
    symmetric = (fea.to_numpy() + fea[list(map(mirror_feature_name, NAMES))].to_numpy()) / 2
    std = symmetric[has_fea].std(0)
    targets = (symmetric - symmetric[has_fea].mean(0)) / np.maximum(std, 0.05 * std.max())
    errors = np.square(recorder.regressed - targets[recorder.rows]).mean(1) * has_fea[recorder.rows]
    assert recorder.loss == pytest.approx(recorder.class_loss + 2 / 7 * errors.mean(), rel=1e-4)


class LogitRecorder(Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.batch, self.log_probabilities = batch, model(batch["image"]).detach().log_softmax(1).numpy()

    def on_train_batch_end(self, trainer, model, outputs, *_):
        self.loss = outputs["loss"].item()


@pytest.mark.parametrize("mixing", [None, MixUp()])
def test_image_model_distills_a_classifier_of_the_feas_where_an_image_has_them(data_copy, mixing):
    for path in data_copy.glob("*-sfea/training_set/Fear/*.json"):
        path.unlink()
    module, recorder = ImageData(root=data_copy, batch_size=256, mixing=mixing), LogitRecorder()
    trainer = Trainer(max_steps=1, callbacks=[recorder], logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(ImageModel(fea_distillation=0.4, **TINY_PHASE), module)

    examples = module.prepared.examples["train"]
    labels, has_fea = examples.table["label"], examples.table["has_fea"].to_numpy()
    fea = pd.DataFrame(examples.fea[has_fea].astype(float), columns=NAMES)
    roots = np.sqrt((fea.to_numpy() + fea[list(map(mirror_feature_name, NAMES))].to_numpy()) / 2)
    inputs = (roots - roots.mean(0)) / np.maximum(roots.std(0), 0.05 * roots.std(0).max())
    teacher = LogisticRegression(C=0.03, class_weight="balanced").fit(inputs, labels[has_fea])
    hard = pd.get_dummies(labels, dtype=float)
    soft = hard.copy()
    soft.loc[has_fea, teacher.classes_] = teacher.predict_proba(inputs)
    weights = 1 / labels.value_counts()
    targets = (0.6 * hard + 0.4 * soft).mul(labels.map(weights / weights.sum()), axis=0).to_numpy()
    targets = targets[recorder.batch["row"].numpy()]
    if mixing:
        shares = recorder.batch["mixing_weight"].numpy()[:, None]
        targets = shares * targets + (1 - shares) * targets[recorder.batch["mixing_index"].numpy()]
    assert recorder.loss == pytest.approx(-(targets * recorder.log_probabilities).sum(1).mean(), rel=1e-5)


def test_image_model_fine_tunes_on_data_with_other_features(trained, data):
    options = "--model.backbone=test_convnext", "--model.image_size=32", "--model.epochs=[1]", "--data.features=gaze"
    initial = "--model.init_from", trained / "image_plus"
    run_cli("fit", "--config", "image_plus", "--data.root", data, *options, *initial, "--out", "run")
    assert len(load_weights(Path("run"))["fea_regression.output.1.bias"]) == 8
    assert Predictor.load("run")(list_images(data)).notna().all(axis=None)


def test_head_init_scale_changes_only_the_new_layers():
    models = []
    for scale in (1, 0.25):
        torch.manual_seed(0)
        models.append(ImageModel(head_init_scale=scale, fea_loss_weight=1, **TINY_PHASE))
        models[-1].configure_model()
    default, scaled = (model.state_dict() for model in models)
    new_layers = "network.classifier.weight", "fea_regression.output.1.weight"
    assert_same_weights(dict(scaled), default | {key: default[key] / 4 for key in new_layers})


def test_mirror_inference_averages_the_logits_of_both_orientations():
    model, images = ImageModel(mirror_inference=True, **TINY_PHASE).eval(), 255 * torch.rand(2, 3, 224, 224)
    averaged = model(images)
    model.network.mirror = False
    torch.testing.assert_close(averaged, (model(images) + model(images.flip(3))) / 2)


@pytest.mark.parametrize("config", ["late_product", "intermediate_concat"])
def test_fusion_fine_tunes_its_parts_and_survives_a_lost_input(trained, data, config):
    options = "--model.parts_lr_scale", 0.1, "--model.input_dropout", 0.3, "--model.lr", 0.01, "--out", "run"
    limits = "--trainer.max_steps", 1, "--data.batch_size", 16
    run_cli("fit", "--config", config, "--data.root", data, *get_fusion_args(trained), *options, *limits)
    tuned = load_weights(Path("run"))
    for part, run, key in (("image", "image", "backbone.conv_stem.weight"), ("fea", "mlp", "first.weight")):
        step = tuned[f"network.{part}.{key}"] - load_weights(trained / run / "version_0")[f"network.{key}"]
        assert 0.0005 < step.abs().max().item() < 0.00101  # Adam's first step is at most its learning rate
    images, fea = list_images(data), np.random.default_rng(0).random((3, 63))
    fea[1] = np.nan
    expected = Predictor.load("run")(image=images, fea=fea)
    assert expected.notna().all(axis=None)
    np.testing.assert_allclose(Predictor.load(export_run(Path("run"), "."))(image=images, fea=fea), expected, atol=1e-4)


def test_ensemble_averages_its_members_in_predictor_export_test_and_fusion(trained, data):
    runs, images = [trained / "image", trained / "image_plus"], list_images(data)
    run_cli("ensemble", *runs, "--out", "both")
    expected = sum(Predictor.load(run)(images) for run in runs) / 2
    for model in ("both", export_run(Path("both"), ".")):
        np.testing.assert_allclose(Predictor.load(model)(images), expected, atol=1e-4)
    run_cli("test", "--ckpt_path", "both", "--data.root", data, "--report", "false", "--out", "out")
    members = [load_predictions(run / "version_0" / "test").filter(like="p_") for run in runs]
    np.testing.assert_allclose(load_predictions(Path("out")).filter(like="p_"), sum(members) / 2, atol=1e-4)
    run_cli("ensemble", trained / "mlp", trained / "fea_plus", "--out", "feas")
    parts = "--model.image_ckpt", "both", "--model.fea_ckpt", "feas"
    run_cli("fit", "--config", "late_average", "--data.root", data, *parts, "--out", "fused")
    fea = np.random.default_rng(0).random((3, 63))
    fea_mean = sum(Predictor.load(trained / name)(fea) for name in ("mlp", "fea_plus")) / 2
    np.testing.assert_allclose(Predictor.load("fused")(images, fea), (expected + fea_mean) / 2, atol=1e-4)
    assert "differs from the first in its inputs" in run_expecting_error("ensemble", "both", "feas", "--out", "x")
    assert "same weights" in run_expecting_error("ensemble", "both", "both", "--out", "x")
    swapped = "--data.split", "{test: [3, 4, 11, 12, 16, 17, 19, 20]}"
    assert "Leakage" in run_expecting_error("test", "--ckpt_path", "feas", "--data.root", data, *swapped)


def test_shifted_window_holds_its_last_frame():
    shifted = shift_windows(torch.arange(30.0).expand(3, 1, 30).mT, torch.tensor([0, 10, 44]))[:, :, 0]
    assert shifted.tolist() == [list(range(30)), [*range(10, 30), *[29] * 10], [29] * 30]


def test_sequence_plus_uses_the_order_of_frames_and_streams_like_predict():
    """A rising and a falling ramp have the same values, in another order."""
    rng, ramp = np.random.default_rng(0), np.tile(np.r_[np.linspace(0, 1, 60), np.linspace(1, 0, 60)], 12)
    log = create_log(3, 480).assign(JawDrop=0.1 + 0.8 * ramp, Timestamp=np.arange(1440) / 30)
    is_middle = (log.index % 60 > 14) & (log.index % 60 < 45)  # where both ramps have the same values
    labels = np.where(is_middle, np.where(log.index % 120 < 60, "opening", "closing"), "")
    log = log.assign(DimplerL=rng.random(1440), Label=labels)
    options = "--data.root", write_log(log, "log.csv"), "--data.features", "[JawDrop, DimplerL]"
    run_cli("fit", "--config", "sequence_plus", *options, "--trainer.max_epochs", 25, "--out", "run")
    run_cli("test", "--ckpt_path", "run", *options, "--report", "false", "--out", "out")
    predictions = load_predictions(Path("out"))
    assert (predictions["predicted"] == predictions["label"]).mean() > 0.9
    expected = Predictor.load("run")(log[:50])
    exported = Predictor.load(export_run(Path("run"), "."))
    streamed = [exported.stream(row[NAMES], row["Timestamp"]) for _, row in log[:50].iterrows()]
    np.testing.assert_allclose(pd.DataFrame(streamed), expected, atol=1e-4)
