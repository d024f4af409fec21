"""Converts samples to examples: the rows that a model with particular inputs predicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lightning_fer.data.config import DataConfig
from lightning_fer.data.inputs import IMAGE, INPUTS, SEQUENCE
from lightning_fer.data.samples import Samples
from lightning_fer.data.sequences import Sequences
from lightning_fer.errors import UserError
from lightning_fer.schema import VIEWS


@dataclass(frozen=True)
class Examples:
    """One example per view of a sample if `inputs` includes "image", otherwise one per sample."""

    table: pd.DataFrame  # the samples' columns, and `view` and `image`
    fea: np.ndarray  # [examples, features]
    inputs: Sequence[str]
    sequences: Sequences | None = None
    crop: bool = False  # if true, an image without a detected face is treated as missing

    @classmethod
    def from_samples(cls, samples: Samples, inputs: Sequence[str]) -> "Examples":
        if IMAGE.name not in inputs:
            return cls(samples.table.assign(view=""), samples.fea, inputs, samples.sequences, bool(samples.crop))
        table = samples.table
        views = [table[table[view] != ""].assign(view=view, image=lambda rows, v=view: rows[v]) for view in VIEWS]
        without_images = table[(table[list(VIEWS)] == "").all(axis=1)].assign(view="", image="")
        table = pd.concat([*views, without_images]).sort_index(kind="stable")
        if samples.form == "photos":
            table["view"] = ""
        return cls(
            table.reset_index(drop=True), samples.fea[table.index], inputs, samples.sequences, bool(samples.crop)
        )

    def __len__(self) -> int:
        return len(self.table)

    def present(self) -> np.ndarray:
        """Return a boolean [examples, inputs] mask of the available inputs."""
        return np.stack([INPUTS[name].present(self) for name in self.inputs], 1)

    def drop_incomplete(self) -> "Examples":
        return self.take(np.all(self.present(), axis=1))

    def take(self, mask: np.ndarray) -> "Examples":
        return replace(self, table=self.table[mask].reset_index(drop=True), fea=self.fea[mask])

    def get_sequences(self) -> Sequences:
        """Return one sequence per example. Every example must have a sequence."""
        assert self.sequences is not None
        return self.sequences.select_sequences(self.table["sequence"].to_numpy())

    def get_targets(self, classes: Sequence[str]) -> np.ndarray:
        """Return each label's index in `classes`, or -1."""
        return pd.Index(classes).get_indexer(self.table["label"]).astype(np.int64)


def select_split_examples(
    samples: Samples, split: str, inputs: Sequence[str], classes: Sequence[str], source: DataConfig
) -> tuple[Examples, list[str]]:
    """Return the examples of `split` that have all of `inputs`, and notes on the excluded ones."""
    rows = samples.select_splits(split)
    candidates = Examples.from_samples(rows, inputs)
    present = candidates.present()
    if not len(rows):
        raise UserError(
            f"{source.root} has no {split} samples with {' and '.join(inputs)} inputs. Point --data.root at the "
            f"directory that contains all required subsets, or name the {split} participants in --data.split."
            + get_sequence_hint(inputs)
        )
    examples = candidates.drop_incomplete()
    if not len(examples):
        name = inputs[present.sum(0).argmin()]
        missing = f"a face in the {name}" if candidates.crop and INPUTS[name].is_image else name
        raise UserError(
            f"The model takes {' and '.join(inputs)} inputs, and no {split} sample of {source.root} has them all: "
            f"{missing} is missing. Point --data.root at the directory that contains all required subsets, or for a "
            f"table check --data.columns and --data.views.{get_sequence_hint(inputs)}"
        )
    unknown = examples.table[examples.get_targets(classes) < 0].drop_duplicates("label")
    if len(unknown):
        raise UserError(
            f"{unknown['file'].iloc[0]}: the {split} set has the classes {', '.join(unknown['label'][:10])}, "
            f"but the model's are {', '.join(classes)}. Rename or drop each with --data.label_map, as in "
            f"'{{{unknown['label'].iloc[0]}: {classes[0]}}}' or '{{{unknown['label'].iloc[0]}: null}}'."
        )
    notes = [
        f"{count:,} {split} examples have no {'face in their ' * (candidates.crop and INPUTS[name].is_image)}"
        f"{INPUTS[name].title} and are excluded."
        for name, count in zip(inputs, (~present).sum(0), strict=True)
        if count
    ]
    return examples, notes


def get_sequence_hint(inputs: Sequence[str]) -> str:
    hint = " Sequences come from emoji-hero-vr-db-dfea, from `synth --sequences true`, or from logs with a time column."
    return hint if SEQUENCE.name in inputs else ""
