"""Normalization of IDs, labels and column names, and escaping against CSV formula injection."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

# How BIDS, R, pandas, SQL and spreadsheets write an empty cell. "None" and "na" can be class names.
MISSING_VALUES = ("", "n/a", "N/A", "#N/A", "NA", "<NA>", "nan", "NaN", "NAN", "null", "NULL")
_INTEGER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_PARTICIPANT_PREFIX = re.compile(r"^(?:p|sub|subj|subject|participant)[-_ ]?(?=\d)")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def normalize_class_name(value: object) -> str:
    """Lowercase, collapse whitespace, strip a trailing period, and convert 1.0 or 01 to 1."""
    name = re.sub(r"(?<=\w)\.$", "", " ".join(unicodedata.normalize("NFKC", str(value)).lower().split()))
    return number[1] if (number := _INTEGER.fullmatch(name)) else name


def get_class_key(name: str) -> str:
    """Return a key that is equal for jaw open, Jaw_Open and jaw-open."""
    return re.sub(r"(?<=[^\W\d_])[_-](?=[^\W\d_])", " ", normalize_class_name(name))


def get_participant_key(name: object) -> str:
    """Return a key that is equal for 1, 01, 1.0, P01, p1 and sub-01, and for Ann_02 and ann2."""
    key = normalize_class_name(_PARTICIPANT_PREFIX.sub("", normalize_class_name(name).casefold()))
    return re.sub(r"(?<=[^\W\d_])[-_ ]?0*(?=\d)", "", key)


def get_natural_sort_key(name: str) -> tuple[int, str]:
    """Return a sort key that orders participant 2 before participant 10."""
    return len(name), name


@lru_cache(4096)
def get_column_key(name: str) -> str:
    """Lowercase a column name, and remove spaces, underscores and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def map_distinct_values(values: Any, convert: Callable[[Any], object]) -> np.ndarray:
    """Apply `convert` to `values`, calling it once per distinct value."""
    codes, distinct = pd.factorize(np.asarray(values, object), use_na_sentinel=False)
    return np.array([convert(value) for value in distinct], object)[codes]


def canonicalize_values(values: Any, key: Callable[[str], str], preferred: Any = ()) -> np.ndarray:
    """Give values with equal `key` one spelling: that in `preferred`, or else the first occurrence."""
    canonical = {key(name): name for name in reversed(list(preferred))}
    return map_distinct_values(values, lambda name: canonical.setdefault(key(name), name))


def escape_cell(text: str) -> str:
    """Escape `text` so that a spreadsheet does not evaluate it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def escape_cells(texts: Any) -> np.ndarray:
    cells = np.array(texts, object)
    candidates = np.isin(cells.astype("U1"), list("'=+-@\t\r"))  # by their first character
    cells[candidates] = map_distinct_values(cells[candidates], escape_cell)
    return cells


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def format_truncated_list(names: Any, limit: int = 8) -> str:
    """Join the first `limit` names, and append the count of the rest."""
    names = list(map(str, names))
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
