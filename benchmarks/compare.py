"""Times lightning-fer and the reference implementations, alternating. docs/speed.md describes the method."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Literal

import yaml
from jsonargparse import auto_cli
from measurement import BENCHMARK_DIRECTORY, WORK_DIRECTORY, Measurement, measure, run_cli, run_script

from lightning_fer.utils.config_files import read_config

DATA, RUNS, MODELS = WORK_DIRECTORY / "data", WORK_DIRECTORY / "runs", WORK_DIRECTORY / "models"
IMAGE_COUNT, PAIR_COUNT, VALIDATION_COUNT = 2030, 1928, 770
PHASE_EPOCHS = (20, 20, 20, 20, 50)  # the sixth does the work of the fifth
FUSION_EPOCHS = {"late": 400, "intermediate": 77}
# Only parameters whose candidates share no computation are reduced, so the ratio equals that of the full grids.
REDUCED_GRIDS = {
    "logistic_regression": {"C": [0.1], "class_weight": ["balanced"]},
    "svm": {"C": [0.05], "tol": [1e-3]},
    "random_forest": {"max_depth": [10], "class_weight": ["balanced"]},
    "gradient_boosting": {"learning_rate": [0.1], "max_depth": [3], "max_features": ["sqrt", "log2"]},
}

Row = tuple[str, Measurement, Measurement | None]  # workload, lightning-fer, reference
Name = Literal["image", "short", "fusions", "mlp", "lstm", "grids", "latency", "help", "lightning", "head", "reproduce"]


def ensure_data() -> None:
    if not (DATA / "emoji-hero-vr-db-dfea").exists():
        run_cli("synth", "--out", DATA, "--sequences", "true")


def extrapolate_recipe(measurement: Measurement) -> Measurement:
    """Extrapolate a few timed steps of each phase to all 130 epochs."""
    work = {f"train {phase}": epochs * IMAGE_COUNT for phase, epochs in enumerate(PHASE_EPOCHS, 1)}
    cached_validation = {
        f"validation {phase}": (epochs - 1) * VALIDATION_COUNT for phase, epochs in enumerate(PHASE_EPOCHS, 1)
    }
    cached_validation = {
        section: count for section, count in cached_validation.items() if section in measurement.timings
    }
    work |= cached_validation | {"validation": sum(PHASE_EPOCHS) * VALIDATION_COUNT - sum(cached_validation.values())}
    return measurement.extrapolate(
        work | ({"between epochs": sum(PHASE_EPOCHS) - 1} if "between epochs" in measurement.timings else {})
    )


@dataclass
class Benchmark:
    accelerator: str
    steps: int
    full_grids: bool
    keras_python: Path
    photos: Path | None

    def run_keras(self, work: str, data: Path | None = DATA) -> Measurement:
        if not self.keras_python.exists():
            subprocess.run([sys.executable, "-m", "venv", self.keras_python.parents[1]], check=True)
            subprocess.run(
                [self.keras_python, "-m", "pip", "install", "-q", "tensorflow-cpu==2.15.*", "pandas"], check=True
            )
        return measure(self.keras_python, BENCHMARK_DIRECTORY / "reference_keras.py", work, data, self.steps)

    @cached_property
    def models(self) -> Path:
        """The directory of the models to fuse and export. They train for one step, which does not affect speed."""
        short = (
            "--data.root",
            DATA,
            "--trainer.max_epochs=1",
            "--trainer.limit_train_batches=1",
            "--trainer.limit_val_batches=1",
        )
        if not (MODELS / "image.onnx").exists():
            for name in ("mlp", "image"):
                run_cli("fit", "--config", name, *short, "--out", MODELS / name)
            run_cli("export", "--ckpt_path", MODELS / "image", "--out", MODELS / "image.onnx")
        return MODELS

    def time_image_model(self, accelerator: str, epochs: int, steps: int) -> Measurement:
        limits = f"--trainer.limit_train_batches={steps}", f"--trainer.limit_val_batches={steps}"
        options = (
            f"--model.epochs={[epochs] * 5 + [0]}",
            f"--trainer.accelerator={accelerator}",
            "--trainer.callbacks=timing_callbacks.PhaseTimer",
        )
        measurement = run_cli("fit", "--config=image", "--data.root", DATA, "--runs", RUNS, *limits, *options)
        return extrapolate_recipe(measurement)

    def measure_image(self) -> Iterator[Row]:
        yield (
            "Image model, six phases",
            self.time_image_model("cpu", 2, self.steps),
            extrapolate_recipe(self.run_keras("image")),
        )

    def measure_short(self) -> Iterator[Row]:
        actual = run_cli(
            "fit", "--config=image_short", "--data.root", self.photos, "--runs", RUNS, "--trainer.accelerator=cpu"
        )
        yield "image_short on photographs, whole process", actual, self.run_keras("short", self.photos)

    def measure_lightning(self) -> Iterator[Row]:
        if self.accelerator == "cpu":
            size, actual = (2, self.steps), self.time_image_model("cpu", 2, self.steps)
        else:
            size, actual = (4, IMAGE_COUNT), run_cli("fit", "--config=image", "--data.root", DATA, "--runs", RUNS)
        reference = extrapolate_recipe(run_script("reference_lightning.py", DATA, self.accelerator, *size))
        yield f"Image model against plain Lightning ({self.accelerator})", actual, reference

    def measure_head(self) -> Iterator[Row]:
        """As `reproduce` trains it: the mean over 100 epochs, with their validation and saving."""
        head = {"model.patience": None, "trainer.max_epochs": 100, "trainer.callbacks": "timing_callbacks.EpochTimer"}
        overrides = {"late_cross_attention": head, "image": {"model.image_size": 32, "trainer.max_epochs": 1}}
        options = "--stages=late_cross_attention", f"--overrides={json.dumps(overrides)}"
        yield (
            "An epoch of a late head",
            run_cli("reproduce", "--data.root", DATA, "--out", RUNS, *options).get_item_time("epoch"),
            None,
        )

    def measure_fusions(self) -> Iterator[Row]:
        parts = (
            "--model.image_ckpt",
            self.models / "image",
            "--model.fea_ckpt",
            self.models / "mlp",
            "--model.cache",
            RUNS / "cache",
        )
        fit = "fit", "--data.root", DATA, "--runs", RUNS, *parts, "--model.patience=null", "--trainer.accelerator=cpu"
        late, intermediate = (
            run_cli(*fit, f"--config={name}_cross_attention", f"--trainer.max_epochs={epochs}")
            for name, epochs in FUSION_EPOCHS.items()
        )
        work = {
            f"{section} {name}": epochs * count
            for name, epochs in FUSION_EPOCHS.items()
            for section, count in (("train", PAIR_COUNT), ("validation", VALIDATION_COUNT))
        }
        yield "Both cross-attention fusions", late + intermediate, self.run_keras("fusions").extrapolate(work)

    def measure_mlp(self) -> Iterator[Row]:
        actual, reference = run_script("workloads.py", "mlp", DATA, RUNS), self.run_keras("mlp")
        yield "MLP, 43 epochs, without imports", actual.get_item_time("mlp"), reference.get_item_time("mlp")
        yield "MLP, whole process", actual, reference

    def measure_lstm(self) -> Iterator[Row]:
        actual, reference = run_script("workloads.py", "lstm", DATA, RUNS), self.run_keras("lstm")
        yield "LSTM, 30 epochs, without imports", actual.get_item_time("lstm"), reference.get_item_time("lstm")
        yield "LSTM, whole process", actual, reference

    def measure_grids(self) -> Iterator[Row]:
        grids = {
            name: grid | ({} if self.full_grids else REDUCED_GRIDS[name])
            for name, grid in read_config("baselines").items()
        }
        (WORK_DIRECTORY / "grids.yaml").write_text(yaml.safe_dump(grids))
        actual = run_cli("baselines", "--data.root", DATA, "--config", WORK_DIRECTORY / "grids.yaml", "--out", RUNS)
        reference = run_script(
            "reference_sklearn.py", DATA, WORK_DIRECTORY / "grids.yaml", WORK_DIRECTORY / "winners.json"
        )
        for name, reference_winner in json.loads((WORK_DIRECTORY / "winners.json").read_text()).items():
            winner = json.loads((RUNS / name / "version_0/winner.json").read_text())["parameters"]
            if winner | reference_winner != winner:
                print(f"The winners of {name} differ: ours is {winner}, GridSearchCV's {reference_winner}.")
        yield f"The four grid searches ({'full' if self.full_grids else 'sub-grids'})", actual, reference

    def measure_latency(self) -> Iterator[Row]:
        actual, reference = run_script("workloads.py", "latency", DATA, self.models), self.run_keras("latency")
        yield "One image through the exported model", actual.get_item_time("image"), reference.get_item_time("image")
        yield "One FEA vector through Predictor", actual.get_item_time("fea"), reference.get_item_time("fea")

    def measure_help(self) -> Iterator[Row]:
        for flag in ("--help", "--version"):
            yield flag, run_cli(flag), None

    def measure_reproduce(self) -> Iterator[Row]:
        yield "reproduce, all models", run_cli("reproduce", "--data.root", DATA, "--out", RUNS), None


def compare(
    rows: list[Name] | None = None,
    repeats: int = 3,
    accelerator: Literal["cpu", "gpu"] = "cpu",
    steps: int = 5,
    full_grids: bool = False,
    keras_python: Path = WORK_DIRECTORY / "keras/bin/python",
    photos: Path | None = None,
) -> None:
    """Print medians, ranges, ratios and peak memory as a Markdown table.

    Args:
        rows: What to time. By default, everything that suits the accelerator.
        repeats: Runs of each implementation.
        accelerator: With gpu, the image model against plain Lightning, a late head, and the whole of `reproduce`.
        steps: Timed steps in each phase on a CPU.
        full_grids: Search the paper's whole grids, which takes GridSearchCV most of an hour on two cores.
        keras_python: The Python of a venv with TensorFlow 2.15, which is created if it is missing.
        photos: Real photographs in EmoHeVRDB's layout, on which both train image_short in full.
    """
    default_rows: list[Name] = ["image", "fusions", "mlp", "lstm", "grids", "latency", "help", "lightning"]
    default_rows += ["short"] if photos else []
    benchmark = Benchmark(accelerator, steps, full_grids, keras_python, photos)
    measurements = {}
    ensure_data()
    for name in (rows or (default_rows if accelerator == "cpu" else ["lightning", "head", "reproduce"])) * repeats:
        shutil.rmtree(RUNS, ignore_errors=True)
        for work, actual, reference in getattr(benchmark, f"measure_{name}")():
            reference_duration = reference and _format_duration(reference.seconds)
            print(f"{work}: {_format_duration(actual.seconds)}, reference {reference_duration}", file=sys.stderr)
            measurements.setdefault(work, []).append((actual, reference))
    paper = [
        measurements.get(work, [])
        for work in ("MLP, whole process", "Image model, six phases", "Both cross-attention fusions")
    ]
    if all(paper):
        measurements["The whole paper"] = [
            tuple(a + b + c for a, b, c in zip(*run, strict=True)) for run in zip(*paper, strict=False)
        ]
    print("| Workload | Ours | Reference | Ratio |\n|---|---|---|--:|")
    for work, pairs in measurements.items():
        actual, reference = zip(*pairs, strict=True)
        ratio = (
            f"{median(run.seconds for run in reference) / median(run.seconds for run in actual):.2f}×"
            if reference[0]
            else ""
        )
        print(f"| {work} | {_format_cell(actual)} | {_format_cell(reference) if reference[0] else ''} | {ratio} |")


def _format_duration(seconds: float) -> str:
    unit, size = next(
        (unit, size) for unit, size in (("h", 3600), ("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= size
    )
    return f"{seconds / size:.{3 if seconds / size < 999 else 4}g} {unit}"


def _format_cell(measurements: tuple[Measurement, ...]) -> str:
    seconds = [run.seconds for run in measurements]
    half_range = f" ±{(max(seconds) - min(seconds)) / 2 / median(seconds):.0%}" if len(measurements) > 1 else ""
    gpu_megabytes = max(run.gpu_megabytes for run in measurements)
    memory = f"{max(run.megabytes for run in measurements) / 1024:.1f} GB"
    gpu_memory = f", {gpu_megabytes / 1024:.1f} GB on the GPU" if gpu_megabytes else ""
    return f"{_format_duration(median(seconds))}{half_range}, {memory}{gpu_memory}"


if __name__ == "__main__":
    auto_cli(compare)
