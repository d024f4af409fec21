"""The devices and CPU cores of an experiment, divided into slots that each run one task at a time."""

import os
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import joblib
import torch

from lightning_fer.engine.trainer import create_device_count_error
from lightning_fer.errors import UserError
from lightning_fer.utils.process_pool import check_job_count

_SHARED_SLOTS_PER_GPU = 3
_MAX_CORE_SLOTS = 16  # each process holds its own copy of the data
_MAX_THREADS_PER_GPU = 4
_SEARCH_SLOTS = 2  # the second search uses the cores that the last fits of the first leave idle
# Unix niceness. A process that feeds a device must never wait for a core.
_CORE_NICENESS, _SEARCH_NICENESS = 5, 15


class Resource(Enum):
    """What a task needs."""

    DEVICE = auto()  # a GPU that runs no other backbone. Without GPUs, a share of the CPU's threads
    SHARED_GPU = auto()
    CORE = auto()  # one CPU thread
    IDLE_CORES = auto()  # all cores, at a low priority


@dataclass(frozen=True, eq=False)
class Slot:
    resource: Resource
    gpu: int | None = None
    thread_count: int = 1
    niceness: int = 0


@dataclass(frozen=True)
class Resources:
    device_count: int
    gpus: list[int]  # empty on CPUs
    core_count: int

    @classmethod
    def from_options(cls, trainer: dict[str, Any], jobs: int) -> "Resources":
        """`trainer` holds the --trainer options, and `jobs` is the number of cores to use, or -1 for all."""
        check_job_count(jobs)
        launch_count = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
        if launch_count > 1 or trainer.get("num_nodes", 1) != 1:
            raise UserError("Start this command once, on one machine: it starts its own processes.")
        os.environ["SLURM_STEP_NUM_TASKS"] = "1"  # so that no Trainer waits for SLURM to start them
        core_count = joblib.cpu_count() if jobs == -1 else jobs
        return cls(*parse_devices(trainer), core_count)

    @property
    def is_serial(self) -> bool:
        """Worker processes gain nothing where one model already keeps the whole CPU busy."""
        return self.core_count == 1 or (self.core_count == 2 and self.device_count == 1 and not self.gpus)

    def create_slots(self) -> list[Slot]:
        thread_count = max(1, min(torch.get_num_threads(), self.core_count) // self.device_count)
        if self.gpus:
            slots = [Slot(Resource.DEVICE, gpu, min(thread_count, _MAX_THREADS_PER_GPU)) for gpu in self.gpus]
            slots += [Slot(Resource.SHARED_GPU, gpu) for gpu in self.gpus * _SHARED_SLOTS_PER_GPU]
        else:
            slots = [Slot(Resource.DEVICE, thread_count=thread_count) for _ in range(self.device_count)]
        core_slot_count = max(self.device_count, min(self.core_count - 1, _MAX_CORE_SLOTS))
        slots += [Slot(Resource.CORE, niceness=_CORE_NICENESS) for _ in range(core_slot_count)]
        return slots + [Slot(Resource.IDLE_CORES, niceness=_SEARCH_NICENESS) for _ in range(_SEARCH_SLOTS)]


def parse_devices(trainer: dict[str, Any]) -> tuple[int, list[int]]:
    """The number of devices that the --trainer options select, and their indices if they are GPUs."""
    allows_gpus = trainer.get("accelerator", "auto") in ("auto", "gpu", "cuda")
    gpu_count = torch.cuda.device_count() if allows_gpus else 0
    devices = trainer.get("devices", 1)
    if devices in ("auto", -1):
        devices = max(gpu_count, 1)
    if isinstance(devices, int) and devices > 0 and not gpu_count:
        if devices > 1 and allows_gpus:
            raise create_device_count_error(devices)
        return devices, []
    gpus = list(range(devices)) if isinstance(devices, int) else devices
    if not (gpus and isinstance(gpus, list) and set(gpus) <= set(range(gpu_count))):
        raise UserError(f"--trainer.devices takes a count, a list or auto, and this machine has {gpu_count} GPUs.")
    return len(gpus), gpus
