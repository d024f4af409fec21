"""On-device batch augmentation with random parameters per image: the paper's transforms, or torchvision's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_fer.errors import UserError

RANDOM_VALUES_PER_IMAGE = 7


@dataclass(frozen=True)
class Augmentation:
    """Random transforms of training images. Each number is the maximum change in either direction.

    Args:
        flip: Mirror half of the images.
        shift: As a fraction of the image's width.
        rotation: In degrees.
        zoom: As a fraction of the image's width.
        contrast: As a fraction of each pixel's distance from its channel's mean.
        brightness: Added to values of 0 to 255.
    """

    flip: bool = True
    shift: float = 0.05
    rotation: float = 36.0
    zoom: float = 0.1
    contrast: float = 0.1
    brightness: float = 25.5

    def __call__(self, images: Tensor, uniform_samples: Tensor | None = None) -> Tensor:
        """Return augmented [B, 3, H, W] float32 in [0, 255]. `uniform_samples` is [B, 7], uniform in [0, 1)."""
        images = images.float()
        if not len(images):
            return images
        if uniform_samples is None:
            uniform_samples = torch.rand(len(images), RANDOM_VALUES_PER_IMAGE, device=images.device)
        parameters = (2 * uniform_samples - 1).T[:, :, None, None]  # [7, B, 1, 1] in [-1, 1)
        flip, shift_x, shift_y, rotation, zoom, contrast, brightness = parameters

        # Invert zoom, rotation, shift and flip to get each output pixel's source position, in [-1, 1] coordinates.
        height, width = images.shape[2:]
        x = torch.linspace(-1 + 1 / width, 1 - 1 / width, width, device=images.device)
        y = torch.linspace(-1 + 1 / height, 1 - 1 / height, height, device=images.device)[:, None]
        angle = rotation * math.radians(self.rotation)
        scale = 1 + zoom * self.zoom
        cos, sin = scale * angle.cos(), scale * angle.sin()
        mirror = 1 - 2 * self.flip * (flip < 0)
        source_x = mirror * (cos * x - 2 * self.shift * shift_x) - mirror * sin * y
        source_y = (sin * x - 2 * self.shift * shift_y) + cos * y
        images = functional.grid_sample(images, torch.stack([source_x, source_y], -1), align_corners=False)

        gain = 1 + self.contrast * contrast[..., None]
        offset = images.mean((2, 3), keepdim=True) * (1 - gain)
        images = images.mul_(gain).add_(offset).clamp_(0, 255)
        return images.add_(self.brightness * brightness[..., None]).clamp_(0, 255)


@dataclass(frozen=True)
class _PerImageTransform:
    """Applies `transforms` image by image, because torchvision samples one set of parameters for a whole batch."""

    transforms: list[Callable[[Tensor], Tensor]]

    def __call__(self, images: Tensor) -> Tensor:
        return torch.stack([self._apply_transforms(image) for image in images]) if len(images) else images

    def _apply_transforms(self, image: Tensor) -> Tensor:
        transformed = image
        for transform in self.transforms:
            transformed = transform(transformed)
        if (transformed.dtype, transformed.shape) != (image.dtype, image.shape):
            raise UserError(
                f"--data.augmentation turns a uint8 image of {list(image.shape)} into {transformed.dtype} of "
                f"{list(transformed.shape)}. Preserve dtype and shape: the model resizes and normalizes its input."
            )
        return transformed


def create_batch_transform(augmentation: Any) -> Callable[[Tensor], Tensor] | None:
    if isinstance(augmentation, Augmentation) or not augmentation:
        return augmentation or None
    return _PerImageTransform(list(augmentation) if isinstance(augmentation, list | tuple) else [augmentation])
