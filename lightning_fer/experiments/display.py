"""One progress display for concurrent tasks, which receives their stdout and stderr."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Literal, NamedTuple, Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

_CURSOR_UP = "\x1b[A"  # with which tqdm returns from a nested bar


class OutputEvent(NamedTuple):
    channel: Literal["stdout", "stderr", "progress"]
    line: str


class _EventStream(io.TextIOBase):
    """Turns text into events. A progress bar is text that starts with a carriage return."""

    encoding = "utf-8"

    def __init__(self, channel: Literal["stdout", "stderr"], send: Callable[[OutputEvent], None], tty: bool) -> None:
        self._channel, self._send, self._is_terminal = channel, send, tty
        self._partial_line = ""

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            if bar := text.strip():
                self._send(OutputEvent("progress", bar))
            return len(text)
        *lines, self._partial_line = (self._partial_line + text.replace(_CURSOR_UP, "")).split("\n")
        for line in filter(str.strip, lines):
            self._send(OutputEvent(self._channel, line))
        return len(text)


@contextmanager
def redirect_output(send: Callable[[OutputEvent], None], is_terminal: bool) -> Iterator[None]:
    stdout, stderr = _EventStream("stdout", send, is_terminal), _EventStream("stderr", send, is_terminal)
    with redirect_stdout(stdout), redirect_stderr(stderr):  # type: ignore[type-var]
        yield


class Display:
    """Prints each line under its task's title. A terminal also shows the running and the waiting tasks below."""

    def __init__(self, titles: list[str]) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr, "progress": sys.stderr}
        self.is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        self._waiting = dict.fromkeys(titles)
        self._running: dict[str, tuple[str, str]] = {}  # title → device and latest progress bar
        self._total_count, self._finished_count, self._failed_count = len(titles), 0, 0
        self._console = Console(file=sys.stdout, markup=False, emoji=False, highlight=False)
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        if self.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def start_task(self, title: str, device: str) -> None:
        del self._waiting[title]
        self._running[title] = device, ""

    def end_task(self, title: str, has_failed: bool) -> None:
        self._waiting.pop(title, None)
        self._running.pop(title, None)
        self._failed_count += has_failed
        self._finished_count += not has_failed

    def show_event(self, title: str, event: OutputEvent) -> None:
        stage_name = re.split(r",| \(", title)[0]
        line = event.line.removeprefix(f"{stage_name}: ")
        if not self.is_terminal:
            print(f"{title}: {line}", file=self._streams[event.channel], flush=True)
        elif event.channel != "progress":
            self._console.print(f"{title}: {line}", soft_wrap=True)
        elif title in self._running:
            self._running[title] = self._running[title][0], line

    def _render(self) -> Group:
        """Called by rich's thread, and so it reads copies."""
        running, waiting = dict(self._running), list(self._waiting)
        failed = f", {self._failed_count} failed or skipped" if self._failed_count else ""
        lines = ["", f"{self._finished_count} of {self._total_count} finished{failed}"]
        width = max(map(len, running), default=0)
        lines += [f"  {title:<{width}}  {device:<5} {bar}" for title, (device, bar) in running.items()]
        if waiting:
            lines.append(f"  {len(waiting)} waiting: {'; '.join(waiting[:50])}")
        return Group(*(Text(line, no_wrap=True, overflow="ellipsis") for line in lines))
