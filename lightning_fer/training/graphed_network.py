"""The forward and backward passes of a training step, replayed from CUDA graphs.

`torch.cuda.make_graphed_callables` does not suffice: it must run before DDP wraps the model, which excludes a new
capture in each phase, and it returns gradients that its next replay overwrites, which breaks their accumulation.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d

from lightning_fer.internals.torch_private import copy_tensors, get_hook_registries, get_tensor_registries
from lightning_fer.networks.layers import is_distributed
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.cuda_graphs import CaptureError, Graph, warm_up

# Their modules have no side effects or random numbers on the host, which a replay would skip.
_CAPTURABLE_PACKAGES = ("torch", "timm", "torchvision", "lightning_fer")
_MAX_CAPTURES = 2  # the full batch, and the last batch of an epoch


class GraphedNetwork:
    """Calls `network` through CUDA graphs where that gives the eager result, and eagerly otherwise.

    A graph holds the addresses of the network's tensors and the values of its scalar attributes. Each call compares
    those with the previous call's. After a change, that call runs eagerly, and the next one captures again.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._captures: list[_Capture] = []
        self._reported_reasons: set[str] = set()
        self._has_failed = False
        self._reset()

    def __call__(self, images: Tensor) -> Tensor:
        if self._read_state() != self._state:
            self._reset()
        elif self._eager_reason:
            self.report_eager(self._eager_reason)
        elif len(images) and not images.requires_grad and (capture := self._get_capture(images)):
            return _Replay.apply(capture, images, *capture.parameters)
        return self.network(images)

    def report_eager(self, reason: str) -> None:
        if reason not in self._reported_reasons:
            self._reported_reasons.add(reason)
            rank_zero_only(print_lines)(f"Training without CUDA graphs: {reason}.")

    def _reset(self) -> None:
        modules = list(self.network.modules())
        self._captures.clear()
        self._tensor_registries = get_tensor_registries(modules)
        self._hook_registries = get_hook_registries(modules)
        self._scalars = [
            (vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if isinstance(value, bool | float) or name in ("p", "drop_prob")
        ]
        self._uses_batch_statistics = any(
            isinstance(module, BatchNorm1d | BatchNorm2d | nn.SyncBatchNorm)
            and (module.training or not module.track_running_stats)
            for module in modules
        )
        self._state = self._read_state()
        if not self._has_failed:
            self._eager_reason = self._find_eager_reason(modules)

    def _read_state(self) -> tuple:
        tensors = [tensor for registry in self._tensor_registries for tensor in registry.values() if tensor is not None]
        return (
            [tensor.data_ptr() for tensor in tensors],
            [tensor.requires_grad for tensor in tensors],
            [attributes[name] for attributes, name in self._scalars],
            any(self._hook_registries),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )

    def _find_eager_reason(self, modules: list[nn.Module]) -> str | None:
        if any(self._hook_registries):
            return "the network has module hooks"
        for module in modules:
            if "forward" in vars(module) or type(module).__module__.partition(".")[0] not in _CAPTURABLE_PACKAGES:
                return f"{type(module).__name__} has a user-defined forward"
        if self._uses_batch_statistics and is_distributed():
            return "BatchNorm statistics are synchronized across devices"
        return None

    def _get_capture(self, images: Tensor) -> "_Capture | None":
        for capture in self._captures:
            static_images = capture.static_images
            # Without batch statistics the rows are independent, so a smaller batch can use the first rows of a graph.
            fits = len(images) == len(static_images) or (
                len(images) < len(static_images) and not self._uses_batch_statistics
            )
            if fits and (images.shape[1:], images.dtype) == (static_images.shape[1:], static_images.dtype):
                return None if capture.is_awaiting_backward() else capture
        if len(self._captures) == _MAX_CAPTURES:
            return None
        try:
            self._captures.append(_Capture(self.network, images))
        except CaptureError as error:
            self._has_failed, self._eager_reason = True, f"the network cannot be captured ({error})"
            self.report_eager(self._eager_reason)
            return None
        return self._captures[-1]


class _Capture:
    """The two graphs for one batch shape."""

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self.parameters = list(trainable.values())
        self.static_images = images.clone()
        self.pending_node: Callable[[], object] = lambda: None
        # New leaves on the same memory. DDP keeps the parameters' own autograd nodes, which are bound to the default
        # stream, and a capture must not use that stream.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in trainable.items()}
        device = images.device

        def run_forward() -> Tensor:
            is_enabled = torch.is_autocast_enabled("cuda")
            with torch.autocast("cuda", torch.get_autocast_dtype("cuda"), is_enabled, cache_enabled=False):
                return torch.func.functional_call(network, leaves, self.static_images)

        def run_backward(logits: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
            with torch.autocast("cuda", enabled=False):
                # retain_graph keeps the activations intact, so that one forward pass allows several backward passes.
                return torch.autograd.grad(logits, [*leaves.values()], gradient, retain_graph=True, allow_unused=True)

        def run_both() -> None:
            logits = run_forward()
            run_backward(logits, torch.zeros_like(logits))

        buffers = list(network.buffers())
        buffer_values = [buffer.clone() for buffer in buffers]
        warm_up(run_both, device)
        for buffer, value in zip(buffers, buffer_values, strict=True):  # the warm-up has moved BatchNorm statistics
            buffer.data.copy_(value)  # keeps its version, which the backward pass of an earlier eager call checks
        self.forward_graph = Graph(run_forward, device)
        logits = self.forward_graph.output
        self.static_gradient = gradient = torch.zeros_like(logits)
        self.backward_graph = Graph(lambda: run_backward(logits, gradient), device, self.forward_graph)

    def is_awaiting_backward(self) -> bool:
        """A second forward pass would overwrite the activations of the first."""
        return self.pending_node() is not None


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, capture: _Capture, images: Tensor, *parameters: Tensor) -> Tensor:
        context.capture, capture.pending_node = capture, weakref.ref(context)
        capture.static_images[: len(images)].copy_(images)
        return capture.forward_graph.replay()[: len(images)].clone()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        capture, row_count = context.capture, len(gradient)
        capture.pending_node = lambda: None
        capture.static_gradient[:row_count].copy_(gradient)
        if row_count < len(capture.static_gradient):
            capture.static_gradient[row_count:].zero_()
        return None, None, *copy_tensors(capture.backward_graph.replay())
