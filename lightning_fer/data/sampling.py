"""Epochs on logs. Consecutive frames are nearly equal, so one pass over all of them is many epochs' worth."""

import pandas as pd
import torch
from torch import Tensor

from lightning_fer.data.examples import Examples
from lightning_fer.data.inputs import has_image_input


def is_log(examples: Examples) -> bool:
    """Whether the rows are frames: they have a time, or are FEAs in several files."""
    table = examples.table
    return bool(table["time"].notna().any()) or (not has_image_input(examples.inputs) and table["file"].nunique() > 1)


def compute_sampling_weights(table: pd.DataFrame) -> Tensor:
    """Each participant gets an equal share, and each of their clips or trials an equal share of that."""
    clip_sizes = table.groupby("example")["example"].transform("size")
    clip_counts = table.groupby("participant")["example"].transform("nunique")
    weights = torch.tensor((1 / (clip_sizes * clip_counts)).to_numpy())
    return weights / weights.sum()


def sample_rows(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Systematic sampling: a run of consecutive rows is drawn within one of its expected count. The order is random."""
    positions = (
        torch.arange(count, dtype=weights.dtype) + torch.rand((), generator=generator, dtype=weights.dtype)
    ) / count
    rows = torch.searchsorted(weights.cumsum(0), positions).clamp(max=len(weights) - 1)
    return rows[torch.randperm(count, generator=generator)]
