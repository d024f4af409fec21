"""Interrupted runs resume exactly. KILLS=21 in the environment makes a soak test of this."""

import json
import os
import random
import resource
import signal
import time
from unittest import mock

import custom_classes
import pandas as pd
import pytest
from forked import ForkedCommand
from helpers import (
    TINY_IMAGE,
    assert_same_weights,
    get_fusion_args,
    load_metrics,
    load_weights,
    run_cli,
    run_expecting_error,
    run_subprocess,
)

from lightning_fer.callbacks import checkpoint
from lightning_fer.runs.directories import acquire_next_version, acquire_run_directory
from lightning_fer.runs.settings import Settings

SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT)
SAVE_EVERY_EPOCH = "--trainer.callbacks=custom_classes.EveryEpochMonitor"
MODELS = ("mlp", "image", "fusion")


@pytest.fixture(scope="module")
def uninterrupted(trained, data, tmp_path_factory):
    """Model name → command, run directory and seconds per epoch."""
    commands = {
        "mlp": ("--config", "mlp", "--model.patience", "null", "--trainer.max_epochs", 40),
        "image": (*TINY_IMAGE, "--model.epochs", "[2, 2, 2, 1, 1, 1]"),
        "fusion": (
            "--config",
            "intermediate_cross_attention",
            *get_fusion_args(trained),
            "--trainer.max_epochs",
            16,
            "--model.patience",
            "null",
        ),
    }
    runs = {}
    for name, options in commands.items():
        command = "fit", *options, "--data.root", data, "--trainer.accelerator", "cpu", "--name", name, SAVE_EVERY_EPOCH
        directory = tmp_path_factory.mktemp(name)
        run_cli(*command, "--out", directory)
        seconds = (directory / "last.ckpt").stat().st_mtime - (directory / "config.yaml").stat().st_mtime
        runs[name] = command, directory, seconds / count_saved_epochs(directory)
    return runs


def count_saved_epochs(directory):
    return len((directory / "metrics.csv").read_text().splitlines()) - 1 if (directory / "metrics.csv").exists() else 0


def kill_after_epochs(command, directory, epochs, delay, signal_number):
    while command.process.is_alive() and not (
        (directory / "run.json").exists() and count_saved_epochs(directory) >= epochs
    ):
        time.sleep(0.002)
    time.sleep(delay)
    command.send_signal(signal_number)
    assert command.wait() != 0, command.output
    assert not json.loads((directory / "run.json").read_text())["finished"]


@pytest.mark.parametrize("index", range(int(os.environ.get("KILLS", 3))))
def test_killed_run_resumes_to_identical_weights(uninterrupted, tmp_path, index):
    name, rng = MODELS[index % 3], random.Random(index)
    command, expected, epoch_seconds = uninterrupted[name]
    directory = tmp_path / "checkpoints" / name / "version_0"
    kill_point = rng.randrange(int(0.7 * count_saved_epochs(expected))), rng.uniform(0, epoch_seconds)
    process = ForkedCommand(*command)
    kill_after_epochs(process, directory, *kill_point, SIGNALS[(index + index // 3) % 3])
    has_checkpoint = (directory / "last.ckpt").exists()
    assert ("Resuming" in run_cli(*command, "--data.num_workers", 2)) == has_checkpoint
    for file in ("best.ckpt", "last.ckpt"):
        assert_same_weights(load_weights(directory, file), load_weights(expected, file))
    assert (directory / "metrics.csv").read_text() == (expected / "metrics.csv").read_text()


def test_full_disk_keeps_last_checkpoint_and_ckpt_path_resumes(uninterrupted, data, tmp_path):
    command, expected, _ = uninterrupted["mlp"]
    kill_after_epochs(ForkedCommand(*command, "--out", "run"), tmp_path / "run", 5, 0, signal.SIGKILL)
    before, limits = (tmp_path / "run/last.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resume = "fit", "--ckpt_path", "run", "--data.root", data, "--trainer.accelerator", "cpu"
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        assert "Cannot write run/last.ckpt" in run_expecting_error(*resume)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "run/last.ckpt").read_bytes() == before
    run_cli(*resume)
    assert_same_weights(load_weights(tmp_path / "run", "last.ckpt"), load_weights(expected, "last.ckpt"))


def test_finished_run_is_not_modified(data, tmp_path):
    fit = "fit", "--config", "mlp", "--data.root", data, "--trainer.max_epochs", 2
    directory = tmp_path / "checkpoints/mlp/version_0"
    run_cli(*fit)
    before = {file: file.stat().st_mtime_ns for file in directory.iterdir()}
    assert "already finished" in run_cli(*fit, "--out", directory)
    assert "model.lr: stored value 0.001, requested value 0.01" in run_expecting_error(
        *fit, "--out", directory, "--model.lr", 0.01
    )
    assert "version_1" in run_cli(*fit)
    assert {file: file.stat().st_mtime_ns for file in directory.iterdir()} == before


def test_concurrent_runs_get_distinct_directories(tmp_path):
    with acquire_next_version(tmp_path, Settings({"a": 1}), reuse_finished=False) as first:
        second = acquire_next_version(tmp_path, Settings({"a": 1}), reuse_finished=False)
    assert (first.directory.name, second.directory.name) == ("version_0", "version_1")
    assert not acquire_run_directory(first.directory, Settings({"a": 1})).finished


def test_nan_loss_stops_the_run(data, tmp_path):
    assert "NaN or infinite in epoch 2" in run_expecting_error(
        "fit", "--config", "mlp", "--data.root", data, "--out", "run", "--trainer.callbacks", "custom_classes.Poison"
    )
    assert len(pd.read_csv("run/metrics.csv")) == 2
    for name in ("best.ckpt", "last.ckpt"):
        assert all(value.isfinite().all() for value in load_weights(tmp_path / "run", name).values())


def test_later_phase_with_nan_loss_is_rolled_back(data, tmp_path):
    phases = (
        "--model.epochs",
        "[1, 1, 2, 1, 0, 0]",
        "--trainer.callbacks",
        "custom_classes.Poison",
    )  # from the third epoch on
    output = run_cli(
        "fit", *TINY_IMAGE, *phases, "--data.root", data, custom_classes.Recorder.flag(tmp_path), "--out", "run"
    )
    history, epochs = pd.read_csv("run/metrics.csv"), custom_classes.Recorder.read(tmp_path)
    assert history["val_loss"].isna().tolist() == [False, False, True, True, False]
    assert "Phase 3 of 6: best validation accuracy 0.00% in epoch 2. It collapsed" in output
    assert epochs[4]["start"] in (epochs[0]["end"], epochs[1]["end"])
    run_cli("test", "--ckpt_path", "run", "--data.root", data, "--out", "scores")
    assert load_metrics(tmp_path / "scores")["models"]["image"]["history"][2]["val_loss"] is None


def test_min_save_interval_skips_checkpoints(data, monkeypatch):
    write_mock = mock.Mock(wraps=checkpoint.write_checkpoint)
    monkeypatch.setattr(checkpoint, "write_checkpoint", write_mock)
    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL_S", 3600)
    run_cli("fit", "--config", "mlp", "--data.root", data, "--trainer.max_epochs", 5, "--out", "run")
    calls = [call.args for call in write_mock.call_args_list]
    assert [content["lightning_fer"]["epoch"] for content, path in calls if path.name == "last.ckpt"] == [0, 4]
    assert len(pd.read_csv("run/metrics.csv")) == 5


@pytest.mark.parametrize("name", ["mlp", "image"])
def test_run_stopped_by_max_time_resumes_to_identical_weights(uninterrupted, tmp_path, name):
    command, expected, epoch_seconds = uninterrupted[name]
    limit = json.dumps({"milliseconds": round(300 * epoch_seconds * count_saved_epochs(expected))})
    assert "max_time is up" in run_cli(*command, "--out", "run", "--trainer.max_time", limit)
    assert not json.loads((tmp_path / "run/run.json").read_text())["finished"]
    assert "Best validation" in run_cli(*command, "--out", "run", "--trainer.max_time", "01:00:00:00")
    assert_same_weights(load_weights(tmp_path / "run", "last.ckpt"), load_weights(expected, "last.ckpt"))


def test_fast_dev_run_writes_no_files(data, tmp_path):
    run_cli("fit", "--config", "mlp", "--data.root", data, "--trainer.fast_dev_run", "true")
    assert not list(tmp_path.iterdir())


def test_new_option_with_default_keeps_old_runs_finished(data, monkeypatch):
    fit = "fit", "--config", "mlp", "--model", "custom_classes.OwnModel", "--data.root", data, "--trainer.max_epochs", 1
    run_cli(*fit, "--out", "run")

    monkeypatch.setattr(
        custom_classes, "OwnModel", type("OwnModel", (custom_classes.WithOption,), {"__module__": "custom_classes"})
    )
    assert "already finished" in run_cli(*fit, "--out", "run")
    assert "sharpness: stored value 2.0, requested value 3.0" in run_expecting_error(
        *fit, "--out", "run", "--model.sharpness", 3
    )
    assert "patience: stored value 20, requested value None" in run_expecting_error(
        *fit, "--out", "run", "--model.patience", "null"
    )


def test_inherited_parent_pid_does_not_terminate_unrelated_command(data):
    """After multi-device training, a program's shell subprocesses inherit LIGHTNING_FER_PARENT."""
    inspect = "inspect", "--data.root", data
    assert "Samples by class" in run_subprocess(*inspect, env={"LIGHTNING_FER_PARENT": str(os.getppid())})
