"""Reading and writing `predictions.csv`, the table that every model writes and every report reads."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_fer.data.ids import parse_id
from lightning_fer.data.readers.columns import DEFAULT_COLUMN_NAMES
from lightning_fer.data.readers.formats import open_table
from lightning_fer.data.readers.raw_table import RawTable, to_numbers, to_text
from lightning_fer.data.readers.rows import KEPT_PREFIX
from lightning_fer.errors import UserError
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.utils.files import write_atomically
from lightning_fer.utils.text import (
    canonicalize_values,
    escape_cell,
    escape_cells,
    get_class_key,
    get_column_key,
    get_participant_key,
    map_distinct_values,
    normalize_class_name,
    unescape_cell,
)

PREDICTIONS_FILE = "predictions.csv"
ROW_KEY = ["sample", "view"]
MAX_CLASSES = 100
CLIP_COLUMNS = ("clip", "trial")  # optional. They group the frames of a recording
FRAME_ID = re.compile(r"^(.+):\d+$")  # generated for a row of a log without IDs: the recording, and the row's index
_ALIASES = {
    "sample": ("sample", "sample_id", "file_id", "id", "image_id", "image_index", "filename", "image", "tag"),
    "participant": DEFAULT_COLUMN_NAMES["participant"],
    "view": ("view",),
    "label": ("label", "y_true", "true_label", "true", "truth", "ground_truth", "target", "actual", "y"),
    "predicted": ("predicted", "prediction", "y_pred", "y_hat", "predicted_label", "pred_label", "pred"),
}
_PROBABILITY_COLUMN = re.compile(r"(?:p|prob|proba|probability)[_ ](?:class[_ ](?=\d))?(.+)", re.IGNORECASE)
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_CHUNK_ROWS = 20_000
_SUM_TOLERANCE = 0.05  # maximum deviation from 1 of the sum of a row of rounded probabilities


@dataclass
class PredictionColumns:
    """Column names in another tool's predictions, where they differ from the defaults.

    Args:
        sample: The sample ID column.
        participant: The participant ID column.
        label: The true class column.
        predicted: The predicted class column.
        probabilities: The prefix of the probability columns, which the class name follows.
    """

    sample: str | None = None
    participant: str | None = None
    label: str | None = None
    predicted: str | None = None
    probabilities: str | None = None


@dataclass
class Variant:
    """One entry of --variants."""

    name: str
    overrides: dict[str, Any]  # by the names of their flags
    base_participants: float | None = None  # the base's count of training participants, averaged over folds


class PredictionSource(NamedTuple):
    path: Path
    variant: Variant | None = None
    experiment_directory: Path | None = None  # shared by a variant and its base


@dataclass
class Predictions:
    """The rows that have both a label and a prediction."""

    path: Path
    metadata: PredictionMetadata
    table: pd.DataFrame  # sample, participant, view, label, predicted, and those of CLIP_COLUMNS that the file has
    probabilities: pd.DataFrame | None  # a column for each class
    excluded_row_count: int = 0
    has_ids: bool = True  # if false, sample IDs are generated and match no other file's
    members: list["Predictions"] = field(default_factory=list)  # of a model with several seeds. `table` is the first's
    is_ensemble: bool = False
    variant: Variant | None = None
    experiment_directory: Path | None = None
    distinction: str = ""  # from other models of the same name, such as the settings that differ
    custom_name: str = ""  # from --names

    @property
    def name(self) -> str:
        return self.format_name(self.metadata.name)

    def format_name(self, config_name: str) -> str:
        qualifiers = ", ".join(filter(None, (self.variant.name if self.variant else "", self.distinction)))
        name = self.custom_name or (f"{config_name} ({qualifiers})" if qualifiers else config_name)
        return f"{name} ensemble" if self.is_ensemble else name

    @property
    def runs(self) -> list["Predictions"]:
        return self.members or [self]

    @property
    def is_correct(self) -> np.ndarray:
        return (self.table["label"] == self.table["predicted"]).to_numpy(bool)

    @property
    def classes(self) -> list[str]:
        class_columns = [] if self.probabilities is None else self.probabilities.columns
        return sorted({*self.table["label"].unique(), *self.table["predicted"].unique(), *class_columns})

    @property
    def has_views(self) -> bool:
        return bool((self.table["view"] != "").any())


def write_predictions(
    directory: Path, rows: pd.DataFrame, probabilities: np.ndarray, classes: Sequence[str], timed: bool = False
) -> None:
    """`probabilities` is [rows, classes], and NaN in the rows that get no prediction."""
    names = np.array([*map(escape_cell, classes), ""], object)
    leading = {name: escape_cells(rows[name]) for name in ("sample", "participant", "view", "label")}
    leading["predicted"] = names[np.where(np.isnan(probabilities[:, 0]), -1, probabilities.argmax(1))]
    trailing: dict[str, Any] = _get_clip_column(rows)
    if timed:
        trailing["time"] = ["" if value != value else repr(value) for value in rows["time"].tolist()]
    for column in (name for name in rows if name.startswith(KEPT_PREFIX)):
        name = column.removeprefix(KEPT_PREFIX)
        is_reserved = _is_known_column(name) or get_column_key(name) == "time"  # `report` would interpret it
        trailing[escape_cell(f"log_{name}" if is_reserved else name)] = escape_cells(rows[column])
    # `to_csv` would double the run time of `predict`. Nine significant digits round-trip every float32.
    row_format = ",".join(["%.9g"] * len(classes))
    blank = "," * (len(classes) - 1)
    with (
        write_atomically(directory / PREDICTIONS_FILE) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        print(*_quote_cells([*leading, *(f"p_{name}" for name in classes), *trailing]), sep=",", file=file)
        for chunk in (slice(start, start + _CHUNK_ROWS) for start in range(0, len(rows), _CHUNK_ROWS)):
            values = zip(*probabilities[chunk].astype(np.float32).T.tolist(), strict=True)
            middle = [row_format % row if row[0] == row[0] else blank for row in values]
            left, right = ([_quote_cells(cells[chunk]) for cells in side.values()] for side in (leading, trailing))
            print("\n".join(map(",".join, zip(*left, middle, *right, strict=True))), file=file)


def _get_clip_column(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """Number the segments of frames with one label and event. Without times, the row order may be arbitrary."""
    if "clip" in rows:
        return {"clip": escape_cells(rows["clip"])}
    if "example" in rows and rows["time"].notna().all() and rows["example"].nunique() < rows["sample"].nunique():
        clips = rows.groupby([name for name in ("example", "event") if name in rows], sort=False).ngroup()
        return {"clip": (clips.to_numpy() + 1).astype(str)}
    return {}


def _quote_cells(cells: Any) -> list[str]:
    cells = list(cells)
    if not _NEEDS_QUOTES.search("".join(cells)):
        return cells
    return ['"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells]


def read_predictions(path: Path, names: PredictionColumns | None = None) -> Predictions:
    overrides = {role: name for role, name in asdict(names or PredictionColumns()).items() if name}
    sheet = open_table(path, lambda cell: _is_known_column(cell) or cell in overrides.values())
    roles, class_columns = _find_columns(sheet, overrides)
    roles |= {name: index for name in CLIP_COLUMNS if (index := sheet.find(name)) is not None}
    chunks = list(sheet.iter_chunks(text=set(roles.values())))
    if not sum(map(len, chunks)):
        raise UserError(f"{path} has no rows. Write it again.")
    rows = pd.concat(chunks)
    text = {
        role: map_distinct_values(to_text(rows[roles[role]]), unescape_cell) if role in roles else ""
        for role in _ALIASES | roles
    }
    table = pd.DataFrame(text, rows.index)
    if "sample" not in roles:
        table["sample"] = [f"{path.resolve()}#{line}" for line in rows.index]
    elif table["sample"].str.fullmatch(r"\d+[.,]0").all():  # pandas writes integers as floats beside NaN
        table["sample"] = table["sample"].str[:-2]
    table["participant"] = canonicalize_values(table["participant"], get_participant_key)
    table["view"] = map_distinct_values(table["view"], normalize_class_name)
    class_cells = map_distinct_values(table[["label", "predicted"]].to_numpy().ravel(), normalize_class_name)
    table[["label", "predicted"]] = canonicalize_values(class_cells, get_class_key, class_columns).reshape(-1, 2)
    cells = pd.DataFrame({name: rows[index] for name, index in class_columns.items()}, index=rows.index)
    has_prediction = table["predicted"] != "" if "predicted" in roles else cells.notna().any(axis=1)
    scored = has_prediction & (table["label"] != "")
    if not scored.any():
        raise UserError(f"{path} has no row with both a label and a prediction. Run `test` on labeled data.")
    table = table[scored]
    probabilities = _parse_probabilities(path, cells[scored])
    if "predicted" not in roles and probabilities is not None:
        table["predicted"] = probabilities.idxmax(axis=1)
    metadata = _read_metadata(path)
    first_id = table["sample"].iloc[0]
    time_column = sheet.find(*DEFAULT_COLUMN_NAMES["time"][:2])
    timed = time_column is not None and rows[time_column].notna().any() and not parse_id(first_id)
    if metadata.frames is None:
        metadata.frames = bool(timed or FRAME_ID.fullmatch(first_id))
    predictions = Predictions(path, metadata, table, probabilities, int((~scored).sum()), "sample" in roles)
    _validate_predictions(predictions)
    return predictions


def _is_known_column(cell: str) -> bool:
    return bool(_PROBABILITY_COLUMN.fullmatch(cell)) or any(
        get_column_key(cell) in map(get_column_key, names) for names in _ALIASES.values()
    )


def _find_columns(sheet: RawTable, overrides: dict[str, str]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the column indices by role and by class. A name in `overrides` may be absent from some files."""
    indices = {role: sheet.find(*filter(None, (overrides.get(role), *aliases))) for role, aliases in _ALIASES.items()}
    roles = {role: index for role, index in indices.items() if index is not None}
    pattern = _PROBABILITY_COLUMN
    if (prefix := overrides.get("probabilities")) and any(cell.startswith(prefix) for cell in sheet.cells):
        pattern = re.compile(f"{re.escape(prefix)}(.+)")
    matches = [(pattern.fullmatch(cell), index) for index, cell in enumerate(sheet.cells)]
    class_columns = [
        (normalize_class_name(match[1]), index) for match, index in matches if match and index not in roles.values()
    ]
    if missing := [role for role in (("label",) if class_columns else ("label", "predicted")) if role not in roles]:
        raise UserError(
            f"{sheet.path} has no column {' or '.join(missing)}. Name it in --columns.{missing[0]}, or give the file "
            "the header sample,participant,view,label,predicted, followed by p_<class> if there are probabilities."
        )
    if len(dict(class_columns)) < len(class_columns):
        raise UserError(f"{sheet.path} has two probability columns for one class. Remove one.")
    return roles, dict(class_columns)


def _read_metadata(path: Path) -> PredictionMetadata:
    if path.name != PREDICTIONS_FILE:
        return PredictionMetadata(path.stem)
    return (
        PredictionMetadata.read(path.parent)
        if (path.parent / "about.json").is_file()
        else PredictionMetadata(path.resolve().parent.name)
    )


def _parse_probabilities(path: Path, cells: pd.DataFrame) -> pd.DataFrame | None:
    if not cells.notna().any(axis=None):
        return None
    values = cells.apply(to_numbers).astype(float)
    sums = values.sum(axis=1, skipna=False)
    if (is_invalid := ~((sums - 1).abs() <= _SUM_TOLERANCE) | (values < 0).any(axis=1)).any():
        raise UserError(
            f"{path}, line {is_invalid.idxmax()}: the p_ columns are not numbers from 0 to 1 that sum to 1. "
            "Write probabilities, not logits or percentages, or leave those columns out."
        )
    return values.div(sums, axis=0)


def _validate_predictions(predictions: Predictions) -> None:
    path, table = predictions.path, predictions.table
    if (is_empty := table["sample"] == "").any():
        raise UserError(f"{path}, line {is_empty.idxmax()}: the sample is empty. Name each row's sample.")
    if (is_duplicate := table.duplicated(ROW_KEY)).any():
        raise UserError(
            f"{path}, line {is_duplicate.idxmax()}: sample {table['sample'][is_duplicate].iloc[0]} is duplicated. "
            "Remove one row, or distinguish them in the view column."
        )
    if (is_conflict := table.drop_duplicates(["sample", "label"]).duplicated("sample")).any():
        raise UserError(
            f"{path}, line {is_conflict.idxmax()}: the views of sample {table['sample'][is_conflict.idxmax()]} have "
            "different labels. Correct one."
        )
    if len(predictions.classes) > MAX_CLASSES:
        raise UserError(f"{path} has over {MAX_CLASSES} classes. Check its label and predicted columns.")
    labels, predicted = set(table["label"].unique()), set(table["predicted"].unique())
    output_classes = predicted if predictions.probabilities is None else set(predictions.probabilities.columns)
    if all(map(str.isdigit, labels)) != all(map(str.isdigit, output_classes)) or not predicted <= output_classes:
        label_text, output_text = (", ".join(sorted(names)[:7]) for names in (labels, predicted | output_classes))
        raise UserError(
            f"{path} has the labels {label_text}, but predicts {output_text}. Use the same class names in all columns."
        )
