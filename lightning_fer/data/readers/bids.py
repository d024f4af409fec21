"""BIDS motion files, which have no header: their channels.tsv names the columns, and their sidecar gives the rate."""

from pathlib import Path

import pandas as pd

from lightning_fer.data.readers.delimited import DelimitedTable, read_first_lines
from lightning_fer.data.readers.raw_table import RawTable
from lightning_fer.errors import UserError
from lightning_fer.utils.files import read_json

SUFFIX = "_motion.tsv"


def open_motion(path: Path) -> RawTable:
    channels_path = path.with_name(path.name.removesuffix(SUFFIX) + "_channels.tsv")
    if not channels_path.is_file():
        raise UserError(f"{path} has no {channels_path.name} that names its columns. Add it to the same directory.")
    channels = DelimitedTable.open(
        channels_path, read_first_lines(channels_path), lambda cell: cell.lower() in ("name", "type", "units")
    ).as_text()
    channels = channels.rename(columns=str.lower).reset_index(drop=True)
    if "name" not in channels:
        raise UserError(f"{channels_path} has no column 'name'. Add it, as BIDS requires.")
    line_number, line = next(((n, line) for n, line in enumerate(read_first_lines(path), 1) if line.strip()), (0, ""))
    if line and line.count("\t") + 1 < len(channels):
        raise UserError(
            f"{path}, line {line_number}: expected {len(channels)} values, one for each row of {channels_path.name}. "
            "Separate them by tabs, without any header, as BIDS requires."
        )
    table = DelimitedTable(path, channels["name"].tolist(), separator="\t")
    latencies = channels.index[channels["type"].str.upper() == "LATENCY"] if "type" in channels else ()
    table.time_index = next(iter(latencies), None)
    table.sampling_rate = _read_sampling_rate(path.with_suffix(".json"), channels)
    return table


def _read_sampling_rate(sidecar_path: Path, channels: pd.DataFrame) -> float | None:
    """Prefer the effective rate to the nominal one, and the sidecar to the channels."""
    sidecar = read_json(sidecar_path) if sidecar_path.is_file() else {}
    sidecar = sidecar if isinstance(sidecar, dict) else {}
    stated = [sidecar.get("SamplingFrequencyEffective"), sidecar.get("SamplingFrequency")]
    rates = pd.to_numeric(pd.Series([*stated, *channels.get("sampling_frequency", ())], dtype=object), errors="coerce")
    return next((float(rate) for rate in rates if 0 < rate < float("inf")), None)
