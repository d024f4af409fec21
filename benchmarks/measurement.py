"""Measure the wall time and peak memory of a subprocess."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
WORK_DIRECTORY = BENCHMARK_DIRECTORY / "work"


@dataclass
class Measurement:
    seconds: float
    megabytes: float  # the peak of its largest process
    timings: dict[str, tuple[float, int]]
    gpu_megabytes: float = 0  # the peak of all processes together

    def __add__(self, other: "Measurement") -> "Measurement":
        return Measurement(self.seconds + other.seconds, max(self.megabytes, other.megabytes), {})

    def extrapolate(self, items: dict[str, int]) -> "Measurement":
        """Extrapolate to `items` per section, by adding the remaining items at their median time."""
        remaining_seconds = sum(
            (count - self.timings[section][1]) * self.timings[section][0] for section, count in items.items()
        )
        return Measurement(self.seconds + remaining_seconds, self.megabytes, {}, self.gpu_megabytes)

    def get_item_time(self, section: str) -> "Measurement":
        return Measurement(self.timings[section][0], self.megabytes, {})


@contextmanager
def sample_gpu_memory() -> Iterator[list[float]]:
    """After the block, the list holds the first GPU's used memory, five times a second. It is empty without a GPU."""
    samples: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    query = "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=200"
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += [float(word) for word in sampler.communicate()[0].split() if word.isdecimal()]


def measure(*command: object) -> Measurement:
    WORK_DIRECTORY.mkdir(exist_ok=True)
    log = WORK_DIRECTORY / "last.log"
    environment = os.environ | {"PYTHONPATH": str(BENCHMARK_DIRECTORY)}
    with log.open("w") as output, sample_gpu_memory() as gpu_megabytes:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    log_text = log.read_text()
    if status:
        sys.exit(f"{log_text[-3000:]}\nFailed: {' '.join(map(str, command))}")
    timings = [json.loads(line.partition("TIMINGS ")[2]) for line in log_text.splitlines() if "TIMINGS " in line]
    return Measurement(seconds, usage.ru_maxrss / 1024, timings[0] if timings else {}, max(gpu_megabytes, default=0))


def run_cli(*arguments: object) -> Measurement:
    return measure(sys.executable, "-m", "lightning_fer", *arguments)


def run_script(name: str, *arguments: object) -> Measurement:
    return measure(sys.executable, BENCHMARK_DIRECTORY / name, *arguments)
