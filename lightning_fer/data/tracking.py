"""Detection of lost and frozen tracking, shared by the log readers, `Predictor` and exported models."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_fer.utils.text import MISSING_VALUES, map_distinct_values

# The Quest Pro has 63 blendshapes and ARKit 52. With fewer features (OpenFace has 35), all zeros is a neutral face.
MIN_FULL_FACE_FEATURES = 50
_RANGE_TOLERANCE = 1e-3  # rounding can put a blendshape weight this far outside [0, 1]
_VALIDITY_VALUES = {
    **dict.fromkeys(("true", "1", "1.0", "1,0", "yes", "valid", "wahr"), True),
    **dict.fromkeys(("false", "0", "0.0", "0,0", "no", "invalid", "falsch", "none"), False),
    **dict.fromkeys(map(str.lower, MISSING_VALUES), False),
}
_FROZEN_SECONDS = 1.0
_FROZEN_FRAMES = 90  # for a log without a time column
_MIN_VALUE_STEPS = 8


def find_lost_frames(weights: Any) -> Any:
    """Mask the rows of [frames, features] (NumPy or torch) that are all -1, all NaN, or a full blendshape set of 0."""
    is_sentinel = (weights == -1).all(1) | (weights != weights).all(1)
    return is_sentinel | (weights == 0).all(1) if int(weights.shape[1]) >= MIN_FULL_FACE_FEATURES else is_sentinel


def is_out_of_range(weights: Any) -> Any:
    """Mask the Quest Pro blendshape weights that are outside [0, 1] or NaN."""
    return ~((weights >= -_RANGE_TOLERANCE) & (weights <= 1 + _RANGE_TOLERANCE))


def parse_validity_flags(flags: Any, column_name: str = "") -> np.ndarray:
    """Parse a tracker's validity column to 1, 0, or NaN for an unrecognized value."""
    is_bit_field = "faceflags" in column_name.lower()  # Virtual Desktop's, whose lowest bit is the face's validity

    def parse(value: Any) -> float:
        text = str(value).strip().lower()
        return int(text) & 1 if is_bit_field and text.isdecimal() else _VALIDITY_VALUES.get(text, np.nan)

    return map_distinct_values(flags, parse).astype(float)


def has_distinct_values(rows: np.ndarray) -> np.ndarray:
    """Mask the rows that have enough distinct values not to recur by chance."""
    return np.count_nonzero(np.diff(np.sort(rows)), axis=1) >= _MIN_VALUE_STEPS


def compute_frame_signatures(weights: np.ndarray) -> np.ndarray:
    """Hash each frame. Frames that a neutral face can repeat, such as those of a few action units, hash to 0."""
    multipliers = np.full(weights.shape[1], 0x9E3779B97F4A7C15, np.uint64).cumprod()
    hashed = np.einsum("ij,j", np.asarray(weights, np.float32).view(np.uint32), multipliers)
    return hashed if weights.shape[1] >= MIN_FULL_FACE_FEATURES else hashed * has_distinct_values(weights)


def find_frozen_frames(signature: np.ndarray, seconds: np.ndarray, participants: np.ndarray) -> np.ndarray:
    """Mask the frames in which a participant's values are constant for over a second. Shorter repeats are normal."""
    codes = pd.factorize(participants)[0]
    order = np.argsort(codes, kind="stable")
    signature, seconds = signature[order], seconds[order]
    starts = np.flatnonzero(np.r_[True, (signature[1:] != signature[:-1]) | (np.diff(codes[order]) != 0)])
    counts = np.diff(starts, append=len(signature))
    durations = seconds[starts + counts - 1] - seconds[starts]
    return np.repeat(is_frozen(signature[starts], counts, durations), counts)[order.argsort()]


def is_frozen(signature: Any, frames: Any, seconds: Any) -> Any:
    """Whether runs of identical frames, with these hashes, frame counts and durations, are frozen tracking."""
    too_long = np.where(np.isnan(seconds), frames > _FROZEN_FRAMES, (seconds > _FROZEN_SECONDS) & (frames > 2))
    return too_long & (signature != 0)
