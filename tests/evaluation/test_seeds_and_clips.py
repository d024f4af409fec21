"""Scores over seeds and clips, and the ablation's interval, compared with NumPy's and SciPy's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from lightning_fer.evaluation.ablation import compute_paired_difference
from lightning_fer.evaluation.comparisons import compare_models
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.evaluation.predictions import Predictions
from lightning_fer.evaluation.scores import compute_scores
from lightning_fer.evaluation.seeds import merge_seeds


def create_model(is_correct):
    """`is_correct` is [seeds, participants, samples]."""
    seed_count, participant_count, sample_count = is_correct.shape
    indices = np.arange(participant_count * sample_count)
    labels = np.array(["a", "b", "c"])[indices % 3]
    rows = pd.DataFrame({"sample": indices.astype(str), "participant": (indices // sample_count).astype(str)})
    runs = []
    for seed in range(seed_count):
        table = rows.assign(
            view="", label=labels, predicted=np.where(is_correct[seed].ravel(), labels, np.roll(labels, 1))
        )
        probabilities = pd.get_dummies(table["predicted"], dtype=float)
        runs.append(Predictions(Path(), PredictionMetadata("model", recipe="shared", seed=seed), table, probabilities))
    return merge_seeds(runs)[0]


def compute_t_margin(values):
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


@settings(max_examples=10)
@given(seed=st.integers(0, 999), seed_count=st.integers(2, 4), participant_count=st.integers(3, 9))
def test_paired_interval_combines_the_t_intervals_of_participants_and_seeds(seed, seed_count, participant_count):
    base, variant = np.random.default_rng(seed).random((2, seed_count, participant_count, 12)) < 0.7
    differences = variant.astype(int) - base
    group_margin = max(compute_t_margin(differences.mean((0, 2))), compute_t_margin(differences.mean(0).ravel()))
    margin = np.hypot(group_margin, compute_t_margin(differences.mean((1, 2))))
    expected = np.clip(differences.mean() + np.array([-margin, margin]), -1, 1)
    models = create_model(variant), create_model(base)
    models[0].members.reverse()  # runs are paired by seed, and not by order
    for result in (compute_paired_difference(*models), compare_models(*models)):
        assert result["difference"] == pytest.approx(differences.mean())
        assert result["difference_ci_participants"] == pytest.approx(expected)


def test_unequal_seed_counts_are_independent_sources_of_variance():
    rng = np.random.default_rng(0)
    base, variant = rng.random((5, 8, 12)) < 0.7, rng.random((3, 8, 12)) < 0.6
    differences = variant.mean(0) - base.mean(0)
    margins = [compute_t_margin(values) for values in (differences.ravel(), variant.mean((1, 2)), base.mean((1, 2)))]
    expected = differences.mean() + np.linalg.norm(margins) * np.array([-1, 1])
    for compare in (compute_paired_difference, compare_models):
        assert compare(create_model(variant), create_model(base))["difference_ci"] == pytest.approx(expected)


def test_paired_interval_covers_with_three_seeds_and_eight_participants():
    """Both models have the same expected accuracy. Pooling the seeds' rows would cover far less often."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(40):
        rates = 0.5 + rng.normal(0, 0.08, (2, 3, 1, 1)) + rng.normal(0, 0.08, (2, 1, 8, 1))
        models = map(create_model, rng.random((2, 3, 8, 30)) < rates)
        low, high = compute_paired_difference(*models)["difference_ci_participants"]
        covered.append(low <= 0 <= high)
    assert np.mean(covered) >= 0.95


@settings(max_examples=10)
@given(seed=st.integers(0, 999), seed_count=st.integers(2, 4))
def test_scores_of_several_seeds_are_their_mean(seed, seed_count):
    model = create_model(np.random.default_rng(seed).random((seed_count, 4, 9)) < 0.6)
    pairs = [(run.table["label"], run.table["predicted"]) for run in model.members]
    scores = compute_scores(model)
    assert scores["accuracy"] == pytest.approx(np.mean([metrics.accuracy_score(*pair) for pair in pairs]))
    assert scores["macro_f1"] == pytest.approx(np.mean([metrics.f1_score(*pair, average="macro") for pair in pairs]))
    np.testing.assert_allclose(scores["confusion"], np.mean([metrics.confusion_matrix(*pair) for pair in pairs], 0))
    for name in ("accuracy", "macro_f1"):
        assert scores[f"{name}_ci"][0] < scores[name] < scores[f"{name}_ci"][1]


@settings(max_examples=15)
@given(seed=st.integers(0, 999), lengths=st.lists(st.integers(2, 6), min_size=1, max_size=9), by_trial=st.booleans())
def test_clip_accuracy_uses_mean_probabilities(seed, lengths, by_trial):
    """Each clip is a file, or else a trial whose number restarts in each of three files."""
    rng = np.random.default_rng(seed)
    clips = [rng.dirichlet(np.ones(3), length) for length in lengths]
    labels = rng.integers(3, size=len(clips))
    clip_indices = np.repeat(np.arange(len(clips)), lengths)
    files = clip_indices % 3 if by_trial else clip_indices
    probabilities = pd.DataFrame(np.vstack(clips), columns=list("abc"))
    table = pd.DataFrame({"sample": [f"log{file}:{row}" for row, file in enumerate(files)]}).assign(
        participant="P1",
        view="",
        label=probabilities.columns[labels[clip_indices]],
        predicted=probabilities.idxmax(axis=1),
    )
    if by_trial:
        table["trial"] = (clip_indices // 3).astype(str)
    run = Predictions(Path(), PredictionMetadata("model", frames=True), table, probabilities)
    scores = compute_scores(run)
    assert scores["clips"] == len(clips)
    assert scores["clip_accuracy"] == pytest.approx(np.mean([clip.mean(0).argmax() for clip in clips] == labels))
    one_table = table.drop(columns="trial", errors="ignore").assign(
        sample=[f"log:{row}" for row in table.index], label=np.where(table.index, "a", "b")
    )
    assert compute_scores(replace(run, table=one_table))["clip_accuracy"] is None
