"""One model input as passed to `Predictor`, loaded batch by batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class LazyInput(NamedTuple):
    load: Callable[[Any], np.ndarray]  # maps row indices to the network's input array
    present: np.ndarray  # [rows] mask. `load` clears the rows in which no face is detected
    is_single: bool


def convert_tensor(value: Any) -> Any:
    """Convert a tensor to NumPy, and pass other values through. Floats become float32, since NumPy has no bf16."""
    if not hasattr(value, "detach"):
        return value
    return (value.detach().float() if value.is_floating_point() else value).cpu().numpy()
