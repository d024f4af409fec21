"""Console output. Rich markup is disabled, so that names from user files are printed literally."""

import io
import sys
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

from rich.console import Console, RenderableType
from tqdm import tqdm


def print_lines(*lines: str) -> None:
    """Print lines, unwrapped so that paths can be copied, above any progress bar."""
    for line in lines:
        (tqdm.write if sys.stderr.isatty() else print)(line)
    sys.stdout.flush()


def suppress_output() -> AbstractContextManager:
    """For a check whose messages the real work prints again."""
    return redirect_stdout(io.StringIO())


def print_table(table: RenderableType) -> None:
    """Print `table` at full width: a narrow terminal may wrap lines, but no value is truncated."""
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def create_progress_bar(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Return a transient progress bar. If stderr is not a terminal, it starts after 30 s and updates every 30 s."""
    interval_s = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(items, description, leave=False, mininterval=interval_s, maxinterval=60, delay=interval_s, **options)


class StatusLine:
    """Status on stderr: one overwritten line on a terminal, otherwise at most one line per second."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._last_status = ""
        self._last_update_time = 0.0

    def show(self, status: str) -> None:
        if status != self._last_status and time.monotonic() > self._last_update_time + (
            0.1 if self._is_terminal else 1
        ):
            self._last_status, self._last_update_time = status, time.monotonic()
            printable = "".join(filter(str.isprintable, status))
            print(f"\r{printable:<40}" if self._is_terminal else f"{printable}\n", end="", file=sys.stderr, flush=True)

    def print_line(self, line: str, bell: bool = False) -> None:
        """Print a line that the next status does not overwrite."""
        print(f"\r{line:<40}" + "\a" * bell if self._is_terminal else line, file=sys.stderr, flush=True)
        self._last_status = ""
