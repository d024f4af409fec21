"""Selects the examples for training, scoring and prediction, and checks them for participant leakage."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from lightning_fer.data.calibration import check_calibrated_participant
from lightning_fer.data.config import DataConfig
from lightning_fer.data.examples import Examples, get_sequence_hint, select_split_examples
from lightning_fer.data.inputs import find_usable_examples
from lightning_fer.data.labeling import assign_splits, exclude_test_rows, validate_samples
from lightning_fer.data.leakage import (
    ParticipantOverlap,
    compute_data_digest,
    compute_format_1_digest,
)
from lightning_fer.data.samples import Samples
from lightning_fer.data.splits import sample_training_participants
from lightning_fer.errors import UserError
from lightning_fer.runs.model_card import ModelCard, Provenance, TrainingSetRecord
from lightning_fer.utils.text import canonicalize_values, format_truncated_list, get_class_key, get_participant_key


@dataclass
class PreparedData:
    samples: Samples
    classes: list[str]
    examples: dict[str, Examples] = field(default_factory=dict)  # by split, or "predict"
    leaked: list[str] = field(default_factory=list)  # scored participants that the model was trained on
    matching_ids: list[str] = field(default_factory=list)  # IDs that match training IDs, but with different recordings
    duplicates: list[str] = field(default_factory=list)  # which `predict` accepts and `report` rejects
    training_set: TrainingSetRecord = field(default_factory=TrainingSetRecord)  # what a model trained on it stores

    @classmethod
    def prepare_training(
        cls, all_samples: Samples, source: DataConfig, inputs: Sequence[str], card: ModelCard
    ) -> "PreparedData":
        all_samples = normalize_labels(card, all_samples)
        samples = validate_samples(assign_splits(all_samples, source))
        prepared = cls(samples, card.classes or samples.classes)
        training_participants = samples.select_splits("train").table["participant"].unique().tolist()
        prepared._add_examples("train", inputs, source)
        if source.train_participants is not None:
            # `samples` keeps the others in the training split, so that `test` does not score them as new participants.
            training_participants = sample_training_participants(
                training_participants, source.train_participants, source.split_seed
            )
            examples = prepared.examples["train"]
            prepared.examples["train"] = examples.take(
                examples.table["participant"].isin(training_participants).to_numpy()
            )
            if not len(prepared.examples["train"]):
                raise UserError(
                    f"The training participants {format_truncated_list(training_participants)} have no "
                    f"{' and '.join(inputs)} inputs. Raise --data.train_participants."
                )
        prepared._add_examples("validation", inputs, source)
        if len(prepared.classes) < 2:
            raise UserError(f"{source.root} has only the class {prepared.classes[0]} in training. Record a second one.")
        fingerprints = exclude_test_rows(all_samples, samples, source).fingerprints
        prepared.training_set = fingerprints.create_record(training_participants)
        prepared._record_overlap(fingerprints.find_overlap(card.provenance.training_sets), "validation")
        return prepared

    @classmethod
    def prepare_scoring(
        cls,
        all_samples: Samples,
        source: DataConfig,
        inputs: Sequence[str],
        card: ModelCard,
        split: str,
    ) -> "PreparedData":
        """The model's training study keeps the run's split. In another study, all participants are scored."""
        all_samples = normalize_labels(card, all_samples)
        if source.seal_test:
            participants = all_samples.table["participant"]
            is_test = participants.isin(_match_split_participants(participants.unique(), card, "test"))
            if not card.provenance.split:
                is_test |= all_samples.table["split"] == "test"
            all_samples = all_samples.take(~is_test)
        fingerprints = all_samples.fingerprints
        overlap = fingerprints.find_overlap(card.provenance.training_sets)
        recorded_split = card.provenance.split or None
        if (recorded_split or card.provenance.source) and not overlap.is_same_study:
            recorded_split = dict.fromkeys(all_samples.table["participant"].unique(), split)
            if source.is_inherited("split"):
                source = replace(source, split=None)  # it lists the participants of the training study
        samples = assign_splits(all_samples, source, recorded_split)
        validate_samples(samples.select_splits(split))
        prepared = cls(samples, card.classes or samples.classes)
        prepared._add_examples(split, inputs, source)
        participant_ids = prepared.examples[split].table["participant"].unique()
        check_calibrated_participant(card, participant_ids, source.root, source.columns.participant)
        if split == "test" and card.provenance.fitted_on_validation:
            matching_ids = _match_split_participants(fingerprints.indices_by_participant, card, "validation")
            (overlap.leaked if overlap.is_same_study else overlap.matching_ids).update(matching_ids)
        if not card.provenance.has_participant_ids:
            training_samples = samples.select_splits("train", "validation")
            digests = compute_data_digest(training_samples), compute_format_1_digest(training_samples)
            if card.run.settings.get("data") not in digests:
                overlap.matching_ids = set(fingerprints.indices_by_participant)
        prepared._record_overlap(overlap, split)
        return prepared

    @classmethod
    def prepare_prediction(
        cls, all_samples: Samples, source: DataConfig, inputs: Sequence[str], card: ModelCard
    ) -> "PreparedData":
        """All rows, even with missing inputs. Labeled rows are checked for leakage, for a later `report`."""
        all_samples = normalize_labels(card, validate_samples(all_samples))
        participant_ids = all_samples.table["participant"].unique()
        check_calibrated_participant(card, participant_ids, source.root, source.columns.participant)
        examples = Examples.from_samples(all_samples, inputs)
        has_inputs = find_usable_examples(replace(examples, crop=False).present(), card.tolerates_missing).any()
        if not (has_inputs or (len(examples) and examples.table["lost"].all())):
            raise UserError(
                f"The model takes {' and '.join(inputs)} inputs, and no row of {source.root} has them. "
                f"Give it such data, or choose another model.{get_sequence_hint(inputs)}"
            )
        prepared = cls(all_samples, card.classes, {"predict": examples})
        prepared.find_leakage(all_samples, card)
        return prepared

    def find_leakage(self, samples: Samples, card: ModelCard) -> None:
        """Record leakage and duplicates among the labeled rows, without raising an error."""
        is_labeled = (samples.table["label"] != "").to_numpy()
        if is_labeled.any():
            fingerprints = samples.fingerprints
            overlap = fingerprints.find_overlap(card.provenance.training_sets)
            participants = set(fingerprints.participants[is_labeled])
            self.leaked = sorted(participants & overlap.leaked)
            self.duplicates = fingerprints.find_duplicates()
            self.matching_ids = sorted(
                participants & overlap.matching_ids if card.provenance.has_participant_ids else participants
            )

    def check_leakage(self, root: str, card: ModelCard, allow_leakage: bool, other_study: bool) -> None:
        """Apply `resolve_leakage`. With `other_study`, record that the model's training sets are distinct from this."""
        self.leaked, self.matching_ids = resolve_leakage(
            self.leaked, self.matching_ids, root, allow_leakage, other_study
        )
        if other_study:
            others = [record for record in card.provenance.training_sets if record.hashes != self.training_set.hashes]
            self.training_set = replace(self.training_set, distinct_from=[record.digest for record in others])

    @property
    def provenance(self) -> Provenance:
        """What a model that trains on this data records of it."""
        rows = self.samples.table.drop_duplicates("participant")
        split = {name: split for name, split in zip(rows["participant"], rows["split"], strict=True) if name}
        return Provenance((self.training_set,), split, synthetic=self.samples.origin == "synthetic")

    def _add_examples(self, split: str, inputs: Sequence[str], source: DataConfig) -> None:
        self.examples[split], notes = select_split_examples(self.samples, split, inputs, self.classes, source)
        self.samples.notes.extend(notes)

    def _record_overlap(self, overlap: ParticipantOverlap, split: str) -> None:
        participants = {name or f"({split})" for name in self.examples[split].table["participant"].unique()}
        self.leaked = sorted(participants & overlap.leaked)
        self.matching_ids = sorted(participants & overlap.matching_ids)


def resolve_leakage(
    leaked: list[str], matching_ids: list[str], root: object, allow_leakage: bool, other_study: bool
) -> tuple[list[str], list[str]]:
    """Raise UserError unless the flags permit the overlap. Without `other_study`, `matching_ids` count as `leaked`."""
    if leaked and not allow_leakage:
        raise UserError(
            "Leakage: the model, or one that it was derived from, was trained on the participants "
            f"{format_truncated_list(leaked, 20)} of {root}. "
            "Score other participants, or pass --allow_leakage to score these anyway."
        )
    if matching_ids and not (allow_leakage or other_study):
        raise UserError(
            f"The model may have been trained on the participants {format_truncated_list(matching_ids, 20)} of {root}: "
            "its training data has other recordings with these IDs, or it stores no IDs. If they are the same people, "
            "exclude them, or pass --allow_leakage to score them anyway. If they are other people, pass --other_study."
        )
    return (leaked, matching_ids) if other_study else (sorted({*leaked, *matching_ids}), [])


def normalize_labels(card: ModelCard, samples: Samples) -> Samples:
    if not card.classes:
        return samples
    return samples.assign_columns(label=canonicalize_values(samples.table["label"], get_class_key, card.classes))


def _match_split_participants(names: Iterable[str], card: ModelCard, split: str) -> set[str]:
    """The `names` that the model's run has assigned to `split`."""
    keys = {get_participant_key(name) for name, assigned in card.provenance.split.items() if assigned == split}
    return {name for name in names if get_participant_key(name) in keys}
