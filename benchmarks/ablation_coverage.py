"""How often the ablation table's 95% interval contains the true difference. docs/ablations.md has the results."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jsonargparse import auto_cli
from scipy.special import ndtr

from lightning_fer.evaluation.ablation import compute_paired_difference
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.evaluation.predictions import Predictions

BASE_MEAN, VARIANT_MEAN = 0.9, 0.7
SHARED_PARTICIPANT_SD, SHARED_SAMPLE_SD = 0.4, 1.0


class Scenario(NamedTuple):
    """A prediction is right if a sum of normal effects is positive. These are the SDs of one model's own effects."""

    participant: float
    seed: float
    sample: float  # the same for all seeds
    noise: float  # of each prediction


SCENARIOS = {
    "noise only": Scenario(0, 0, 0.3, 0.4),
    "participants differ": Scenario(0.3, 0.02, 0.3, 0.4),
    "seeds differ": Scenario(0.02, 0.25, 0.3, 0.4),
    "both differ": Scenario(0.3, 0.15, 0.3, 0.4),
}


def measure_coverage(repetitions: int = 2000, participants: int = 8, seeds: int = 3, samples: int = 47) -> None:
    """Print the coverage in % and the mean width in points, also for a percentile bootstrap of participants and seeds.

    Args:
        repetitions: Simulated experiments for each scenario.
        participants: Test participants.
        seeds: Runs of each model.
        samples: Samples of each participant.
    """
    results = {}
    for name, scenario in SCENARIOS.items():
        rng = np.random.default_rng(0)
        total_sd = np.linalg.norm([SHARED_PARTICIPANT_SD, SHARED_SAMPLE_SD, *scenario])
        true_difference = ndtr(VARIANT_MEAN / total_sd) - ndtr(BASE_MEAN / total_sd)
        intervals: dict[str, list] = {"ablation table": [], "percentile bootstrap": []}
        for _ in range(repetitions):
            base, variant = simulate_experiment(scenario, (seeds, participants, samples), rng)
            difference = compute_paired_difference(create_model(variant), create_model(base))
            intervals["ablation table"].append(difference["difference_ci_participants"])
            intervals["percentile bootstrap"].append(bootstrap_difference(variant.mean(2) - base.mean(2), rng))
        results[name] = {}
        for method, bounds in intervals.items():
            low, high = np.transpose(bounds)
            results[name][method, "coverage"] = np.mean((low <= true_difference) & (true_difference <= high))
            results[name][method, "width"] = np.mean(high - low)
    print((100 * pd.DataFrame(results).T).round(1).to_string())


def simulate_experiment(scenario: Scenario, shape: tuple[int, int, int], rng: np.random.Generator) -> list[np.ndarray]:
    """Return which predictions of the base and of the variant are right, as [seeds, participants, samples]."""
    seed_count, participant_count, _ = shape
    shared = rng.normal(0, SHARED_PARTICIPANT_SD, (participant_count, 1)) + rng.normal(0, SHARED_SAMPLE_SD, shape[1:])
    effect_shapes = (participant_count, 1), (seed_count, 1, 1), shape[1:], shape
    return [
        mean + shared + sum(rng.normal(0, sd, size) for sd, size in zip(scenario, effect_shapes, strict=True)) > 0
        for mean in (BASE_MEAN, VARIANT_MEAN)
    ]


def create_model(is_correct: np.ndarray) -> Predictions:
    _, participant_count, sample_count = is_correct.shape
    indices = np.arange(participant_count * sample_count)
    rows = pd.DataFrame({"sample": indices, "participant": indices // sample_count, "label": True})
    runs = [
        Predictions(Path(), PredictionMetadata("model", seed=seed), rows.assign(predicted=values.ravel()), None)
        for seed, values in enumerate(is_correct)
    ]
    return Predictions(Path(), runs[0].metadata, runs[0].table, None, members=runs)


def bootstrap_difference(differences: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`differences` is [seeds, participants]."""
    seed_weights, participant_weights = (
        rng.multinomial(count, np.full(count, 1 / count), 2000) / count for count in differences.shape
    )
    return np.quantile((seed_weights @ differences * participant_weights).sum(1), [0.025, 0.975])


if __name__ == "__main__":
    auto_cli(measure_coverage)
