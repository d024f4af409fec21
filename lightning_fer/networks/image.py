"""The image classifier: a timm backbone and one linear layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from timm.layers import BatchNormAct2d
from timm.models import EfficientNet
from torch import Tensor, nn
from torch.nn import functional

from lightning_fer.errors import UserError
from lightning_fer.networks.conv_bn_folding import FrozenNorm, fold_batchnorm, optimize_layers, replace_modules
from lightning_fer.networks.layers import GlobalBatchNorm2d, create_dense_layer
from lightning_fer.schema import IMAGE_SIZE


class ImageClassifier(nn.Module):
    """`backbone` is a timm model without its classifier."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, classes: int, dropout: float, image_size: int) -> None:
        super().__init__()
        self.width: int = getattr(backbone, "head_hidden_size", backbone.num_features)
        self.image_size = image_size
        self.batchnorm_frozen = False
        self.backbone = backbone
        self.dropout = nn.Dropout(dropout)
        self.classifier = create_dense_layer(self.width, classes)
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(backbone.pretrained_cfg[name]).view(1, 3, 1, 1))
        optimize_layers(backbone)

    def forward_features(self, image: Tensor) -> Tensor:
        """[B, 3, 224, 224] of 0–255 → [B, width]."""
        return self.backbone(self._normalize_image(image))

    def forward_map(self, image: Tensor) -> Tensor | None:
        """[B, channels, height, width]: the feature map before pooling. None if the backbone outputs tokens."""
        features = self.backbone.forward_features(self._normalize_image(image))
        if features.ndim != 4:
            return None
        return features.permute(0, 3, 1, 2) if self._has_channels_last else features

    def pool_map(self, features: Tensor) -> Tensor:
        """The result of `forward_map` → [B, width]."""
        return self.backbone.forward_head(features.permute(0, 2, 3, 1) if self._has_channels_last else features)

    def forward_from_map(self, features: Tensor) -> Tensor:
        return self.forward_head(self.pool_map(features))

    @property
    def _has_channels_last(self) -> bool:
        return getattr(self.backbone, "output_fmt", "NCHW") == "NHWC"

    def _normalize_image(self, image: Tensor) -> Tensor:
        x = image.to(torch.float32, memory_format=torch.channels_last)
        if self.image_size != IMAGE_SIZE:
            x = functional.interpolate(x, size=(self.image_size, self.image_size), mode="bilinear")
        return (x - self.mean) / self.std

    def split(self) -> tuple[list[Callable], list[Callable]]:
        """The steps from an image to its logits: those before the first trainable layer, and the rest."""
        backbone: Any = self.backbone
        layers = [backbone]
        if type(backbone) is EfficientNet:  # its layers are sequential
            layers = [backbone.conv_stem, backbone.bn1, *backbone.blocks]
            layers += [backbone.conv_head, backbone.bn2, backbone.global_pool]
        is_trainable = [any(parameter.requires_grad for parameter in layer.parameters()) for layer in layers]
        index = [*is_trainable, True].index(True)
        return [self._normalize_image, *layers[:index]], [*layers[index:], self.forward_head]

    def forward_head(self, features: Tensor) -> Tensor:
        return self.classifier(self.dropout(features))

    def forward(self, image: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(image))

    def freeze_batchnorm(self) -> None:
        """Permanently freeze the statistics, scale and shift."""
        if not self.batchnorm_frozen:
            self.batchnorm_frozen = True
            for norm in self._list_batchnorms():
                norm.requires_grad_(False).eval()
            fold_batchnorm(self.backbone)

    def synchronize_batchnorm(self) -> None:
        """On several devices, let each BatchNorm use the statistics of the whole batch."""
        replaceable_types = nn.BatchNorm2d, BatchNormAct2d
        replace_modules(
            self.backbone, lambda module: GlobalBatchNorm2d(module) if type(module) in replaceable_types else None
        )

    def get_parameters_from(self, start: str) -> list[nn.Parameter]:
        """The trainable parameters from the layer that timm calls `start` onward. "all" selects every layer."""
        if start == self.backbone.pretrained_cfg.get("classifier"):
            start = "classifier"
        named = {name.removeprefix("backbone."): value for name, value in self.named_parameters()}
        matches = [index for index, name in enumerate(named) if start == "all" or name.startswith(f"{start}.")]
        if not matches:
            layers = dict.fromkeys(".".join(name.split(".")[:-1][:2]) for name in named)
            raise UserError(
                f"--model.train_from: '{start}' matches no layer of the backbone. "
                f"Use 'all', or one of: {', '.join(filter(None, layers))}."
            )
        frozen = {p for norm in self._list_batchnorms() for p in norm.parameters()} if self.batchnorm_frozen else set()
        return [parameter for parameter in list(named.values())[matches[0] :] if parameter not in frozen]

    def train_from(self, start: str) -> None:
        self.requires_grad_(False)
        for parameter in self.get_parameters_from(start):
            parameter.requires_grad_(True)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """A BatchNorm with frozen parameters stays in eval mode, so that its statistics are frozen too."""
        super().train(mode)
        for norm in self._list_batchnorms():
            norm.train(mode and any(parameter.requires_grad for parameter in norm.parameters()))
        return self

    def _list_batchnorms(self) -> list[nn.Module]:
        return [module for module in self.backbone.modules() if isinstance(module, nn.BatchNorm2d | FrozenNorm)]
