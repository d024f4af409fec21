"""The `inspect` command."""

from pathlib import Path

import pandas as pd
from rich.table import Table

from lightning_fer.data.config import DataConfig
from lightning_fer.data.inputs import FEA, IMAGE, SEQUENCE
from lightning_fer.data.labeling import assign_splits, find_all_problems
from lightning_fer.data.preparation import PreparedData
from lightning_fer.data.readers.emohevrdb import find_problems_in_skipped_formats
from lightning_fer.data.readers.subsets import find_subsets
from lightning_fer.data.reading import read_samples
from lightning_fer.data.samples import Samples
from lightning_fer.errors import DataError, UserError
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.schema import SPLITS, SYNTHETIC_NOTICE, VIEWS
from lightning_fer.utils.console import print_lines, print_table
from lightning_fer.utils.text import get_natural_sort_key

_MAX_ROWS_PER_SPLIT = 100
_ROLES = ("participant", "label", "split", "time", "time unit", "validity")
_ORIGIN_MESSAGES = {
    "emohevrdb": "This is EmoHeVRDB: its test ids match the published set.",
    "synthetic": f"This is not EmoHeVRDB. {SYNTHETIC_NOTICE}",
    "other": "This is not EmoHeVRDB: its test ids differ from the published set.",
}


def inspect(data: DataConfig) -> None:
    """Count a data set's samples, show how it is read, and list the problems that would stop `fit`.

    Args:
        data: The data set to inspect.
    """
    all_samples = read_samples(data)
    has_labels = (all_samples.table["label"] != "").any()
    samples = assign_splits(all_samples, data) if has_labels else all_samples
    if len(samples) and not has_labels:
        lost_count = samples.table["lost"].sum()
        print_lines(f"{len(samples):,} rows without labels, {lost_count:,} of them with lost tracking.")
    problems = find_all_problems(samples)
    problems += find_problems_in_skipped_formats(find_subsets(Path(data.root).expanduser()), data)
    if samples.decisions:
        print_table(_build_decision_table(samples, data))

    table = samples.table
    counts = pd.DataFrame({"FEAs": table["has_fea"], **{view: table[view] != "" for view in VIEWS}}).astype(int)
    counts["pairs"] = counts["FEAs"] * counts[list(VIEWS)].sum(axis=1)
    counts["sequences"] = (table["sequence"] >= 0).astype(int)
    counts = counts.loc[:, counts.any()]
    for key, title in (("label", "class"), ("participant", "participant")):
        if len(table) and (table[key] != "").any():
            print_table(_build_count_table(counts, table, key, title))
    if "pairs" in counts and (unpaired_count := counts.filter(VIEWS).sum().sum() - counts["pairs"].sum()):
        print_lines(
            f"{unpaired_count:,} images have no FEA: they train the image model, and are excluded from the pairs."
        )
    print_lines(*samples.notes)
    if samples.form == "emohevrdb":
        print_lines(_ORIGIN_MESSAGES[samples.origin])
    elif samples.origin == "synthetic":
        print_lines(SYNTHETIC_NOTICE)
    if problems:
        raise DataError(problems)
    if not has_labels:
        print_lines("`predict` can read this data, but `fit` cannot.")
    _check_training_starts(all_samples, data)
    print_lines("No problems found.")


def _check_training_starts(samples: Samples, source: DataConfig) -> None:
    """Prepare the data as `fit` does. One kind of model must accept it."""
    errors = []
    is_available = {
        FEA.name: samples.table["has_fea"].any(),
        IMAGE.name: bool(samples.get_image_paths()),
        SEQUENCE.name: samples.sequences is not None,
    }
    for name in [name for name in is_available if is_available[name]] or [FEA.name]:
        try:
            PreparedData.prepare_training(samples, source, [name], ModelCard())
            return
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _build_decision_table(samples: Samples, source: DataConfig) -> Table:
    decision_table = Table("role", "source", "files", title="Decisions", title_justify="left")
    decisions = dict(samples.decisions)
    if source.split or not any(role == "split" for role, _ in decisions):
        decisions = {decision: count for decision, count in decisions.items() if decision[0] != "split"}
        sampled = f"sampled by participant, with --data.split_seed {source.split_seed}"
        decisions["split", "--data.split (typed)" if source.split else sampled] = samples.table["file"].nunique()
    for role in dict.fromkeys([*_ROLES, *(role for role, _ in decisions)]):
        rows = [(name, f"{count:,}") for (decided_role, name), count in decisions.items() if decided_role == role]
        for row in rows or [("none", "")]:
            decision_table.add_row(role, *row)
    return decision_table


def _build_count_table(counts: pd.DataFrame, table: pd.DataFrame, key: str, title: str) -> Table:
    count_table = Table("split", title, title=f"Samples by {title}", title_justify="left")
    for name in counts:
        count_table.add_column(str(name), justify="right")
    for split in (*SPLITS, ""):
        rows = table["split"] == split
        if rows.any():
            sums = counts[rows].groupby(table[key]).sum()
            names = sorted(sums.index, key=get_natural_sort_key if key == "participant" else None)
            for name in names[:_MAX_ROWS_PER_SPLIT]:
                count_table.add_row(split, name or "unknown", *(f"{count:,}" for count in sums.loc[name]))
            total_label = "all" if len(sums) <= _MAX_ROWS_PER_SPLIT else f"all {len(sums):,}"
            totals = (f"{count:,}" for count in sums.sum())
            count_table.add_row(split, total_label, *totals, style="bold", end_section=True)
    return count_table
