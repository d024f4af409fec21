"""Learning rates, schedules, weight averaging and the Tuner, under a stock Trainer."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TINY_IMAGE,
    assert_same_weights,
    load_metrics,
    load_weights,
    run_cli,
    run_expecting_error,
)
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from stock_trainer import ONE_PHASE, create_fusion, create_trainer

from lightning_fer import (
    FeaData,
    FeaModel,
    ImageData,
    ImageModel,
    PairedData,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class LearningRateRecorder(Callback):
    def __init__(self):
        self.learning_rates = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])


def test_requested_learning_rate_is_used_and_logged(data, tmp_path):
    fit = "fit", "--config", "mlp", "--data.root", data, "--trainer.max_epochs", 2
    step_lr_args = "--model.lr_scheduler", "StepLR", "--model.lr_scheduler.step_size", 1, "--model.optimizer", "SGD"
    run_cli(*fit, "--model", "custom_classes.Stepped", "--out", "subclass")
    run_cli(*fit, *step_lr_args, "--model.optimizer.lr", 0.5, "--out", "flags")
    run_cli(*fit, *step_lr_args, "--model.lr", 0.5, "--out", "rate")
    for name in ("subclass", "flags", "rate"):
        assert pd.read_csv(f"{name}/metrics.csv")["lr"].tolist() == pytest.approx([0.5, 0.05])
        assert_same_weights(
            load_weights(tmp_path / name, "last.ckpt"), load_weights(tmp_path / "subclass", "last.ckpt")
        )
    assert "given twice" in run_expecting_error(*fit, *step_lr_args, "--model.optimizer.lr", 0.5, "--model.lr", 0.1)
    assert "same rate" in run_expecting_error("fit", *TINY_IMAGE, "--data.root", data, *step_lr_args)

    recorder, scheduler = LearningRateRecorder(), partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    model = ImageModel(**ONE_PHASE, optimizer=torch.optim.SGD, lr_scheduler=scheduler)
    create_trainer(callbacks=[recorder], limit_train_batches=1).fit(model, ImageData(root=data))
    assert recorder.learning_rates == [row["lr"] for row in model.card.history.rows] == [0.01, 0.005, 0.0025]


def test_cosine_schedule_matches_formula(data):
    recorder = LearningRateRecorder()
    create_trainer(callbacks=[recorder], accumulate_grad_batches=2).fit(
        ImageModel(**ONE_PHASE, cosine=True), ImageData(root=data)
    )
    epochs = np.arange(0.25, 3, 0.5)  # step midpoints, with 2 optimizer steps per epoch
    assert recorder.learning_rates == pytest.approx(
        [0.01 * min(epoch, 1) * math.cos(math.pi * epoch / 6) ** 2 for epoch in epochs]
    )


@pytest.mark.parametrize("name", ["mlp", "image", "fusion"])
def test_swa_final_weights_are_the_epoch_mean(trained, data, name):
    class EpochStartRecorder(Callback):
        def on_train_epoch_start(self, trainer, model):
            epoch_start_values.append(get_last_parameter(model).detach().cpu().clone())

    def get_last_parameter(model):
        return list(model.parameters())[-1]

    model, data_module = {
        "mlp": lambda: (FeaModel(patience=1), FeaData(root=data)),
        "image": lambda: (ImageModel(**ONE_PHASE | {"epochs": [4]}), ImageData(root=data)),
        "fusion": lambda: (create_fusion(trained), PairedData(root=data)),
    }[name]()
    epoch_start_values, swa = [], StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=1)
    create_trainer(max_epochs=4, callbacks=[EpochStartRecorder(), swa]).fit(model, data_module)
    torch.testing.assert_close(get_last_parameter(model).cpu(), torch.stack(epoch_start_values[1:4]).mean(0))
    assert model.card.history.rows[3]["lr"] == pytest.approx(0.02)
    (scores,) = create_trainer().validate(model, data_module, verbose=False)
    assert scores["val_loss"] == pytest.approx(model.card.history.rows[-1]["val_loss"], rel=1e-4)
    if name == "fusion":  # SWA resets every BatchNorm that it finds
        frozen = ImageModel.load_from_checkpoint(trained / "image").network.state_dict()
        assert_same_weights(model.network.image.cpu().state_dict(), frozen)


def test_swa_runs_from_cli(data, tmp_path):
    fit = "fit", "--config", "mlp", "--data.root", data, "--trainer.max_epochs", 6
    run_cli(*fit, "--out", "plain")
    swa = "--trainer.callbacks", "StochasticWeightAveraging", "--trainer.callbacks.swa_lrs", 0.05
    assert "averaged" in run_cli(*fit, *swa, "--out", "swa")
    assert not torch.equal(*(load_weights(tmp_path / name)["network.first.bias"] for name in ("plain", "swa")))
    run_cli("validate", "--ckpt_path", "swa", "--data.root", data)
    model = load_metrics(tmp_path / "swa/validation")["models"]["mlp"]
    assert model["accuracy"] == model["validation_accuracy"]


def test_ema_weights_are_restored_after_fit(data):
    model, data_module = FeaModel(lr=0.01), FeaData(root=data)
    create_trainer(max_epochs=5, callbacks=[EMAWeightAveraging(decay=0.8)]).fit(model, data_module)
    (scores,) = create_trainer().validate(model, data_module, verbose=False)
    assert scores["val_loss"] == pytest.approx(model.card.history.rows[model.card.history.weights_epoch]["val_loss"])


@pytest.mark.parametrize("name", ["mlp", "image"])
def test_tuner_sets_learning_rate_and_batch_size(data, name):
    model, data_module = (
        (FeaModel(), FeaData(root=data))
        if name == "mlp"
        else (ImageModel(**ONE_PHASE | {"epochs": [5]}), ImageData(root=data))
    )
    trainer = create_trainer(max_epochs=10)
    lr_finder = Tuner(trainer).lr_find(
        model, datamodule=data_module, num_training=16, max_lr=0.1, early_stop_threshold=None
    )
    trainer.fit(model, data_module)
    assert [row["lr"] for row in model.card.history.rows[:2]] == pytest.approx([lr_finder.suggestion()] * 2)
    if name == "mlp":
        size = Tuner(create_trainer(max_epochs=1)).scale_batch_size(FeaModel(), datamodule=data_module, max_trials=2)
        assert len(next(iter(data_module.train_dataloader()))["label"]) == size != 32
