"""Time and peak memory of each table reader, at a usual size and at ten times that, or at its stated limit."""

import json
import multiprocessing
import resource
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from jsonargparse import auto_cli
from measurement import WORK_DIRECTORY

from lightning_fer.data.config import DataConfig
from lightning_fer.data.labeling import validate_samples
from lightning_fer.data.readers import long_form, raw_table, records
from lightning_fer.data.reading import read_samples
from lightning_fer.schema import FEA_NAMES

DIRECTORY = WORK_DIRECTORY / "readers"
RATE_HZ = 90
FRAMES = np.random.default_rng(0).random((997, len(FEA_NAMES))).round(3).tolist()
ROWS = [",".join(map(str, frame)) for frame in FRAMES]


def write_lines(name: str, *blocks: Iterable[str]) -> dict:
    with (DIRECTORY / name).open("w") as file:
        for block in blocks:
            file.writelines(block)
    return {}


def format_rows(template: str, count: int, rows: list[str] = ROWS) -> Iterable[str]:
    return (template % (index / RATE_HZ, rows[index % len(rows)]) for index in range(count))


def write_csv(count: int) -> dict:
    return write_lines("P1.csv", [f"time,{','.join(FEA_NAMES)}\n"], format_rows("%.4f,%s\n", count))


def write_json_lines(count: int) -> dict:
    return write_lines("P1.jsonl", format_rows('{"time":%.4f,"weights":[%s],"eyes":{"valid":true}}\n', count))


def write_json(count: int) -> dict:
    frames = format_rows('{"time":%.4f,"weights":[%s]},', count)
    return write_lines("P1.json", ['{"frames":['], frames, ['{"end":true}]}'])


def write_long_format(count: int) -> dict:
    blocks = ["".join(f"@,{name},{value}\n" for name, value in zip(FEA_NAMES, frame, strict=True)) for frame in FRAMES]
    rows = (blocks[index % len(blocks)].replace("@", f"{index / RATE_HZ:.4f}") for index in range(count))
    return write_lines("P1.csv", ["time,name,value\n"], rows)


def write_workbook(count: int) -> dict:
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.append(["time", *FEA_NAMES])
    for index in range(count):
        sheet.append([index / RATE_HZ, *FRAMES[index % len(FRAMES)]])
    workbook.save(DIRECTORY / "P1.xlsx")
    return {}


def write_bids(count: int) -> dict:
    write_lines("P1_channels.tsv", ["name\ttype\n"], (f"{name}\tMISC\n" for name in FEA_NAMES))
    write_lines("P1_motion.json", [json.dumps({"SamplingFrequency": RATE_HZ})])
    rows = [row.replace(",", "\t") + "\n" for row in ROWS]
    return write_lines("P1_motion.tsv", (rows[index % len(rows)] for index in range(count)))


def write_events(count: int) -> dict:
    """Each participant has a log of 10 s, with 50 events."""
    participants = range(count // (10 * RATE_HZ))
    for number in participants:
        rows = format_rows(f"%.4f,%s,{number}\n", 10 * RATE_HZ)
        write_lines(f"P{number}.csv", [f"time,{','.join(FEA_NAMES)},subject\n"], rows)
    events = (f"P{number},{index / 5},0.2,c{index % 7}\n" for number in participants for index in range(50))
    write_lines("events.csv", ["participant,onset,duration,label\n"], events)
    return {"events": str(DIRECTORY / "events.csv")}


# The writer, a usual frame count, and the frame count just below the format's limit.
FORMATS: dict[str, tuple[Callable[[int], dict], int, int | None]] = {
    "csv": (write_csv, 27_000, raw_table.MAX_FRAMES),
    "bids": (write_bids, 27_000, None),
    "jsonl": (write_json_lines, 27_000, records.MAX_LINES_BYTES // 430),
    "json": (write_json, 27_000, records.MAX_DOCUMENT_BYTES // 405),
    "long": (write_long_format, 5_400, long_form.MAX_ROWS // len(FEA_NAMES)),
    "xlsx": (write_workbook, 1_800, None),
    "events": (write_events, 27_000, None),
}


def measure_reading(options: dict) -> tuple[int, float, float]:
    """Return the row count, CPU seconds and peak memory in GB, under an address space limit of 4 GB."""
    resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
    start = time.process_time()
    samples = validate_samples(read_samples(DataConfig(str(DIRECTORY), **options), {"fea"}))
    return len(samples), time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_readers(formats: list[str] | None = None, limits: bool = False) -> None:
    """Print a row for each format and size.

    Args:
        formats: By default all of csv, bids, jsonl, json, long, xlsx and events.
        limits: Read a file at the stated limit, instead of the two usual sizes.
    """
    for name in formats or FORMATS:
        write, usual_count, max_count = FORMATS[name]
        for count in filter(None, [max_count] if limits else [usual_count, 10 * usual_count]):
            shutil.rmtree(DIRECTORY, ignore_errors=True)
            DIRECTORY.mkdir(parents=True)
            options = write(count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                row_count, seconds, gigabytes = process.submit(measure_reading, options).result()
            print(f"{name}: {row_count:,} frames, {seconds:.2f} s, {gigabytes:.2f} GB", flush=True)
    shutil.rmtree(DIRECTORY, ignore_errors=True)


if __name__ == "__main__":
    auto_cli(measure_readers)
