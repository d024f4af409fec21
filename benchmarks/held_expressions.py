"""Accuracy of sequence models that were trained on onsets, while the expression is held. On synthetic sequences."""

from pathlib import Path

import numpy as np
from jsonargparse import auto_cli
from measurement import WORK_DIRECTORY, run_cli

from lightning_fer import Predictor, SequenceData
from lightning_fer.data.inputs import SEQUENCE
from lightning_fer.schema import SEQUENCE_LENGTH

OUTPUT_DIRECTORY = WORK_DIRECTORY / "held_expressions"
MODELS = {
    "lstm": ("--config", "lstm"),
    "sequence_plus": ("--config", "sequence_plus"),
    "sequence_plus without held windows": ("--config", "sequence_plus", "--model.hold", 0),
}
HELD_FRAME_COUNTS = (0, 10, 20, 30)
TRACKER_NOISE = 0.02  # as in the synthetic sequences


def measure_held_accuracy(data: Path | None = None, seeds: int = 3) -> None:
    """Print each model's mean test accuracy, after the last frame has been held for up to a second.

    Args:
        data: Sequences in EmoHeVRDB's layout. By default a synthetic data set of its size.
        seeds: Runs of each model.
    """
    if data is None:
        data = OUTPUT_DIRECTORY / "data"
        run_cli("synth", "--out", data, "--sequences", "true")
    module = SequenceData(root=data)
    module.setup("test")
    examples = module.prepared.examples["test"]
    onsets = SEQUENCE.load(examples, np.arange(len(examples)))
    is_active = onsets.std(1, keepdims=True) > TRACKER_NOISE / 4
    noise = np.random.default_rng(0).normal(0, TRACKER_NOISE, onsets.shape) * is_active
    recordings = np.concatenate([onsets, (onsets[:, -1:] + noise).clip(0, 1)], 1)
    print("Held for", *(f"{count / SEQUENCE_LENGTH:.2f} s" for count in HELD_FRAME_COUNTS), sep=" | ")
    for name, options in MODELS.items():
        accuracies = []
        for seed in range(seeds):
            run = OUTPUT_DIRECTORY / name / str(seed)
            run_cli("fit", *options, "--data.root", data, "--seed_everything", seed, "--out", run)
            predictor = Predictor.load(run)
            windows = (recordings[:, count : count + SEQUENCE_LENGTH] for count in HELD_FRAME_COUNTS)
            accuracies.append(
                [(predictor(window).idxmax(axis=1) == examples.table["label"]).mean() for window in windows]
            )
        print(name, *(f"{100 * accuracy:.1f}" for accuracy in np.mean(accuracies, 0)), sep=" | ", flush=True)


if __name__ == "__main__":
    auto_cli(measure_held_accuracy)
