"""Mocked GPU machines, and the image model's optimizations against the unoptimized computation."""

import gc
import multiprocessing
import threading
from unittest import mock

import pandas as pd
import pytest
import torch
from filelock import FileLock
from helpers import (
    TINY_IMAGE,
    assert_same_weights,
    get_fusion_args,
    load_weights,
    run_cli,
    run_expecting_error,
    run_subprocess,
)
from lightning import Callback, Trainer, seed_everything

from lightning_fer import ImageData, ImageModel, UserError
from lightning_fer.callbacks import checkpoint
from lightning_fer.data import modules
from lightning_fer.data.images import load_images
from lightning_fer.training import feature_cache, image
from lightning_fer.utils.devices import check_usable, get_autocast_dtype

FIT_MLP = "fit", "--config", "mlp", "--trainer.max_epochs", 2
requires_no_gpu = pytest.mark.skipif(
    torch.cuda.is_available() or torch.mps.is_available(), reason="needs a machine without a GPU"
)


@requires_no_gpu
def test_fit_prints_device_first_and_rejects_implicit_multi_cpu(data, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first_line = run_cli(*FIT_MLP, "--data.root", data).splitlines()[0]
    assert first_line.startswith("Training on CPU, in fp32 precision.")
    assert "--gres" in first_line or "without CUDA" in first_line
    for command in (FIT_MLP, ("reproduce",)):
        assert "--trainer.accelerator cpu" in run_expecting_error(*command, "--data.root", data, "--trainer.devices", 4)


def test_unusable_gpu_error_names_cause_and_remedy():
    driver_error = RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")
    with mock.patch("torch.ones", side_effect=driver_error), pytest.raises(UserError, match=r"too old.*whl/cu126"):
        check_usable(torch.device("cuda"))


def test_sbatch_without_srun_trains(data):
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0"}
    output = run_subprocess(
        *FIT_MLP, "--data.root", data, "--trainer.accelerator", "cpu", "--trainer.devices", 2, env=slurm
    )
    assert "Training on 2 × CPU" in output
    assert "Best validation accuracy" in output


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork", "ddp_notebook"])
def test_cli_rejects_spawn_and_fork_strategies(data, strategy):
    ranks = "--trainer.accelerator", "cpu", "--trainer.devices", 2, "--trainer.strategy", strategy
    assert "Set it to ddp" in run_expecting_error(*FIT_MLP, "--data.root", data, *ranks)


def test_cpu_ddp_on_gpu_machine_emits_no_warning(data, recwarn):
    with mock.patch("lightning.pytorch.trainer.setup.CUDAAccelerator.is_available", return_value=True):
        run_cli(*FIT_MLP, "--data.root", data, "--trainer.accelerator", "cpu", "--trainer.strategy", "ddp")
    assert [str(warning.message) for warning in recwarn if "GPU" in str(warning) or "sync_dist" in str(warning)] == []


@pytest.mark.parametrize(
    ("command", "function"),
    [("test", "reporting.report.write_report_for_directories"), ("predict", "engine.predict.PredictOptions.write")],
)
def test_process_group_is_destroyed_before_results_are_written(log_run, command, function):
    is_initialized = []
    options = (
        "--ckpt_path",
        log_run / "run",
        "--data.root",
        log_run / "log.csv",
        "--trainer.strategy",
        "ddp",
        "--out",
        "out",
    )
    with mock.patch(f"lightning_fer.{function}", lambda *_: is_initialized.append(torch.distributed.is_initialized())):
        run_cli(command, *options)
    assert is_initialized == [False]


def test_ranks_poll_while_feature_cache_is_locked(trained, data, tmp_path, monkeypatch):
    def count_attempts(path, exit_stack):
        attempts.append(is_acquired := try_lock(path, exit_stack))
        if len(attempts) == 3:
            lock.release()
        return is_acquired

    fit = "fit", "--config", "late_average", "--data.root", data, *get_fusion_args(trained), "--model.cache", "cache"
    run_cli(*fit)
    (path,) = tmp_path.glob("cache/*.safetensors")
    path.unlink()
    attempts, lock, try_lock = [], FileLock(path.with_suffix(".lock")), feature_cache._try_lock
    lock.acquire()
    monkeypatch.setattr(feature_cache, "_LOCK_TIMEOUT_S", 0.01)
    monkeypatch.setattr(feature_cache, "_try_lock", count_attempts)
    run_cli(*fit)
    assert attempts == [False, False, False, True] and path.exists()


def test_explain_runs_on_selected_gpu(trained, data):
    explain = "explain", "--ckpt_path", trained / "mlp", "--data.root", data, "--out", "out"
    with (
        mock.patch("torch.cuda.device_count", return_value=2),
        mock.patch("lightning_fer.cli.explain.check_usable"),
        mock.patch("lightning_fer.engine.explain.TorchBackend", side_effect=UserError) as backend,
    ):
        run_expecting_error(*explain, "--trainer.devices", "[1]")
        assert "runs on one device" in run_expecting_error(*explain, "--trainer.devices", 2)
    assert backend.call_args.args[1] == "cuda:1"


def test_images_exceeding_device_memory_are_decoded_by_workers(data, monkeypatch):
    phases = {"train_from": ["all"], "epochs": [2], "rates": [0.01]}
    expected = train_tiny_model(data, **phases)
    monkeypatch.setattr(modules, "can_fit_on_device", lambda *_: False)
    with mock.patch("lightning_fer.data.inputs.load_images", wraps=load_images) as load_in_this_process:
        streamed = train_tiny_model(data, **phases)
    load_in_this_process.assert_not_called()
    assert_same_weights(streamed.state_dict(), expected.state_dict())

    workers = set(multiprocessing.active_children())
    with mock.patch("multiprocessing.process.BaseProcess.terminate") as terminate_after_timeout:
        del streamed
        gc.collect()
    terminate_after_timeout.assert_not_called()
    assert workers > set(multiprocessing.active_children())


def test_gpu_autocast_dtype_keeps_feature_error_below_one_percent(data):
    images, model = ImageData(root=data), ImageModel().eval()
    images.setup()
    model.configure_model()
    pixels = next(iter(images.val_dataloader()))["image"][:2].cpu()
    with torch.no_grad():
        expected = model.network.forward_features(pixels)
        with torch.autocast("cpu", get_autocast_dtype("cuda")):
            assert (model.network.forward_features(pixels) - expected).norm() < 0.01 * expected.norm()


def test_cached_folded_weights_follow_in_place_changes():
    model = ImageModel("test_efficientnet", False, None, ["classifier"], [1], [1.0]).eval()
    pixels = 255 * torch.rand(2, 3, 224, 224)
    before = model(pixels)
    with torch.no_grad():
        model.network.backbone.conv_head.weight.mul_(2)
    reloaded = ImageModel("test_efficientnet", False, None, ["all"], [1], [1.0]).eval()
    reloaded.load_state_dict(model.state_dict())
    assert not torch.equal(model(pixels), before)
    assert torch.equal(model(pixels), reloaded(pixels))


def test_frozen_output_cache_does_not_change_metrics(data, tmp_path, monkeypatch):
    fit = (
        "fit",
        *TINY_IMAGE,
        "--model.epochs",
        "[2, 2, 0, 2, 0, 0]",
        "--data.root",
        data,
        "--trainer.limit_train_batches",
        1,
    )
    run_cli(*fit, "--out", "cached")
    monkeypatch.setattr(image.ImageModel, "_forward_with_cache", lambda model, images, _: model(images))
    run_cli(*fit, "--out", "uncached")
    pd.testing.assert_frame_equal(
        pd.read_csv("cached/metrics.csv"), pd.read_csv("uncached/metrics.csv"), check_exact=True
    )


def train_tiny_model(data, callbacks=(), **options):
    seed_everything(0)
    model = ImageModel("test_efficientnet", False, image_size=48, **options)
    Trainer(logger=False, enable_checkpointing=False, num_sanity_val_steps=0, callbacks=list(callbacks)).fit(
        model, ImageData(root=data)
    )
    return model


def test_frozen_stem_runs_on_validation_data_once_per_phase(data):
    class StemCallRecorder(Callback):
        def on_fit_start(self, trainer, model):
            stem = model.network.backbone.conv_stem
            stem.register_forward_hook(
                lambda _, x, __: stem_calls.add((trainer.current_epoch, stem.training, x[0].shape[-1]))
            )

    stem_calls = set()
    train_tiny_model(data, [StemCallRecorder()], train_from=["conv_head"], epochs=[2], rates=[0.01])
    assert stem_calls == {(0, True, 48), (0, False, 48), (1, True, 48)}


def test_label_smoothing_uses_class_weight_of_each_label():
    model = ImageModel("test_efficientnet", False, None, ["all"], [1], [1.0], image_size=32, label_smoothing=0.1).eval()
    model.trainer, model.class_weights = Trainer(logger=False), torch.arange(7.0)
    model.trainer.optimizers = [torch.optim.SGD([torch.zeros(1)])]
    batch = {"image": 255 * torch.rand(3, 3, 224, 224), "label": torch.tensor([1, 2, 6])}
    targets = 0.9 * torch.eye(7)[batch["label"]] + 0.1 / 7
    expected = -((targets * model(batch["image"]).log_softmax(1)).sum(1) * batch["label"]).mean()
    torch.testing.assert_close(model.training_step(batch, 0), expected)


def test_only_long_phases_are_compiled_and_each_graph_once(data, monkeypatch):
    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    graphs, original_compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: original_compile(function, backend=record_graph, dynamic=False)
    )
    phases = {"train_from": ["classifier", "conv_head", "all", "all"], "epochs": [1, 1, 1, 1], "rates": [0.01] * 4}
    compiled, eager = (train_tiny_model(data, compile=should_compile, **phases) for should_compile in (True, False))
    assert len(graphs) == 1
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())


def test_checkpoint_is_written_while_next_epoch_trains(data, tmp_path, monkeypatch):
    def mark_second_epoch_started(_, trainer, *__):
        if trainer.current_epoch == 1:
            second_epoch_started.set()

    def write_in_second_epoch(content, path):
        assert second_epoch_started.wait(30)
        write_checkpoint(content, tmp_path / f"epoch{content['lightning_fer']['epoch']}" / path.name)
        write_checkpoint(content, path)

    second_epoch_started, write_checkpoint = threading.Event(), checkpoint.write_checkpoint
    run_cli(*FIT_MLP, "--data.root", data, "--trainer.max_epochs", 1, "--out", "one")
    monkeypatch.setattr(checkpoint, "write_checkpoint", write_in_second_epoch)
    monkeypatch.setattr(checkpoint.RunCheckpoint, "on_train_batch_end", mark_second_epoch_started)
    run_cli(*FIT_MLP, "--data.root", data, "--out", "two")
    assert_same_weights(load_weights(tmp_path / "epoch0", "last.ckpt"), load_weights(tmp_path / "one", "last.ckpt"))


def test_mixed_precision_gradients_match_fp32():
    model = ImageModel("test_efficientnet", False, None, ["all"], [1], [1.0], image_size=32).eval()
    pixels = 255 * torch.rand(2, 3, 224, 224)
    gradients = []
    for is_mixed in (False, True):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=is_mixed):
            (1000 * model(pixels).float()).sum().backward()
        gradients.append(
            torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
        )
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()
