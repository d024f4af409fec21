"""Faster replacements for a timm backbone's layers. None of them changes its result or its state dict."""

import math
from collections.abc import Callable
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, get_same_padding
from torch import Tensor, fx, nn
from torch.nn import functional

from lightning_fer.internals.torch_private import SqueezeExcite, get_tensor_versions
from lightning_fer.networks.layers import GlobalBatchNorm2d

_PLAIN_NORMS = (nn.BatchNorm2d, BatchNormAct2d, GlobalBatchNorm2d)


def replace_modules(backbone: nn.Module, create_replacement: Callable[[Any], nn.Module | None]) -> None:
    """Children come before their parents, and a module that occurs twice gets one replacement."""
    replacements: dict[nn.Module, nn.Module | None] = {}
    for name, module in reversed(list(backbone.named_modules(remove_duplicate=False))):
        if module not in replacements:
            replacements[module] = create_replacement(module)
        if (replacement := replacements[module]) is not None:
            backbone.set_submodule(name, replacement.train(module.training))


def optimize_layers(backbone: Any) -> None:
    def create_replacement(module: Any) -> nn.Module | None:
        if type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
            return FoldableConv2d(module)
        if type(module) is Conv2dSame:
            return FoldableConv2dSame(module)
        if type(module) is nn.SiLU:
            return InferenceInplaceSiLU(module.inplace)
        return FastSqueezeExcite(module) if type(module) is SqueezeExcite else None

    replace_modules(backbone, create_replacement)
    backbone.to(memory_format=torch.channels_last)


def fold_batchnorm(backbone: Any) -> None:
    """A frozen BatchNorm only scales and shifts, which the convolution before it can do at no cost."""
    convolutions = _find_convolutions_before_norms(backbone)
    backbone.folded_pairs = []

    def create_replacement(module: Any) -> nn.Module | None:
        if not (type(module) in _PLAIN_NORMS and module.track_running_stats):
            return None
        frozen = FrozenNorm(module, is_folded=module in convolutions)
        if frozen.is_folded:
            backbone.folded_pairs.append((convolutions[module], frozen))
        return frozen

    replace_modules(backbone, create_replacement)
    _update_folded_tensors(backbone)
    backbone.register_load_state_dict_post_hook(_update_folded_tensors)


@torch.no_grad()
def _update_folded_tensors(backbone: Any, *_: object) -> None:
    for convolution, norm in backbone.folded_pairs:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        convolution.scale = scale.view(-1, 1, 1, 1)
        convolution.shift = norm.bias - norm.running_mean * scale
        convolution.cache = {}


class FoldableConv2d(nn.Conv2d):
    """Takes over the parameters of `source`. `scale` and `shift` are those of a BatchNorm that is folded into it."""

    scale: Tensor | None
    shift: Tensor | None

    def __init__(self, source: Any) -> None:
        geometry = source.kernel_size, source.stride, source.padding, source.dilation, source.groups
        super().__init__(source.in_channels, source.out_channels, *geometry, device="meta")  # type: ignore[misc]
        self.weight, self.bias = source.weight, source.bias
        self.register_buffer("scale", None, persistent=False)
        self.register_buffer("shift", None, persistent=False)
        self.cache: dict[tuple, tuple] = {}  # dtype and device → the parameters' versions, and the cast tensors

    def forward(self, x: Tensor) -> Tensor:
        trains_on_cpu = x.is_cpu and self.weight.requires_grad and torch.is_grad_enabled() and self.training
        if trains_on_cpu and self.groups > 1 and x.shape[-1] < self.kernel_size[-1]:
            # On a map that is smaller than the kernel, oneDNN's weight gradient is three to ten times slower.
            rows, columns = map(int, self.padding)
            return self._convolve(functional.pad(x, (columns, columns, rows, rows)), 0)
        return self._convolve(x, self.padding)

    def _convolve(self, x: Tensor, padding: Any) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        geometry: Any = self.stride, padding, self.dilation, self.groups
        return functional.conv2d(x, *self._get_weight_and_bias(dtype), *geometry)

    def _get_weight_and_bias(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Frozen tensors are folded and cast only once."""
        bias = self.bias if self.scale is None else self.shift
        # A CUDA graph reads by address, and `cache` replaces its tensors.
        is_capturing = self.weight.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_capturing or torch.jit.is_tracing() or torch.compiler.is_compiling() or self.weight.is_inference():
            return self._fold_weight(), bias
        key = dtype, self.weight.device, torch.is_inference_mode_enabled()
        cached_version = self.cache.get(key, (None,))[0]
        if self.weight.requires_grad:
            if self.shift is not None and cached_version != "shift":
                self.cache = {key: ("shift", self.shift.to(dtype))}
            return self._fold_weight(), bias if self.shift is None else self.cache[key][1]
        version = get_tensor_versions(self.weight, self.bias)
        if cached_version != version:
            self.cache[key] = version, self._fold_weight().to(dtype), bias if bias is None else bias.to(dtype)
        return self.cache[key][1:]

    def _fold_weight(self) -> Tensor:
        return self.weight if self.scale is None else self.weight * self.scale

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"cache": {}}


class FoldableConv2dSame(FoldableConv2d):
    """TensorFlow's "same" padding: the output has ceil(size / stride) rows, and an odd padding row comes last."""

    def forward(self, x: Tensor) -> Tensor:
        sizes = [int(size) for size in x.shape[2:]]  # constants in a trace
        rows, columns = map(get_same_padding, sizes, self.kernel_size, self.stride, self.dilation)
        top, left = rows // 2, columns // 2
        if self.groups == 1 or torch.jit.is_tracing():
            # ONNX Runtime fuses Pad into Conv only if `value` is explicit.
            return self._convolve(functional.pad(x, (left, columns - left, top, rows - top), value=0.0), 0)
        # Padding would copy a depthwise convolution's large input. Symmetric padding that is larger by one stride
        # gives the same output with a border, and cropping copies only that smaller tensor.
        height, width = (math.ceil(size / stride) for size, stride in zip(sizes, self.stride, strict=True))
        output = self._convolve(x, (top + self.stride[0], left + self.stride[1]))
        return output[:, :, 1 : height + 1, 1 : width + 1].contiguous(memory_format=torch.channels_last)


class InferenceInplaceSiLU(nn.SiLU):
    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(x, self.inplace and not x.requires_grad)  # in place, autograd would first copy x


class FrozenNorm(nn.Module):
    """A BatchNorm's tensors in a layer that is none, so that SWA does not reset it and DDP does not convert it."""

    def __init__(self, source: nn.BatchNorm2d, is_folded: bool) -> None:
        super().__init__()
        self.eps, self.is_folded = source.eps, is_folded
        self.register_parameter("weight", source.weight)
        self.register_parameter("bias", source.bias)
        for name, buffer in source.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        for name, child in source.named_children():  # the activation that timm may have put inside
            self.add_module(name, child)

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self.is_folded:
            x = functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        for child in self.children():
            x = child(x)
        return x


class FastSqueezeExcite(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.conv_reduce, self.act1 = source.conv_reduce, source.act1
        self.conv_expand, self.gate = source.conv_expand, source.gate

    def forward(self, x: Tensor) -> Tensor:
        if self.conv_reduce.weight.requires_grad and torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):  # casting these small weights costs more than it saves
                return x * self._compute_gate(x.mean((2, 3), keepdim=True, dtype=torch.float32)).to(x.dtype)
        if x.is_cpu and not torch.jit.is_tracing():  # where `mean` over a channels-last tensor is several times slower
            return x * self._compute_gate(functional.avg_pool2d(x, x.shape[2:]))
        return x * self._compute_gate(x.mean((2, 3), keepdim=True))

    def _compute_gate(self, pooled: Tensor) -> Tensor:
        return self.gate(self.conv_expand(self.act1(self.conv_reduce(pooled))))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.BatchNorm2d) or not any(isinstance(inner, nn.BatchNorm2d) for inner in m.modules())


def _find_convolutions_before_norms(backbone: nn.Module) -> dict[nn.Module, FoldableConv2d]:
    """BatchNorm → the convolution whose output goes into it and nowhere else."""
    try:
        nodes = _Tracer().trace(backbone).nodes
    except (fx.proxy.TraceError, RuntimeError, TypeError):
        return {}  # a backbone with data-dependent control flow runs unfolded
    called = {node: backbone.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    modules = list(called.values())
    convolutions = {}
    for node, convolution in called.items():
        norm: Any = called.get(next(iter(node.users))) if len(node.users) == 1 else None
        is_foldable = type(norm) in _PLAIN_NORMS and norm.track_running_stats and norm.affine
        is_used_once = modules.count(convolution) == modules.count(norm) == 1
        if isinstance(convolution, FoldableConv2d) and convolution.bias is None and is_foldable and is_used_once:
            convolutions[norm] = convolution
    return convolutions
