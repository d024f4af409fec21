"""Device-specific precision, allocator and seeding settings, and GPU checks."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lightning_fer.errors import UserError

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h


def get_autocast_dtype(device_type: str) -> torch.dtype | None:
    """In bf16, the only 16-bit type that is fast on a CPU, the backbone's features are 7% off. In fp16 it is 0.6%."""
    return torch.float16 if device_type == "cuda" else None


def enable_autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@contextmanager
def enforce_fp32(device: torch.device) -> Iterator[None]:
    """Disable autocast, and cuDNN's TF32, whose 10-bit mantissa would make a prediction depend on its batch."""
    if device.type == "cpu" and not torch.is_autocast_enabled("cpu"):  # the rest takes longer than an MLP's frame
        yield
        return
    cudnn: Any = torch.backends.cudnn
    previous = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        with enable_autocast(device, None):
            yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = previous


def configure_malloc() -> None:
    """glibc returns freed large blocks to the kernel, and a CPU then spends a third of each step on page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # release the memory that an earlier stage has retained
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_MXFAST, 0)  # fastbin chunks would keep large blocks from coalescing


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would take a millisecond, to queue work for every kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def describe_device(device: torch.device, count: int) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return name if count == 1 else f"{count} × {name}"


def check_usable(device: torch.device) -> None:
    """Lightning counts GPUs by asking the driver, and so also those that this build of torch cannot use."""
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device).add_(1).item()
    except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        reason = str(error).strip().partition("\n")[0]
        if "out of memory" in reason or "busy" in reason:
            raise UserError(f"{device} is busy ({reason}). Choose another, as in --trainer.devices '[1]'.") from error
        raise UserError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use this GPU: {reason} "
            "CUDA 13 needs driver 580 or later, and a newer GPU than the V100. For older ones, run: pip install "
            "--force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126 "
            "Or pass --trainer.accelerator cpu."
        ) from error


def explain_missing_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return "This torch is built without CUDA."
    return "No GPU is visible" + (": ask SLURM for one, as with --gres=gpu:1." if "SLURM_JOB_ID" in os.environ else ".")
