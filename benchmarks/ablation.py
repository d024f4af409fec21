"""One `reproduce --variants` of the MLP, against a separate `fit` and `test` command for each of its runs."""

import json
import shutil
from pathlib import Path

from jsonargparse import auto_cli
from measurement import WORK_DIRECTORY, run_cli

OUTPUT_DIRECTORY = WORK_DIRECTORY / "ablation"
VARIANTS = {
    "Upper face": {"data.features": "upper_face"},
    "Lower face": {"data.features": "lower_face"},
    "No dropout": {"model.dropout": 0},
    "One hidden layer": {"model.hidden": "[128]"},
    "Standardized": {"model.standardize": "true"},
}
FIRST_SEED = 42


def measure_ablation(data: Path | None = None, variants: int = 5, seeds: int = 5, jobs: int = -1) -> None:
    """Print both wall times and their ratio. The ablation also trains the base, which the separate commands omit.

    Args:
        data: EmoHeVRDB, or data in its layout. By default a synthetic data set of its size.
        variants: How many of the five variants to run.
        seeds: Seeds of each variant.
        jobs: The value of --jobs for the ablation.
    """
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    OUTPUT_DIRECTORY.mkdir(parents=True)
    if data is None:
        data = OUTPUT_DIRECTORY / "data"
        run_cli("synth", "--out", data)
    selected = dict(list(VARIANTS.items())[:variants])
    variants_path, out = OUTPUT_DIRECTORY / "variants.yaml", OUTPUT_DIRECTORY / "ablation"
    variants_path.write_text(json.dumps(selected))
    options = "--stages", "mlp", "--variants", variants_path, "--seeds", seeds, "--seed", FIRST_SEED, "--jobs", jobs
    ablation_seconds = run_cli("reproduce", "--data.root", data, *options, "--out", out).seconds
    models = json.loads((out / "metrics.json").read_text())["models"]

    separate_seconds = 0.0
    for name, overrides in selected.items():
        flags = [f"--{option}={value}" for option, value in overrides.items()]
        accuracies = []
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            run = OUTPUT_DIRECTORY / "separate" / name / str(seed)
            fit = run_cli("fit", "--config=mlp", "--data.root", data, "--seed_everything", seed, *flags, "--out", run)
            separate_seconds += fit.seconds + run_cli("test", "--ckpt_path", run, "--data.root", data).seconds
            accuracies.append(json.loads((run / "test/metrics.json").read_text())["models"]["mlp"]["accuracy"])
        ablation_accuracy = models[f"mlp ({name})"]["accuracy"]
        print(f"{name}: {ablation_accuracy:.2%} in the ablation, {sum(accuracies) / seeds:.2%} separately")
    print(f"Ablation, {(len(selected) + 1) * seeds} runs: {ablation_seconds:.1f} s")
    print(f"Separate commands, {len(selected) * seeds} runs: {separate_seconds:.1f} s")
    print(f"Ratio: {ablation_seconds / separate_seconds:.2f}")


if __name__ == "__main__":
    auto_cli(measure_ablation)
