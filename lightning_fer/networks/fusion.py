"""Two frozen classifiers under a head that combines their outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    """The number of classes, and the widths of the two classifiers' features."""

    classes: int
    image: int
    fea: int


class Head(nn.Module):
    """`forward` takes one [B, ·] tensor for each of `inputs`, and returns [B, classes] logits."""

    inputs: ClassVar[tuple[str, ...]] = ("image", "fea")
    reads: ClassVar[Literal["log_probabilities", "features"]] = "log_probabilities"
    tolerates_missing: ClassVar[bool] = False  # a missing input's tensor is then masked to zeros
    recipe: ClassVar[dict[str, Any]] = {}  # FusionModel's defaults for this head

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()

    def fit_on_validation(self, inputs: Sequence[Tensor], labels: Tensor) -> None:
        """Fit a head without trainable parameters on the whole validation set. Called once."""

    @property
    def fitted_on_validation(self) -> bool:
        return type(self).fit_on_validation is not Head.fit_on_validation


class Fusion(nn.Module):
    """`part_names` maps each input name, in the head's order, to its key in `parts`."""

    def __init__(self, parts: Mapping[str, nn.Module], part_names: Mapping[str, str], head: Head) -> None:
        super().__init__()
        self.part_names = dict(part_names)
        for name, part in parts.items():
            self.add_module(name, part.requires_grad_(False).eval())
        self.head = head

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.head.train(mode)
        return self

    def get_part(self, name: str) -> Any:
        return self.get_submodule(self.part_names[name])

    def convert_for_head(self, name: str, features: Tensor) -> Tensor:
        """Convert a classifier's features to the head's input, in fp32: bf16 would round 0.999 to 1."""
        if self.head.reads == "features":
            return features.float()
        with torch.autocast(features.device.type, enabled=False):
            return self.get_part(name).forward_head(features.float()).log_softmax(1)

    def encode(self, name: str, value: Tensor) -> Tensor:
        """Run a classifier on `value`, and return its features or log-probabilities, as `head.reads` specifies."""
        part = self.get_part(name)
        if self.head.reads == "features" or (value.ndim == 4 and hasattr(part, "forward_head")):
            return self.convert_for_head(name, part.forward_features(value))  # an image's last layer then runs in fp32
        return part(value).float().log_softmax(1)

    def forward(self, *inputs: Tensor, present: Tensor | None = None) -> Tensor:
        """`present` is [B, inputs]."""
        encoded = [self.encode(name, value) for name, value in zip(self.part_names, inputs, strict=True)]
        if present is not None:
            encoded = [x * present[:, [index]] for index, x in enumerate(encoded)]
        return self.head(*encoded)


class FusionBranch(nn.Module):
    """A fusion that reads features, as a classifier of the input `name`. The others have their `fixed_features`.

    It offers the methods that `explain` calls, for a part without a classification layer of its own.
    """

    def __init__(self, fusion: Fusion, name: str, fixed_features: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.fusion, self.name, self.fixed_features = fusion, name, fixed_features
        self.part = fusion.get_part(name)

    def forward(self, value: Tensor) -> Tensor:
        return self.forward_head(self.part.forward_features(value))

    def forward_head(self, features: Tensor) -> Tensor:
        inputs = {name: self.fixed_features[name].expand(len(features), -1) for name in self.fusion.part_names}
        return self.fusion.head(*(inputs | {self.name: features}).values())

    def forward_map(self, image: Tensor) -> Tensor | None:
        return self.part.forward_map(image)

    def forward_from_map(self, features: Tensor) -> Tensor:
        return self.forward_head(self.part.pool_map(features))
