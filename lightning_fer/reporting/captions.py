"""Phrases that describe the scored data in captions. They name only what that data has."""

from collections.abc import Iterable

from lightning_fer.evaluation.results import Entry, Results

SPLIT_NAMES = {"test": "Test", "validation": "Validation", "crossval": "Out-of-fold", "mixed": "Evaluated"}
BOLD_NOTE = "The best value of each score is in bold."
_SET_NAMES = {
    "test": "on the test set",
    "validation": "on the validation set",
    "crossval": "in cross-validation over participants",
    "mixed": "on the evaluated data",
}


def describe_data(results: Results, models: Iterable[Entry]) -> str:
    """Return a phrase such as 'on the test set (378 reenactments of 8 participants)'."""
    sizes = {_describe_size(model) for model in models}
    return _SET_NAMES[results.split] + (f" ({sizes.pop()})" if len(sizes) == 1 else "")


def describe_intervals(results: Results, columns: list[str]) -> str:
    """Explain those of the two kinds of interval that are among `columns`."""
    sample_unit = f"{get_sample_unit(results)}s"
    units = [unit for name, unit in (("95% CI", sample_unit), ("CI by participant", "participants")) if name in columns]
    if not units:
        return ""
    second_interval = ", and the CI by participant resamples participants" if len(units) > 1 else ""
    seed_note = " Where a model has several seeds, they are resampled too." if results.seeds else ""
    return f"The 95% confidence interval (CI) resamples {units[0]}{second_interval}.{seed_note}"


def get_sample_unit(results: Results) -> str:
    units = {model["unit"] for model in results.models.values()}
    return units.pop() if len(units) == 1 else "sample"


def has_participant_groups(model: Entry) -> bool:
    """False if participants are unknown, or if each has a single sample."""
    return 0 < len(model["by_participant"]) < model["samples"]


def join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _describe_size(model: Entry) -> str:
    samples = f"{round(model['samples']):,} {model['unit']}s"
    if model["clips"]:
        samples = f"{round(model['samples']):,} frames in {round(model['clips']):,} clips"
    count = len(model["by_participant"])
    return f"{samples} of {count:,} participant{'s' * (count > 1)}" if has_participant_groups(model) else samples
