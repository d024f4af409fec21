"""Single-GPU tests. Multi-GPU tests are in test_distributed.py."""

import numpy as np
import pandas as pd
import pytest
import torch
from custom_classes import Recorder
from helpers import TINY_IMAGE, get_fusion_args, load_predictions, run_cli
from lightning import Callback

from lightning_fer import Predictor

pytestmark = pytest.mark.gpu


class ForbidSynchronization(Callback):
    """After the second step of an epoch, which may capture a graph, any host-GPU synchronization raises."""

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 3 <= batch_idx + 2 < trainer.num_training_batches else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "name",
    ["mlp", "lstm", "sequence_plus", "fea_plus", "image", "late_cross_attention", "intermediate_cross_attention"],
)
def test_training_step_does_not_synchronize_with_gpu(trained, data, name):
    options = (
        TINY_IMAGE
        if name == "image"
        else ("--config", name, "--trainer.max_epochs", 2, *(get_fusion_args(trained) if "attention" in name else ()))
    )
    run_cli(
        "fit",
        *options,
        "--data.root",
        data,
        "--data.batch_size",
        8,
        "--trainer.callbacks",
        f"{__name__}.ForbidSynchronization",
        "--out",
        "run",
    )
    assert np.isfinite(pd.read_csv("run/metrics.csv")["val_loss"]).all()


@pytest.mark.parametrize(
    "name",
    [
        "mlp",
        "lstm",
        "late_product_lstm",
        "fusion_plus_sequence",
        "fea_plus",
        "svm",
        "random_forest",
        "image",
        "intermediate_cross_attention",
        "late_all_views",
    ],
)
def test_gpu_and_cpu_predictions_match(trained, data, tmp_path, name):
    for device in ("gpu", "cpu"):
        run_cli(
            "test",
            "--ckpt_path",
            trained / name,
            "--data.root",
            data,
            "--trainer.accelerator",
            device,
            "--out",
            device,
            "--report",
            "false",
        )
    np.testing.assert_allclose(
        *(load_predictions(tmp_path / device).filter(like="p_") for device in ("gpu", "cpu")), atol=1e-4
    )


@pytest.mark.parametrize("is_fusion", [False, True])
def test_fea_regression_fine_tuning_and_mixing_train_on_gpu(trained, data, is_fusion):
    fusion = "--config", "late_concat", *get_fusion_args(trained), "--model.parts_lr_scale", 0.1
    model = (
        (*fusion, "--model.input_dropout", 0.2)
        if is_fusion
        else (*TINY_IMAGE, "--model.fea_loss_weight=2", "--model.fea_distillation=0.5")
    )
    options = "--data.mixing", "torchvision.transforms.v2.CutMix", "--model.loss", "FocalLoss"
    run_cli("fit", *model, *options, "--data.root", data, "--trainer.max_epochs", 2, "--out", "run")
    assert np.isfinite(pd.read_csv("run/metrics.csv")["val_loss"]).all()


def test_predictor_on_gpu_matches_cpu(trained, data):
    images = sorted(data.rglob("*.jpg"))[:5]
    np.testing.assert_allclose(
        *(Predictor.load(trained / "image", device)(images) for device in ("cuda", "cpu")), atol=1e-4
    )


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_full_size_training_fits_in_24_gb(data, compiled):
    torch.cuda.reset_peak_memory_stats()
    run_cli(
        "fit",
        "--config",
        "image",
        "--model.epochs",
        "[1, 0, 0, 0, 2, 0]",
        "--model.compile",
        compiled,
        "--data.root",
        data,
    )
    assert 0 < torch.cuda.max_memory_reserved() < 20 * 2**30


def test_predictor_preserves_caller_precision_settings(trained, data):
    cudnn = torch.backends.cudnn
    original_precisions, cudnn.rnn.fp32_precision = (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision), "ieee"
    try:
        assert sum(Predictor.load(trained / "image", "cuda")(next(data.rglob("*.jpg"))).values()) == pytest.approx(1)
        assert cudnn.conv.fp32_precision == original_precisions[0]
    finally:
        cudnn.rnn.fp32_precision = original_precisions[1]


def test_tune_explain_and_stream_run_on_gpu(trained, data):
    run_cli(
        "tune", "--config", "lstm", "--data.root", data, "--trials", 1, "--trainer.max_epochs", 1, "--out", "search"
    )
    assert pd.read_csv("search/trials.csv")["state"].tolist() == ["complete"]
    assert "Grad-CAM cannot tell" in run_cli(
        "explain", "--ckpt_path", trained / "late_product_lstm", "--data.root", data, "--out", "out"
    )
    on_gpu, on_cpu = (Predictor.load(trained / "lstm", device).stream([0.1] * 63, 0) for device in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


def test_streamed_and_resident_images_train_equally(data, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    fit = "fit", *TINY_IMAGE, "--model.epochs", "[2, 0, 0, 0, 2, 0]", "--data.root", data
    run_cli(*fit, "--out", "resident")
    monkeypatch.setattr("lightning_fer.data.modules.can_fit_on_device", lambda *_: False)
    run_cli(*fit, "--out", "streamed")
    pd.testing.assert_frame_equal(pd.read_csv("streamed/metrics.csv"), pd.read_csv("resident/metrics.csv"), atol=1e-3)


def test_training_recovers_after_phase_with_fp16_nan_loss(data, tmp_path):
    # 200 steps with a NaN loss reduce the loss scale to 0.
    phases = (
        "--model.epochs",
        "[1, 1, 4, 1, 0, 0]",
        "--data.batch_size",
        2,
        "--trainer.callbacks",
        "custom_classes.Poison",
    )
    run_cli("fit", *TINY_IMAGE, *phases, "--data.root", data, Recorder.flag(tmp_path), "--out", "run")
    assert pd.read_csv("run/metrics.csv")["val_loss"].notna().tolist() == [True] * 2 + [False] * 4 + [True]
    last_epoch = Recorder.read(tmp_path)[-1]
    assert last_epoch["end"] != last_epoch["start"]
