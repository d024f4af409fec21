"""A process that runs one slot's tasks, and sends their output and results to the scheduler."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from lightning_fer.errors import UserError
from lightning_fer.experiments.display import OutputEvent, redirect_output
from lightning_fer.experiments.resources import Slot
from lightning_fer.utils.processes import initialize_child_process, start_process_context

_STOP_TIMEOUT_S = 5


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None


def run_task(function: Callable[[], Any]) -> Outcome:
    """An error other than a UserError is a defect, so its traceback is printed too."""
    try:
        return Outcome(function())
    except UserError as error:
        return Outcome(error=str(error))
    except Exception as error:
        traceback.print_exc()
        return Outcome(error=f"{type(error).__name__}: {error}")


def start_worker_context() -> Any:
    return start_process_context("lightning_fer.experiments.preload")


class Worker:
    def __init__(self, slot: Slot, is_terminal: bool) -> None:
        context = start_worker_context()
        self.connection, child_connection = context.Pipe()
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": _get_visible_device(slot.gpu)}
        self._process = context.Process(target=_serve, args=(child_connection, slot, environment, is_terminal))
        self._process.start()
        child_connection.close()
        self.is_alive = True

    def submit(self, function: Callable[[], Any]) -> None:
        with suppress(OSError):  # `receive` reports a process that has died
            self.connection.send(function)

    def receive(self) -> OutputEvent | Outcome:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.stop()
            return Outcome(
                error=f"Its process ended with exit code {self._process.exitcode}, perhaps for lack of memory. "
                "A lower --jobs needs less."
            )

    def terminate(self) -> None:
        self._process.terminate()

    def stop(self) -> None:
        self.is_alive = False
        self.connection.close()
        self._process.join(_STOP_TIMEOUT_S)
        self._process.kill()


def _get_visible_device(gpu: int | None) -> str:
    """A worker sees its own GPU only, so that it allocates no memory on another."""
    if gpu is None:
        return ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[gpu] if visible else str(gpu)


def _serve(connection: Connection, slot: Slot, environment: dict[str, str], is_terminal: bool) -> None:
    initialize_child_process()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which lets a search release its process pool
    os.environ.clear()
    os.environ.update(environment)
    if sys.platform != "win32":
        os.nice(slot.niceness)
    torch.set_num_threads(slot.thread_count)
    send_lock = threading.Lock()  # tqdm also writes from a thread of its own

    def send(message: OutputEvent | Outcome) -> None:
        with send_lock:
            connection.send(message)

    with suppress(EOFError, ConnectionError), redirect_output(send, is_terminal):
        while True:  # until the scheduler closes the connection
            outcome = run_task(connection.recv())
            torch.cuda.empty_cache()  # for the other processes on this GPU
            send(outcome)
