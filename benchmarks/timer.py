"""The timer of every benchmarked process. It needs only the standard library, so Keras's venv can use it."""

import json
import statistics
import time
from collections.abc import Callable


class Timer:
    def __init__(self) -> None:
        self.timings: dict[str, list[tuple[float, int]]] = {}  # section → the seconds and item count of each interval
        self.restart()

    def restart(self) -> None:
        self.start_time = time.perf_counter()

    def record(self, section: str, items: int = 1) -> None:
        self.timings.setdefault(section, []).append((time.perf_counter() - self.start_time, items))
        self.restart()

    def repeat(self, section: str, call: Callable[[], object], times: int) -> None:
        for _ in range(times):
            self.restart()
            call()
            self.record(section)

    def report(self) -> None:
        """Print each section's median seconds per item, excluding the first interval, and its item count."""
        summary = {
            section: (
                statistics.median(seconds / items for seconds, items in intervals[1:] or intervals),
                sum(items for _, items in intervals),
            )
            for section, intervals in self.timings.items()
        }
        print(f"\nTIMINGS {json.dumps(summary)}", flush=True)
