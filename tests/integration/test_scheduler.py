"""The scheduler of `reproduce`, `crossval` and `tune`. `--jobs 3` starts worker processes on any machine."""

import fnmatch
import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from filelock import FileLock
from helpers import assert_same_weights, load_metrics, load_weights, run_cli, run_expecting_error, start_subprocess
from shared_fixtures import SHORT

from lightning_fer.data.config import DataConfig
from lightning_fer.experiments.display import Display, OutputEvent
from lightning_fer.experiments.plan import Plan
from lightning_fer.experiments.resources import Resource, Resources
from lightning_fer.experiments.scheduler import Scheduler, Task
from lightning_fer.experiments.tasks import RunVariant, TaskGraph

ONE_PHASE_OVERRIDES = {
    "model.backbone": "test_efficientnet",
    "model.pretrained": False,
    "model.image_size": 32,
    "model.train_from": ["all"],
    "model.epochs": [1],
    "model.rates": [0.01],
}


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_worker_results_match_serial_run(trained, data, tmp_path):
    stages = "svm", "mlp", "image", "late_concat"
    overrides = {pattern: SHORT[pattern] for pattern in SHORT if fnmatch.filter(stages, pattern)}
    options = "--stages", "[late_concat, svm]", "--grids", "baselines_small", "--overrides", json.dumps(overrides)
    output = run_cli("reproduce", "--data.root", data, *options, "--jobs", 3, "--out", "runs")
    assert list(load_metrics(tmp_path / "runs")["models"]) == list(stages)
    assert "late_concat: Best validation accuracy" in output
    for name in stages:
        predictions_file = f"{name}/version_0/test/predictions.csv"
        assert (tmp_path / "runs" / predictions_file).read_text() == (trained / predictions_file).read_text()


def test_search_is_independent_of_worker_count(log_run):
    tune = "tune", "--config", "mlp", "--data.root", log_run / "log.csv", "--trials", 12, "--trainer.max_epochs", 2
    for jobs in (1, 4):
        run_cli(*tune, "--jobs", jobs, "--out", jobs)
    pd.testing.assert_frame_equal(pd.read_csv("4/trials.csv"), pd.read_csv("1/trials.csv"), check_exact=True)


@pytest.mark.parametrize(
    ("jobs", "callback", "reason"),
    [(1, "custom_classes.Poison", "NaN"), (3, "custom_classes.ProcessExit", "exit code 9")],
)
def test_failed_stage_skips_only_its_dependents(data, tmp_path, jobs, callback, reason):
    overrides = {
        "image": ONE_PHASE_OVERRIDES,
        "mlp": {"trainer.callbacks": callback},
        "fea_plus": {"trainer.max_epochs": 1},
    }
    options = "--stages", "[late_average, fea_plus]", "--overrides", json.dumps(overrides), "--jobs", jobs
    failure, skipped, _ = run_expecting_error("reproduce", "--data.root", data, *options, "--out", "runs").splitlines()
    assert failure.startswith("error: mlp failed") and reason in failure
    assert skipped.startswith("Skipped") and skipped.endswith("; late_average.")
    assert set(load_metrics(tmp_path / "runs")["models"]) == {"image", "fea_plus"}


def test_crossval_reports_only_models_with_all_folds_finished(log_run, tmp_path):
    overrides = "{mlp: {trainer.callbacks: custom_classes.Poison}, fea_plus: {trainer.max_epochs: 1}}"
    options = "--config", "[mlp, fea_plus]", "--folds", 2, "--overrides", overrides, "--jobs", 1
    assert "mlp, fold 2 of 2 failed" in run_expecting_error(
        "crossval", "--data.root", log_run / "log.csv", *options, "--out", "cv"
    )
    assert list(load_metrics(tmp_path / "cv")["models"]) == ["fea_plus"]


def test_killed_command_terminates_workers_and_resumes(log_run, tmp_path):
    options = "--data.root", log_run / "log.csv", "--stages", "mlp", "--overrides.mlp.trainer.max_epochs", 4
    paused_options = *options, "--overrides.mlp.trainer.callbacks", "custom_classes.PauseMonitor", "--out", "runs"
    process = start_subprocess("reproduce", *paused_options, "--jobs", 3, env={"PAUSE_EPOCH": "2"})
    directory = Path("runs/mlp/version_0")
    wait_until((directory / "last.ckpt").exists)
    process.kill()
    process.communicate(timeout=30)  # the pipe stays open as long as any child process lives
    with FileLock(directory / ".lightning-fer.lock", timeout=0):
        assert not json.loads((directory / "run.json").read_text())["finished"]
    assert "mlp: Resuming" in run_cli("reproduce", *paused_options, "--jobs", 1)
    run_cli("reproduce", *options, "--jobs", 1, "--out", "expected")
    assert_same_weights(
        load_weights(directory, "last.ckpt"), load_weights(tmp_path / "expected/mlp/version_0", "last.ckpt")
    )


@pytest.mark.parametrize(
    ("stage", "overrides", "expected"),
    [
        ("late_concat", {"model.draws": 0}, "--model.draws must be"),
        ("late_concat", {"model.monitor": "val_acuracy"}, "Choose one of: lr, "),
        ("late_concat", {"model.optimizer": "SGD", "model.optimizer.momentum": -1}, "Invalid momentum"),
        ("late_concat", {"trainer.val_check_interval": 0.5}, "require one validation"),
        ("late_concat", {"data.features": ["JawDrop"]}, "--data.features lists others"),
        ("image", {"model.train_from": ["blocks.9"]}, "matches no layer"),
        ("image", {"model.pretrained": True, "model.weights": "absent.safetensors"}, "Cannot load the weights"),
    ],
)
def test_invalid_config_fails_before_first_stage_trains(data, stage, overrides, expected):
    stage_overrides = {
        "image": ONE_PHASE_OVERRIDES,
        stage: (ONE_PHASE_OVERRIDES if stage == "image" else {}) | overrides,
    }
    options = "--stages", "[mlp, late_concat]", "--overrides", json.dumps(stage_overrides), "--out", "runs"
    message = run_expecting_error("reproduce", "--data.root", data, *options)
    assert message.startswith(f"error: {stage}: ") and expected in message
    assert not Path("runs").exists()


def wait_for_peers(name, peer_count, *_):
    """Returns only if `peer_count` such tasks run at the same time."""
    Path(f"{name}.started").touch()
    wait_until(lambda: len(list(Path().glob("*.started"))) >= peer_count)
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_tasks_run_concurrently_on_their_assigned_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    resources = [Resource.DEVICE, Resource.DEVICE, Resource.SHARED_GPU, Resource.SHARED_GPU, Resource.CORE]
    tasks = [Task(str(index), partial(wait_for_peers, index, 5), resource) for index, resource in enumerate(resources)]
    dependent = Task("dependent", partial(str.format, "{} {}"), Resource.CORE, tasks[:2])
    Scheduler(Resources(2, [0, 2], core_count=4)).run([*tasks, dependent])
    assert [task.result for task in tasks] == ["4", "6", "4", "6", ""]
    assert dependent.result == "4 6"


@pytest.mark.parametrize(("accelerator", "small_resource"), [("auto", Resource.CORE), ("gpu", Resource.SHARED_GPU)])
def test_small_models_default_to_cpu_on_gpu_machine(data, accelerator, small_resource):
    names = ["late_concat", "late_bilinear", "intermediate_bilinear", "late_weighted", "lstm"]
    plan = Plan.from_names(
        names, "image", "mlp", "", {"image": ONE_PHASE_OVERRIDES, "late_weighted": {"model.live": True}}, {}
    )
    variant = RunVariant("", Path("runs"), DataConfig(str(data)), 0)
    graph = TaskGraph(plan, variant, "test", Path("cache"), Scheduler(Resources(1, [0], core_count=1)))
    for stage in plan.stages:
        stage.config["trainer"]["accelerator"] = accelerator
    graph.add_stages(plan.stages, [variant])
    assert {task.title: task.resource for task in graph.tasks} == {
        "image": Resource.DEVICE,
        "features for late_concat": Resource.DEVICE,
        "late_weighted": Resource.DEVICE,
        "intermediate_bilinear": Resource.SHARED_GPU,
        "lstm": Resource.SHARED_GPU,
        **dict.fromkeys(["mlp", "late_concat", "late_bilinear"], small_resource),
    }


def test_terminal_shows_running_and_waiting_tasks(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    with mock.patch.object(sys.stdout, "isatty", lambda: True), mock.patch.object(sys.stderr, "isatty", lambda: True):
        display = Display(["mlp", "image", "[red]fusion"])
    with display:
        display.start_task("mlp", "CPU")
        display.start_task("image", "GPU 1")
        display.show_event("image", OutputEvent("progress", "image: 40%"))
        display.end_task("mlp", has_failed=False)
    output = capsys.readouterr().out
    assert "1 of 3 finished\n  image  GPU 1 40%\n  1 waiting: [red]fusion" in output
