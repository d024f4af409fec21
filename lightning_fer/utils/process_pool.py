"""A parallel map whose processes exit with their parent."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from joblib import effective_n_jobs
from threadpoolctl import threadpool_limits

from lightning_fer.errors import UserError
from lightning_fer.utils.processes import initialize_child_process, start_process_context


def check_job_count(jobs: int) -> None:
    if jobs < 1 and jobs != -1:
        raise UserError(f"--jobs must be 1 or more, or -1 for all cores, got {jobs}.")


def map_unordered(function: Callable, items: Sequence, jobs: int, module: str) -> Iterator:
    """Yield the results in order of completion, from `jobs` processes (-1: one for each core) that import `module`."""
    process_count = min(effective_n_jobs(jobs), len(items))
    if process_count <= 1:
        with threadpool_limits(1):
            yield from map(function, items)
        return
    with ProcessPoolExecutor(process_count, start_process_context(module), _initialize_process) as pool:
        try:
            for future in as_completed([pool.submit(function, item) for item in items]):
                yield future.result()
        except BrokenProcessPool as error:
            raise UserError("A worker process was killed, perhaps for lack of memory. Lower --jobs.") from error
        except BaseException:
            for process in multiprocessing.active_children():  # a running call could take minutes to end
                process.kill()
            raise


def _initialize_process() -> None:
    initialize_child_process()
    threadpool_limits(1)
