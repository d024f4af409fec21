"""Private names of torch, timm and Lightning."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models._efficientnet_blocks import SqueezeExcite  # timm exports only a class that its models do not use

__all__ = ["SqueezeExcite"]

_HOOK_REGISTRIES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def disable_signal_handlers(trainer: Any) -> None:
    """Lightning's SIGTERM handler exits with 0, after a collective that can deadlock. No option disables it."""
    trainer._signal_connector.register_signal_handlers = lambda: None


def get_tensor_versions(*tensors: torch.Tensor | None) -> tuple[int, ...]:
    """Autograd's counters of in-place modifications. No public API detects that a tensor has changed."""
    return tuple(tensor._version for tensor in tensors if tensor is not None)


def disable_buffer_broadcast(ddp_strategy: Any) -> None:
    """DDP would copy 250 constant buffers from rank 0 in each step. A model has no public API to disable that."""
    ddp_strategy._ddp_kwargs.setdefault("broadcast_buffers", False)


def get_hook_registries(modules: Sequence[torch.nn.Module]) -> list[dict]:
    """The dicts that hold the hooks of these modules, and the global hooks. No public call lists them."""
    global_registries = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOK_REGISTRIES]
    return global_registries + [getattr(module, name) for module in modules for name in _HOOK_REGISTRIES]


def get_tensor_registries(modules: Sequence[torch.nn.Module]) -> list[dict]:
    """The dicts that hold their parameters and buffers. `Module.parameters` is too slow to call in each step."""
    return [registry for module in modules for registry in (module._parameters, module._buffers) if registry]


def copy_tensors(tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Copies with the same strides, in a few kernel launches instead of one for each tensor."""
    copies = iter(torch._foreach_mul([tensor for tensor in tensors if tensor is not None], 1))
    return [None if tensor is None else next(copies) for tensor in tensors]


def get_start_method(ddp_strategy: Any) -> str:
    """How a DDPStrategy starts its processes: popen, spawn, fork or forkserver. It has no public getter."""
    return ddp_strategy._start_method
