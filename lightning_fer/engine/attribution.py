"""Attribution of a prediction to image regions (Grad-CAM) and to FEA features (ablation)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_fer.schema import strip_feature_side

_MAP_SIZE = 56


@torch.no_grad()
def compute_mean_feature_map(network: Any, batches: Iterable[Tensor]) -> Tensor | None:
    """Return the mean last feature map, or None if the network has no feature map, like a vision transformer."""
    total, count = torch.zeros(()), 0
    for images in batches:
        if not hasattr(network, "forward_map") or (features := network.forward_map(images)) is None:
            return None
        total, count = features.sum(0) + total, count + len(images)
    return total / count


def compute_grad_cam(
    network: Any, images: Tensor, baseline: Tensor, classes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the logits, and [B, 56, 56] Grad-CAM heatmaps for `classes` (default: the predicted classes).

    The `baseline` feature map is subtracted first. Faces are similar and aligned, so plain Grad-CAM highlights
    regions that all of them share, such as hair, for whichever class those happen to favor.
    """
    features = network.forward_map(images)
    with torch.enable_grad():
        features = features.detach().requires_grad_()
        logits = network.forward_from_map(features)
        targets = logits.argmax(1) if classes is None else classes
        # An offset common to all logits favors no class, so differentiate the margin over the mean logit.
        margins = (logits - logits.mean(1, keepdim=True)).gather(1, targets[:, None])
        (gradients,) = torch.autograd.grad(margins.sum(), features)
    maps = (gradients.mean((2, 3), keepdim=True) * (features.detach() - baseline)).sum(1, keepdim=True).relu()
    return logits.detach(), functional.interpolate(maps, _MAP_SIZE, mode="bilinear")[:, 0]


@torch.no_grad()
def compute_feature_attributions(
    network: Any, value: Tensor, baseline: Tensor, features: Sequence[str], predicted: int, label: int
) -> list[tuple[str, float, float, float]]:
    """Return (name, value, baseline, effect) for each feature, by descending effect.

    The effect is the decrease in the log-odds of `predicted` over `label` when the feature's left and right channels
    are set to `baseline`. The last dimension of `value` is the features.
    """
    groups = np.array([strip_feature_side(name) or name for name in features])
    names = list(dict.fromkeys(groups))
    masks = torch.from_numpy(np.array([groups == name for name in names])).to(value.device)
    logits = network(torch.stack([value, *(torch.where(mask, baseline, value) for mask in masks)]))
    log_odds = logits[:, predicted] - logits[:, label]
    last_frame = value.reshape(-1, len(features))[-1]
    rows = [
        (str(name), last_frame[mask].mean().item(), baseline[mask].mean().item(), (log_odds[0] - ablated).item())
        for name, mask, ablated in zip(names, masks, log_odds[1:], strict=True)
    ]
    return sorted(rows, key=lambda row: -row[3])
