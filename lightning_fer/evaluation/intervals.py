"""95% intervals that resample groups of rows, which are samples or participants, and the seeds of a model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import stdtrit

_RESAMPLE_COUNT = 10_000
MIN_CI_PARTICIPANTS = 3
Interval = list[float] | None


class Statistic(NamedTuple):
    """A score of one run: `function` of the sum of `values[row_types]`."""

    rows: pd.DataFrame  # with the columns sample and participant
    row_types: np.ndarray  # [rows], indices into `values`
    values: np.ndarray  # [types, K]
    function: Callable[[np.ndarray], np.ndarray]  # [resamples, K] → [resamples]

    @classmethod
    def from_mean(cls, rows: pd.DataFrame, values: np.ndarray) -> "Statistic":
        """The mean of `values`, which has few distinct values."""
        distinct, row_types = np.unique(values, return_inverse=True)
        values_and_ones = np.column_stack([distinct, np.ones(len(distinct))])
        return cls(rows, row_types, values_and_ones, lambda sums: sums[:, 0] / sums[:, 1].clip(1))

    def count_row_types(self, unit: str, groups: pd.Index) -> sparse.csr_array:
        """Return [groups, types]. `groups` are the distinct values of the column `unit`."""
        coordinates = groups.get_indexer(self.rows[unit]), self.row_types
        return sparse.csr_array((np.ones(len(self.rows), np.int64), coordinates), (len(groups), len(self.values)))


StatisticsBySeed = Mapping[int | None, Statistic]


def bootstrap_intervals(name: str, statistic: Statistic, frames: bool) -> dict[str, Interval]:
    """Return percentile bootstrap intervals of one run's score."""

    def compute_interval(unit: str, groups: pd.Index) -> list[float]:
        return np.quantile(statistic.function(_resample_sums(statistic, unit, groups)), [0.025, 0.975]).tolist()

    return _collect_intervals(name, [statistic], frames, compute_interval)


def jackknife_intervals(
    name: str, runs: StatisticsBySeed, frames: bool, subtracted_runs: StatisticsBySeed | None = None
) -> dict[str, Interval]:
    """Return intervals of the mean score of `runs`, or of its difference from that of `subtracted_runs`.

    The groups and the seeds each have a jackknife standard error, and a t quantile for their own count. The two
    margins add in quadrature (Banerjee's interval). A percentile bootstrap covers too rarely with few of either.
    """

    def compute_interval(unit: str, groups: pd.Index) -> list[float]:
        terms = [_leave_out_groups(runs, unit, groups)]  # with independent seeds
        if subtracted_runs:
            subtracted = _leave_out_groups(subtracted_runs, unit, groups)
            terms = [terms[0] - subtracted] if runs.keys() == subtracted_runs.keys() else [terms[0], -subtracted]
        means = np.sum([term.mean(0) for term in terms], axis=0)
        margins = [_compute_margin(means[1:])]
        for scores in (term[:, 0] for term in terms if len(term) > 1):
            margins.append(_compute_margin((scores.sum() - scores) / (len(scores) - 1)))
        margin = np.linalg.norm(margins)
        return np.clip([means[0] - margin, means[0] + margin], -1 if subtracted_runs else 0, 1).tolist()

    return _collect_intervals(name, [*runs.values(), *(subtracted_runs or {}).values()], frames, compute_interval)


def _collect_intervals(
    name: str, statistics: list[Statistic], frames: bool, compute_interval: Callable[[str, pd.Index], list[float]]
) -> dict[str, Interval]:
    """If `frames` is true, rows of one recording are correlated, so both keys hold the participant-level interval."""

    def compute_unit_interval(unit: str, min_group_count: int) -> Interval:
        groups = pd.Index(pd.concat(statistic.rows[unit] for statistic in statistics).unique())
        return None if len(groups) < min_group_count or "" in groups else compute_interval(unit, groups)

    sample_ci = compute_unit_interval("sample", 2)
    participant_ci = compute_unit_interval("participant", MIN_CI_PARTICIPANTS)
    if sample_ci and participant_ci:  # few participants can agree by chance, so widen their interval to cover sample_ci
        participant_ci = [min(sample_ci[0], participant_ci[0]), max(sample_ci[1], participant_ci[1])]
    return {f"{name}_ci": participant_ci if frames else sample_ci, f"{name}_ci_participants": participant_ci}


def _resample_sums(statistic: Statistic, unit: str, groups: pd.Index) -> np.ndarray:
    """Return the resampled sums, [resamples, K].

    Groups with equal counts of each row type are interchangeable. Sampling how often each equivalence class occurs
    is therefore sufficient, and its cost does not grow with the number of frames.
    """
    histograms = statistic.count_row_types(unit, groups)
    rng = np.random.default_rng(0)
    _, representatives, counts = np.unique(
        histograms @ rng.integers(2**40, size=len(statistic.values)), return_index=True, return_counts=True
    )
    resamples = rng.multinomial(len(groups), counts / len(groups), _RESAMPLE_COUNT)  # [resamples, classes]
    return resamples.astype(float) @ (histograms[representatives] @ statistic.values)


def _leave_out_groups(runs: StatisticsBySeed, unit: str, groups: pd.Index) -> np.ndarray:
    """Return [seeds, 1 + groups], sorted by seed: the score on all rows, and then the score without each group."""
    scores = []
    for seed in sorted(runs, key=lambda seed: seed or 0):
        sums = runs[seed].count_row_types(unit, groups) @ runs[seed].values
        scores.append(runs[seed].function(np.vstack([sums.sum(0), sums.sum(0) - sums])))
    return np.array(scores)


def _compute_margin(leave_one_out_scores: np.ndarray) -> float:
    """Return the half-width of a 95% t interval with the jackknife standard error."""
    degrees_of_freedom = len(leave_one_out_scores) - 1
    return stdtrit(degrees_of_freedom, 0.975) * np.sqrt(degrees_of_freedom * leave_one_out_scores.var())
