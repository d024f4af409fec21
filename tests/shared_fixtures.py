"""The shared fixtures and hooks."""

import gc
import json
import os
import shutil
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
from filelock import FileLock
from helpers import TINY_BACKBONE, create_log, export_run, get_shared_path, run_cli
from hypothesis import settings

from lightning_fer.experiments.workers import start_worker_context
from lightning_fer.reporting.style import save_figure

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do the commands that they start
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

SHORT = {
    "fea_plus": {"trainer.max_epochs": 3},
    "sequence_plus": {"trainer.max_epochs": 3},
    "lstm": {"trainer.max_epochs": 3},
    "image*": {"model.image_size": 32, "model.pretrained": False},
    "image": {f"model.{name}": value for name, value in TINY_BACKBONE.items()} | {"model.epochs": [1] * 6},
    "image_plus": {"model.backbone": "test_convnext", "model.epochs": [2]},
    "image_large": {"model.backbone": "test_convnext", "model.epochs": [1]},
    "late_[wcb]*": {"trainer.max_epochs": 2},
    "intermediate_*": {"trainer.max_epochs": 2},
}


def pytest_collection_modifyitems(items):
    """One worker trains the shared models, while the other runs files that do not need them. The longest go next."""
    first = ["test_distributed.py", "test_ablations.py", "test_interruption.py", "test_scheduler.py", "test_tuning.py"]
    first += ["test_sequences.py", "test_reproduce.py", "test_hardware.py", "test_files.py", "test_lightning.py"]
    items.sort(key=lambda item: first.index(item.path.name) if item.path.name in first else len(first))
    gc.freeze()  # or each collection would scan the libraries' objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _start_fork_server():
    """With torch. A grid search would start it without, and each later worker would then import torch by itself."""
    start_worker_context()


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture(autouse=True)
def _seed_torch():
    """So that no test depends on those before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _restore_environment():
    """DDP in this process sets MASTER_PORT, on which a later test's ranks could not listen."""
    with mock.patch.dict(os.environ):
        yield


@contextmanager
def render_figures(render_first):
    """Rendering takes most of a report's time. With `render_first`, the first figure of each kind is rendered."""

    def save_or_skip(figure, stem, synthetic):
        kind = stem.name.partition("_")[0]
        if kind in rendered_kinds or not render_first:
            figure.savefig = lambda path, **_: path.write_bytes(b"not rendered")
        rendered_kinds.add(kind)
        return save_figure(figure, stem, synthetic)

    rendered_kinds = set()
    in_process = mock.patch("lightning_fer.reporting.document.MIN_FIGURES_PER_PROCESS", 10**6)
    with in_process, mock.patch("lightning_fer.reporting.style.save_figure", save_or_skip):
        yield


@pytest.fixture(scope="session", autouse=True)
def _skip_rendering():
    with render_figures(render_first=False):
        yield


@pytest.fixture(autouse=True)
def _render_marked_figures(request):
    with render_figures(render_first=bool(request.node.get_closest_marker("figures"))):
        yield


def build_shared_fixture(factory, name, *command):
    """For all of pytest's workers."""
    base = factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(out.with_suffix(".lock")):
        if not out.with_suffix(".done").exists():
            run_cli(*command, "--out", out)
            out.with_suffix(".done").touch()
    return out


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Synthetic: 51 training reenactments, and 21 each for validation and test."""
    return build_shared_fixture(tmp_path_factory, "data", "synth", "--scale", 0.05, "--sequences", "true")


@pytest.fixture
def data_copy(data, tmp_path):
    """A copy to tamper with."""
    return shutil.copytree(data, tmp_path / "data", copy_function=shutil.copyfile)


@pytest.fixture(scope="session")
def reproduce_all(data):
    return "reproduce", "--data.root", data, "--grids", "baselines_small", "--overrides", json.dumps(SHORT)


@pytest.fixture(scope="session")
def trained(reproduce_all, tmp_path_factory):
    """Every shipped model, briefly trained."""
    with render_figures(render_first=True):
        return build_shared_fixture(tmp_path_factory, "trained", *reproduce_all)


@pytest.fixture(scope="session")
def log_run(tmp_path_factory):
    """A directory with a lab's log.csv, and the run that was trained on it."""
    directory = tmp_path_factory.mktemp("lab")
    create_log().to_csv(directory / "log.csv", index=False)
    run_cli(
        "fit", "--config", "mlp", "--data.root", directory / "log.csv", "--model.lr", 0.01, "--out", directory / "run"
    )
    return directory


@pytest.fixture(scope="session")
def get_onnx_path(trained, tmp_path_factory):
    """A trained model's name → its export."""
    directory = tmp_path_factory.mktemp("exported")
    return cache(lambda name: export_run(trained / name, directory))


@pytest.fixture
def frames(monkeypatch):
    """The directory of whole camera frames, whose face detector is then the one in use."""
    directory = get_shared_path("camera-frames")
    monkeypatch.setenv("LIGHTNING_FER_DETECTOR", str(directory / "blaze_face_short_range.tflite"))
    return directory
