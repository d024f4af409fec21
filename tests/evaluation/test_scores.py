"""Scores and intervals, compared with scikit-learn's and SciPy's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap
from sklearn import metrics

from lightning_fer.evaluation.comparisons import compare_models
from lightning_fer.evaluation.importance import compute_permutation_importance
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.evaluation.predictions import Predictions, read_predictions, write_predictions
from lightning_fer.evaluation.scores import compute_scores
from lightning_fer.utils.text import normalize_class_name


def create_imbalanced_predictions(seed, sample_count, class_count, views=("central", "side")):
    """Some classes are rare, or absent, or never predicted. The two views of a sample tend to agree."""
    rng, names = np.random.default_rng(seed), [f"c{n}" for n in range(class_count)]
    labels = np.repeat(
        np.random.default_rng(class_count).choice(
            class_count, sample_count, p=np.random.default_rng(sample_count).dirichlet(np.full(class_count, 0.5))
        ),
        len(views),
    )
    logits = (
        1.5 * np.eye(class_count)[labels]
        + rng.normal(0, 1.5, class_count)
        + rng.normal(0, 0.3, (len(labels), class_count))
    )
    logits += np.repeat(rng.normal(size=(sample_count, class_count)), len(views), 0)
    probabilities = pd.DataFrame(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), columns=names)
    numbers = np.repeat(np.arange(sample_count), len(views))
    table = pd.DataFrame(
        {"sample": numbers.astype(str), "participant": (numbers % 9).astype(str), "view": list(views) * sample_count}
    )
    table = table.assign(label=np.array(names)[labels], predicted=probabilities.idxmax(axis=1))
    return Predictions(Path(), PredictionMetadata(str(seed)), table, probabilities)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(seed=st.integers(0, 9999), sample_count=st.integers(1, 150), class_count=st.integers(2, 9))
def test_scores_match_scikit_learn(seed, sample_count, class_count):
    model = create_imbalanced_predictions(seed, sample_count, class_count)
    scores, pair, names = compute_scores(model), (model.table["label"], model.table["predicted"]), model.classes
    by_class = pd.DataFrame(
        np.transpose(metrics.precision_recall_fscore_support(*pair, labels=names, zero_division=0)),
        names,
        ["precision", "recall", "f1", "support"],
    )
    np.testing.assert_allclose(pd.DataFrame(scores["per_class"]).T, by_class, atol=1e-6)
    assert scores["confusion"] == metrics.confusion_matrix(*pair, labels=names).tolist()

    confidence, is_correct = model.probabilities.max(axis=1), pair[0] == pair[1]
    expected = {
        "accuracy": metrics.accuracy_score(*pair),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair),
        "macro_f1": metrics.f1_score(*pair, average="macro", zero_division=0),
        "macro_precision": metrics.precision_score(*pair, average="macro", zero_division=0),
        "min_recall": by_class["recall"][by_class["support"] > 0].min(),
        "log_loss": metrics.log_loss(pair[0], model.probabilities, labels=names),
        "calibration_error": (confidence - is_correct).groupby(confidence // 0.1).sum().abs().sum() / len(is_correct),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("key", "unit", "tolerance"), [("accuracy_ci", "sample", 0.005), ("accuracy_ci_participants", "participant", 0.015)]
)
def test_intervals_resample_whole_groups(key, unit, tolerance):
    model = create_imbalanced_predictions(1, 270, 5)
    assert np.ptp(compute_scores(model)["accuracy_ci_participants"]) >= np.ptp(compute_scores(model)["accuracy_ci"])
    model.table.loc[model.table["participant"] < "3", "predicted"] = model.table["label"]  # varies by participant
    means = (model.table["label"] == model.table["predicted"]).groupby(model.table[unit]).mean()
    expected = bootstrap([means], np.mean, method="percentile", rng=0).confidence_interval
    assert compute_scores(model)[key] == pytest.approx(list(expected), abs=tolerance)


def test_macro_f1_interval_matches_scipy():
    model = create_imbalanced_predictions(2, 200, 3, views=[""])
    pair = [model.table[column].str[1].astype(int) for column in ("label", "predicted")]
    expected = bootstrap(
        pair,
        lambda *pair: metrics.f1_score(*pair, average="macro"),
        paired=True,
        n_resamples=1000,
        method="percentile",
        rng=0,
    )
    assert compute_scores(model)["macro_f1_ci"] == pytest.approx(expected.confidence_interval, abs=0.015)


@given(seed=st.integers(0, 999), sample_count=st.integers(2, 60))
def test_fea_prediction_is_paired_with_both_views(seed, sample_count):
    image, fea = (
        create_imbalanced_predictions(seed, sample_count, 4),
        create_imbalanced_predictions(seed + 1, sample_count, 4, views=[""]),
    )
    image_correct, fea_correct = (
        (model.table["label"] == model.table["predicted"]).to_numpy() for model in (image, fea)
    )
    fea.table = fea.table.sample(frac=1, random_state=seed)
    pair = compare_models(fea, image)
    expected = metrics.confusion_matrix(np.repeat(fea_correct, 2), image_correct, labels=[True, False]).ravel()
    assert [pair[outcome] for outcome in ("both", "only_a", "only_b", "neither")] == expected.tolist()
    assert pair["difference"] == pytest.approx(fea_correct.mean() - image_correct.mean())


CLASS_NAMES = (
    st.text("=+-@'\",;\\ aä1<", min_size=1, max_size=6)
    .map(normalize_class_name)
    .filter(lambda name: name and not name.isdigit())
)


@given(st.lists(CLASS_NAMES, min_size=2, max_size=4, unique=True))
def test_names_round_trip_through_predictions_csv(tmp_path_factory, names):
    directory, rows = (
        tmp_path_factory.mktemp("written"),
        pd.DataFrame({"sample": names, "participant": names, "view": "", "label": names}),
    )
    write_predictions(directory, rows, np.eye(len(names)), names)
    loaded = read_predictions(directory / "predictions.csv")
    assert loaded.table.to_dict("list") == rows.assign(predicted=names).to_dict("list")
    assert list(loaded.probabilities) == names


def test_importance_permutes_left_and_right_features_together():
    labels = np.arange(200) % 2
    fea = np.column_stack([labels, labels, np.random.default_rng(0).random(200)])
    importance = compute_permutation_importance(
        lambda fea: fea[:, :2].max(1), fea, labels, ["DimplerL", "DimplerR", "JawDrop"], ["rest", "smile"]
    )
    assert importance["smile"] == pytest.approx({"Dimpler": 0.5, "JawDrop": 0}, abs=0.05)
