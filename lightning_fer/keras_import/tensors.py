"""Converting the tensors of one Keras layer to torch's layout. `names` are its HDF5 datasets, in Keras's order."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_fer.keras_import.hdf5 import TensorFile

Weights = dict[str, Tensor]  # a state dict
_MIN_STD = 1e-7  # of Keras's Normalization


def list_variables(group: str) -> list[str]:
    """The datasets of a layer in a .keras file. No supported layer has more than four."""
    return [f"{group}/vars/{index}" for index in range(4)]


def add_prefix(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{key}": value for key, value in weights.items()}


def read_dense(file: TensorFile, names: Sequence[str], in_features: int, out_features: int) -> Weights:
    kernel = file.read_tensor(names[0], (in_features, out_features))
    return {"weight": kernel.T, "bias": file.read_tensor(names[1], (out_features,))}


def read_convolution(file: TensorFile, names: Sequence[str], convolution: nn.Conv2d) -> Weights:
    """Keras has height × width × in × out, and for a depthwise convolution height × width × channels × 1."""
    out_channels, in_channels, *kernel_size = convolution.weight.shape
    if convolution.groups == 1:
        weight = file.read_tensor(names[0], (*kernel_size, in_channels, out_channels)).permute(3, 2, 0, 1)
    else:
        weight = file.read_tensor(names[0], (*kernel_size, out_channels, 1)).permute(2, 3, 0, 1)
    if convolution.bias is None:
        return {"weight": weight}
    return {"weight": weight, "bias": file.read_tensor(names[1], (out_channels,))}


def read_batchnorm(file: TensorFile, names: Sequence[str], width: int) -> Weights:
    weight, bias, mean = (file.read_tensor(name, (width,)) for name in names[:3])
    return {
        "weight": weight,
        "bias": bias,
        "running_mean": mean,
        "running_var": file.read_variance(names[3], (width,)),
        "num_batches_tracked": torch.tensor(0),
    }


def read_normalization(file: TensorFile, names: Sequence[str], width: int) -> tuple[Tensor, Tensor]:
    """Return the mean, and the divisor."""
    mean, variance = file.read_tensor(names[0], (width,)), file.read_variance(names[1], (width,))
    file.read_tensor(names[2], ())  # the sample count, which only `adapt` uses
    return mean, variance.sqrt().clamp(min=_MIN_STD)
