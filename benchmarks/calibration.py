"""The accuracy gain of calibration, also from incomplete recordings. docs/calibration.md has the method."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from jsonargparse import auto_cli
from measurement import WORK_DIRECTORY, run_cli

from lightning_fer import Predictor

OUTPUT_DIRECTORY = WORK_DIRECTORY / "calibration"


def measure_calibration(table: Path, features: str = "AU*", seeds: int = 3, split: str = "test") -> None:
    """Print accuracies in percent, for each seed and as their mean.

    Args:
        table: One row per sample, with the columns participant, label and fold, and a class named neutral.
        features: The value of --data.features.
        seeds: Cross-validations to run.
        split: The participants that the incomplete recordings are evaluated on: test or validation.
    """
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    rows = pd.read_csv(table, dtype={"participant": str})
    results = {}
    for seed in range(1, seeds + 1):
        out = OUTPUT_DIRECTORY / str(seed)
        data = ("--data.root", table, "--data.features", features, "--data.columns.fold", "fold")
        run_cli("crossval", "--config=fea_plus", *data, "--seed", seed, "--calibrate=1", "--out", out)
        scores = pd.concat(_evaluate_participants(rows, out, split, np.random.default_rng(seed))).mean().to_dict()
        if split == "test":
            models = json.loads((out / "metrics.json").read_text())["models"]
            predictions = pd.concat(map(pd.read_csv, out.glob("fold_*/fea_plus/*/test/predictions.csv")))
            scores = {
                "all samples, uncalibrated": (predictions["label"] == predictions["predicted"]).mean(),
                "--calibrate 1, uncalibrated": models["fea_plus"]["accuracy"],
                "--calibrate 1": models["fea_plus_calibrated"]["accuracy"],
            } | scores
        results[f"seed {seed}"] = scores
    result = 100 * pd.DataFrame(results)
    print(result.assign(mean=result.mean(axis=1)).round(2).to_string())


def _evaluate_participants(rows: pd.DataFrame, out: Path, split: str, rng: np.random.Generator) -> list[pd.DataFrame]:
    """For each participant and calibration set, the calibrated and uncalibrated accuracy on the remaining samples."""
    results = []
    for number, fold in enumerate(json.loads((out / "folds.json").read_text()), 1):
        predictor = Predictor.load(out / f"fold_{number}/fea_plus")
        for participant in fold[split]:
            participant_rows = rows[rows["participant"] == participant]
            examples = participant_rows.groupby("label").sample(random_state=rng)
            neutral, others = examples[examples["label"] == "neutral"], examples[examples["label"] != "neutral"]
            recordings = {
                "every class": examples,
                "only neutral": neutral,
                "half the classes": examples.sample(len(examples) // 2, random_state=rng),
                "four fifths neutral": pd.concat([neutral] * 4 * len(others) + [others]),
            }
            scores = {}
            for description, recording in recordings.items():
                remaining = participant_rows.drop(recording.index.unique())
                models = {
                    f"{description}, uncalibrated": predictor,
                    description: predictor.calibrated(recording, recording["label"]),
                }
                scores |= {
                    name: (model(remaining).idxmax(axis=1) == remaining["label"]).mean()
                    for name, model in models.items()
                }
            results.append(pd.DataFrame([scores]))
    return results


if __name__ == "__main__":
    auto_cli(measure_calibration)
