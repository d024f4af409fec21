"""CUDA graph capture. A replay launches all kernels of a function in one call, without running its Python code."""

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class CaptureError(Exception):
    """The function cannot be captured, and must run eagerly."""


class Graph(Generic[T]):
    """The kernels of one call of `function`. Each `replay` reads the same tensors, and overwrites `output`."""

    def __init__(
        self, function: Callable[[], T], device: torch.device, share_memory_with: "Graph | None" = None
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        pool = share_memory_with._graph.pool() if share_memory_with else None
        stream = _get_capture_stream(device)
        generator = torch.cuda.default_generators[device.index]
        generator_state = generator.clone_state()
        try:
            # A failed capture would not restore the current stream, so an outer context does. thread_local lets NCCL's
            # watchdog and a DataLoader's pinning thread call CUDA meanwhile.
            with torch.cuda.stream(stream), torch.cuda.graph(self._graph, pool, stream, "thread_local"):
                self.output = function()
        except RuntimeError as error:
            generator.graphsafe_set_state(generator_state)  # the previous state object stays in capture mode
            raise CaptureError(str(error).partition("\n")[0]) from error

    def replay(self) -> T:
        self._graph.replay()
        return self.output


def warm_up(function: Callable[[], object], device: torch.device) -> None:
    """Call `function` on the capture stream, so that cuDNN and cuBLAS initialize outside the graph.

    The random number generator keeps its state.
    """
    stream = _get_capture_stream(device)
    torch.cuda.synchronize(device)
    with torch.random.fork_rng([device]), torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize(device)


class GraphedTransform:
    """Replays `transform`, a function of one tensor that needs no gradients, from a graph for each input shape."""

    def __init__(self, transform: Callable[[Tensor], Tensor]) -> None:
        self.transform = transform
        self._graphs: dict[torch.Size, tuple[Tensor, Graph[Tensor]]] = {}

    def __call__(self, values: Tensor) -> Tensor:
        if not len(values):
            return self.transform(values)
        if values.shape not in self._graphs:
            static_input = values.clone()
            warm_up(lambda: self.transform(static_input), values.device)
            self._graphs[values.shape] = static_input, Graph(lambda: self.transform(static_input), values.device)
        static_input, graph = self._graphs[values.shape]
        static_input.copy_(values)
        return graph.replay().clone()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)
