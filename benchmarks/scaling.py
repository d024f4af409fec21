"""Scaling of time and memory: every command at three scales, and `predict` on long recordings."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from jsonargparse import auto_cli
from measurement import WORK_DIRECTORY, Measurement, run_cli

from lightning_fer.schema import FEA_NAMES

OUTPUT_DIRECTORY = WORK_DIRECTORY / "scaling"
FRAMES_PER_HOUR = 324_000


def measure_scaling(
    scales: tuple[float, ...] = (0.1, 1, 10), hours: tuple[int, ...] = (1, 10), image_size: int = 224
) -> None:
    """Print seconds and peak memory as Markdown tables.

    Args:
        scales: Sizes of the synthetic data, relative to EmoHeVRDB.
        hours: Lengths of the recordings, at 90 Hz.
        image_size: The backbone's input size. A smaller one saves time, and does not change the data loading.
    """
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    columns = [_measure_commands(scale, image_size) for scale in scales]
    print(f"| Command | {' | '.join(f'Scale {scale:g}' for scale in scales)} |\n|---|{'--:|' * len(scales)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(_format_cell(column[name]) for column in columns)} |", flush=True)
    for length in hours:
        recording = _write_recording(length)
        measurement = run_cli(
            "predict",
            "--ckpt_path",
            OUTPUT_DIRECTORY / f"{scales[0]}/mlp",
            "--data.root",
            recording,
            "--out",
            OUTPUT_DIRECTORY / "predicted",
        )
        print(
            f"predict, {length} h at 90 Hz ({recording.stat().st_size / 2**20:,.0f} MB): {_format_cell(measurement)}",
            flush=True,
        )
        recording.unlink()


def _measure_commands(scale: float, image_size: int) -> dict[str, Measurement]:
    out = OUTPUT_DIRECTORY / str(scale)
    data, mlp, image, fusion = ("--data.root", out / "data"), out / "mlp", out / "image", out / "fusion"
    fit = "fit", *data, "--trainer.max_epochs=1"
    parts = "--model.image_ckpt", image, "--model.fea_ckpt", mlp, "--model.cache", out / "cache"
    commands = {
        "synth": ("synth", "--scale", scale, "--out", out / "data"),
        "inspect": ("inspect", *data),
        "fit mlp": (*fit, "--config=mlp", "--out", mlp),
        "fit image": (*fit, "--config=image", f"--model.image_size={image_size}", "--out", image),
        "fit fusion": (*fit, "--config=intermediate_cross_attention", *parts, "--out", fusion),
        "validate mlp": ("validate", *data, "--ckpt_path", mlp),
        "test fusion": ("test", *data, "--ckpt_path", fusion),
        "predict mlp": ("predict", *data, "--ckpt_path", mlp),
        "report": ("report", fusion, "--out", out / "report"),
        "baselines": ("baselines", *data, "--config=baselines_small", "--out", out / "baselines"),
        "reproduce mlp": (
            "reproduce",
            *data,
            "--stages=mlp",
            "--overrides.mlp.trainer.max_epochs=1",
            "--out",
            out / "reproduce",
        ),
        "crossval mlp": (
            "crossval",
            *data,
            "--config=mlp",
            "--overrides.mlp.trainer.max_epochs=1",
            "--out",
            out / "crossval",
        ),
        "export fusion": ("export", "--ckpt_path", fusion, "--out", out / "model.onnx"),
    }
    return {name: run_cli(*command) for name, command in commands.items()}


def _write_recording(hours: int) -> Path:
    """70 weights of seven digits, as a Unity logger writes them."""
    names = [*FEA_NAMES, *(f"Tongue{number}" for number in range(7))]
    rows = (
        pd.DataFrame(np.random.default_rng(0).random((9000, 70)) ** 3)
        .to_csv(index=False, header=False, float_format="%.7g")
        .splitlines()
    )
    with (OUTPUT_DIRECTORY / "recording.csv").open("w") as file:
        print("Timestamp", *names, sep=",", file=file)
        file.writelines(f"{frame / 90:.4f},{rows[frame % len(rows)]}\n" for frame in range(hours * FRAMES_PER_HOUR))
    return OUTPUT_DIRECTORY / "recording.csv"


def _format_cell(measurement: Measurement) -> str:
    return f"{measurement.seconds:.1f} s, {measurement.megabytes / 1024:.1f} GB"


if __name__ == "__main__":
    auto_cli(measure_scaling)
