"""The paper's published scores (Ortmann, Wang and Putzar, AIxVR 2025), in percent."""

from lightning_fer.evaluation.predictions import Predictions
from lightning_fer.schema import is_emohevrdb

_VALIDATION_REENACTMENTS = 385
_KEYS = ("validation_accuracy", "accuracy", "macro_f1")
_IMAGE_SCORES = (70.39, 69.84, 70.06)
_PUBLISHED_SCORES = {
    "logistic_regression": (82.34, 73.02, 72.56),
    "svm": (80.52, 71.43, 70.90),
    "random_forest": (82.08, 71.16, 69.78),
    "gradient_boosting": (80.52, 70.90, 70.23),
    "mlp": (81.56, 71.69, 71.10),
    "image": _IMAGE_SCORES,
    "image_paper": _IMAGE_SCORES,
    "image_affectnet": (74.94, 74.74, 74.52),  # thorbenortmann/emoji-hero-vr-database
    "late_average": (79.61, 76.46, 76.39),
    "late_cross_attention": (80.65, 78.97, 78.94),
    "intermediate_cross_attention": (82.86, 80.42, 80.22),
}
_PUBLISHED_SEQUENCE_SCORES = {"lstm": (85.19, 78.31, 77.74)}  # thorbenortmann/emohevrdb-dfer
FOLLOW_UP_NOTE = (
    "The authors' figures for lstm are from their follow-up to the paper. Its best fusion, which also takes sequences "
    "of images, has a test accuracy of 81.61%."
)


def get_published_scores(model: Predictions) -> dict[str, float] | None:
    """Return the published scores as fractions, or None unless `model` was evaluated on the paper's samples."""
    metadata = model.metadata
    samples = model.table["sample"].unique()
    scores_by_model = _PUBLISHED_SEQUENCE_SCORES if metadata.section == "sequences" else _PUBLISHED_SCORES
    name = model.name.removeprefix("authors_")  # an imported model
    if name not in scores_by_model or metadata.synthetic:
        return None
    scores = {key: round(value / 100, 4) for key, value in zip(_KEYS, scores_by_model[name], strict=True)}
    if (metadata.origin, metadata.split, len(samples)) == ("emohevrdb", "validation", _VALIDATION_REENACTMENTS):
        return {"validation_accuracy": scores["validation_accuracy"]}
    return scores if is_emohevrdb(samples) else None
