"""Runs each task as soon as its dependencies have finished and a slot of its resource is free."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch

from lightning_fer.errors import UserError
from lightning_fer.experiments.display import Display, OutputEvent, redirect_output
from lightning_fer.experiments.resources import Resource, Resources, Slot
from lightning_fer.experiments.workers import Outcome, Worker, run_task, start_worker_context


@dataclass(eq=False)
class Task:
    title: str  # unique
    function: Callable[..., Any]  # picklable. It is called with the results of `dependencies`
    resource: Resource
    dependencies: Sequence["Task"] = ()
    outcome: Outcome | None = None  # set by the scheduler
    is_skipped: bool = False  # because a dependency has failed

    @property
    def has_succeeded(self) -> bool:
        return self.outcome is not None and self.outcome.error is None

    @property
    def result(self) -> Any:
        return self.outcome and self.outcome.result

    def bind_results(self) -> Callable[[], Any]:
        return partial(self.function, *(dependency.result for dependency in self.dependencies))


class Scheduler:
    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        if not resources.is_serial:
            start_worker_context()

    @property
    def trainer_devices(self) -> int | list[int]:
        """The `devices` of a task's Trainer. A worker process sees only its own GPU."""
        return self.resources.gpus[:1] if self.resources.is_serial and self.resources.gpus else 1

    def run(self, tasks: Sequence[Task]) -> None:
        """`tasks` are in the order of their priority, and each comes after its dependencies."""
        with Display([task.title for task in tasks]) as display:
            if self.resources.is_serial:
                self._run_serially(tasks, display)
            else:
                _WorkerPool(self.resources.create_slots(), display).run(tasks)

    def _run_serially(self, tasks: Sequence[Task], display: Display) -> None:
        """With the thread count of a worker, on which the rounding of a CPU's results depends."""
        thread_counts = {slot.resource: slot.thread_count for slot in self.resources.create_slots()}
        original_thread_count = torch.get_num_threads()
        try:
            for task in tasks:
                if _skip_after_failure(task, display):
                    continue
                torch.set_num_threads(thread_counts[task.resource])
                display.start_task(task.title, "")
                with redirect_output(partial(display.show_event, task.title), display.is_terminal):
                    outcome = run_task(task.bind_results())
                _record_outcome(task, outcome, display)
        finally:
            torch.set_num_threads(original_thread_count)


def raise_for_failures(tasks: Sequence[Task]) -> None:
    failed = [task for task in tasks if not (task.has_succeeded or task.is_skipped)]
    lines = [f"{task.title} failed: {task.outcome.error}" for task in failed if task.outcome]
    if skipped := [task.title for task in tasks if task.is_skipped]:
        lines.append(f"Skipped, because they depend on that: {'; '.join(skipped)}.")
    if lines:
        raise UserError("\n".join([*lines, "The same command keeps what has finished, and tries the rest again."]))


class _WorkerPool:
    """A slot's worker starts with its first task, and keeps its CUDA context for the next."""

    def __init__(self, slots: list[Slot], display: Display) -> None:
        self.slots, self.display = slots, display
        self.workers: dict[Slot, Worker] = {}
        self.running: dict[Slot, Task] = {}

    def run(self, tasks: Sequence[Task]) -> None:
        try:
            waiting = self._start_ready_tasks(tasks)
            while self.running:
                if self._receive_messages():
                    waiting = self._start_ready_tasks(waiting)
        finally:
            for slot in self.running:  # after Ctrl-C. Their runs resume from the last checkpoint
                self.workers[slot].terminate()
            for worker in self.workers.values():
                worker.connection.close()
            for worker in self.workers.values():
                worker.stop()

    def _start_ready_tasks(self, tasks: Sequence[Task]) -> list[Task]:
        """Returns the tasks that still wait."""
        waiting = []
        for task in tasks:
            if _skip_after_failure(task, self.display):
                continue
            is_ready = all(dependency.has_succeeded for dependency in task.dependencies)
            if is_ready and (slot := self._find_free_slot(task.resource)):
                self._start_task(task, slot)
            else:
                waiting.append(task)
        return waiting

    def _find_free_slot(self, resource: Resource) -> Slot | None:
        """On the GPU with the fewest running tasks."""
        busy_gpus = [slot.gpu for slot in self.running]
        free_slots = [slot for slot in self.slots if slot.resource is resource and slot not in self.running]
        return min(free_slots, key=lambda slot: busy_gpus.count(slot.gpu), default=None)

    def _start_task(self, task: Task, slot: Slot) -> None:
        if slot not in self.workers or not self.workers[slot].is_alive:
            self.workers[slot] = Worker(slot, self.display.is_terminal)
        self.running[slot] = task
        self.workers[slot].submit(task.bind_results())
        self.display.start_task(task.title, "CPU" if slot.gpu is None else f"GPU {slot.gpu}")

    def _receive_messages(self) -> bool:
        """Blocks until a worker has sent one. Returns whether a task has ended."""
        slots = {self.workers[slot].connection: slot for slot in self.running}
        for connection in wait(slots):
            slot = slots[connection]
            message = self.workers[slot].receive()
            if isinstance(message, OutputEvent):
                self.display.show_event(self.running[slot].title, message)
            else:
                _record_outcome(self.running.pop(slot), message, self.display)
        return len(self.running) < len(slots)


def _skip_after_failure(task: Task, display: Display) -> bool:
    if any(dependency.outcome and not dependency.has_succeeded for dependency in task.dependencies):
        task.outcome, task.is_skipped = Outcome(error="A dependency has failed."), True
        display.end_task(task.title, has_failed=True)
    return task.is_skipped


def _record_outcome(task: Task, outcome: Outcome, display: Display) -> None:
    task.outcome = outcome
    if outcome.error is not None:
        display.show_event(task.title, OutputEvent("stderr", f"Failed. {outcome.error}"))
    display.end_task(task.title, has_failed=not task.has_succeeded)
