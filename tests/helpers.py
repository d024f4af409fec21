"""Running the real command line, in this process or in one of its own."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from lightning_fer.cli import main
from lightning_fer.data.config import DataConfig
from lightning_fer.data.labeling import validate_samples
from lightning_fer.data.reading import read_samples
from lightning_fer.schema import FEA_NAMES

TESTS = Path(__file__).parent
SHARED = TESTS.parents[1] / "shared" / "data"
TINY_BACKBONE = {
    "backbone": "test_efficientnet",
    "pretrained": False,
    "image_size": 32,
    "train_from": ["classifier", "conv_head", "blocks.4", "blocks.2", "all", "all"],
}
# The image config on that backbone, for one epoch in each phase.
TINY_IMAGE = (
    *("--config", "image", "--model.epochs", "[1, 1, 1, 1, 1, 1]"),
    *(f"--model.{name}={value}".replace("False", "false") for name, value in TINY_BACKBONE.items()),
)
LAB_CLASSES = {"Smile": 32, "Frown": 0, "Jaw open": 24, "Rest": None}  # the activation that each raises


def run_cli(*args):
    """Returns what the command printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, args)))
    return output.getvalue()


def run_expecting_error(*args):
    """Returns the command's error message."""
    with pytest.raises(SystemExit) as end:
        run_cli(*args)
    assert isinstance(end.value.code, str), "expected a message, and exit status 1"
    return end.value.code


def start_subprocess(*args, **options):
    environment = os.environ | {"PYTHONPATH": str(TESTS)} | options.pop("env", {})
    command = [sys.executable, "-m", "lightning_fer", *map(str, args)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def run_subprocess(*args, **options):
    process = start_subprocess(*args, **options)
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


def get_fusion_args(trained):
    return (
        "--model.image_ckpt",
        trained / "image",
        "--model.fea_ckpt",
        trained / "mlp",
        "--model.cache",
        trained / "cache",
    )


def load_weights(run_directory, name="best.ckpt"):
    return torch.load(run_directory / name, weights_only=True, map_location="cpu")["state_dict"]


def assert_same_weights(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def load_predictions(directory):
    return pd.read_csv(directory / "predictions.csv", dtype={"participant": str}, keep_default_na=False, na_values=[""])


def load_metrics(directory):
    return json.loads((directory / "metrics.json").read_text(encoding="utf-8"))


def get_shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"the real data set {name} is not beside the checkout")
    return SHARED / name


def load_centered_frames(directory):
    """The camera frames as BGR, by name, shifted so that each face is in one position, as in a video."""
    return {
        box.file: np.roll(np.asarray(Image.open(directory / box.file))[..., ::-1], 640 - box.x - box.w // 2, axis=1)
        for box in pd.read_csv(directory / "boxes.csv").sort_values("file").itertuples()
    }


def create_log(participant_count=5, frames=48, seed=0):
    """A lab's own study of four classes, at 10 Hz. Each participant's eleventh frame has lost tracking."""
    rng = np.random.default_rng(seed)
    labels = np.tile(np.repeat(list(LAB_CLASSES), frames // 4), participant_count)
    values = rng.uniform(0, 0.2, (len(labels), 63))
    for label, raised in LAB_CLASSES.items():
        values[labels == label, raised or 0] += 0.7 * (raised is not None)
    values[10::frames] = 0
    metadata = {
        "Timestamp": np.arange(len(labels)) / 10,
        "Participant": np.repeat([f"P{n}" for n in range(participant_count)], frames),
    }
    return pd.concat([pd.DataFrame(metadata), pd.DataFrame(values.round(4), columns=FEA_NAMES)], axis=1).assign(
        Label=labels
    )


def read_validated_samples(path, **options):
    return validate_samples(read_samples(DataConfig(str(path), **options)))


def write_log(log, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    log.to_csv(path, index=False)
    return path


def load_real_log():
    return pd.read_csv(get_shared_path("quest-pro-log") / "FaceExpressionData.csv", encoding="utf-8-sig")


def export_run(run_directory, directory):
    """The run as an .onnx file in the directory."""
    run_cli("export", "--ckpt_path", run_directory, "--out", path := Path(directory, f"{run_directory.name}.onnx"))
    return path


def start_without_torch(*args, **options):
    """As in the install without torch: only what requirements-light.txt brings can be imported."""
    command = [sys.executable, TESTS / "light.py", *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
