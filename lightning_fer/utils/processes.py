"""Child processes that exit with their parent, even after SIGKILL."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from typing import Any

_PARENT_PID_VARIABLE = "LIGHTNING_FER_PARENT"


def register_parent_pid() -> None:
    os.environ[_PARENT_PID_VARIABLE] = str(os.getpid())


def start_parent_watchdog() -> None:
    """Start a watchdog thread, because an orphaned process would keep its GPU memory and its run's lock."""
    parent_pid = os.environ.pop(_PARENT_PID_VARIABLE, None)

    def poll_parent() -> None:
        while str(os.getppid()) == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    if parent_pid == str(os.getppid()):  # the variable is also set in the parent itself and in its grandchildren
        threading.Thread(target=poll_parent, daemon=True).start()


def start_process_context(module: str) -> Any:
    """Return a multiprocessing context. Its fork server imports `module` once, in the background."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([module])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def initialize_child_process() -> None:
    """Make a child of `start_process_context` ignore SIGINT, which its parent handles, and exit with the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
