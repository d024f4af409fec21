"""scikit-learn's classifiers as networks of plain tensors, independent of its version and exportable."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_CHUNK_SIZE = 256  # in rows. Memory grows with rows times trees or support vectors


class Fitted(nn.Module):
    """Registers a buffer for each of `shapes`. Buffers whose names end in `_at` hold indices."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(tuple(shape), dtype=torch.long if name.endswith("_at") else None))

    def compute_logits(self, fea: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, fea: Tensor) -> Tensor:
        chunks = [fea] if torch.jit.is_tracing() else fea.split(_CHUNK_SIZE)
        logits = torch.cat([self.compute_logits(chunk) for chunk in chunks])
        return functional.pad(logits, (1, 0)) if int(logits.shape[1]) == 1 else logits  # two classes have one score


class Linear(Fitted):
    def compute_logits(self: Any, fea: Tensor) -> Tensor:
        return functional.linear((fea - self.centre) / self.spread, self.weight, self.bias)


class OneVsRest(Linear):
    def compute_logits(self, fea: Tensor) -> Tensor:
        return -functional.softplus(-super().compute_logits(fea))


class Trees(Fitted):
    """Traverses all trees in parallel. A leaf is its own child, and the length of `levels` is the maximum depth."""

    def get_leaf_values(self: Any, fea: Tensor) -> Tensor:
        """[B, trees, values]"""
        nodes = self.root_at + torch.zeros_like(fea[:, :1], dtype=torch.long)
        for _ in range(int(self.levels.shape[0])):
            goes_right = fea.gather(1, self.feature_at[nodes]) > self.threshold[nodes]
            nodes = self.child_at[2 * nodes + goes_right.long()]
        return self.value[nodes]


class Forest(Trees):
    def compute_logits(self, fea: Tensor) -> Tensor:
        return self.get_leaf_values(fea).mean(1).clamp(min=1e-30).log()


class Boosting(Trees):
    def compute_logits(self: Any, fea: Tensor) -> Tensor:
        return self.get_leaf_values(fea).flatten(1).unflatten(1, (-1, int(self.bias.shape[0]))).sum(1) + self.bias


class Svm(Fitted):
    """One-vs-one SVM. The logits are scikit-learn's scores times `sharpness`, a fitted inverse temperature."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], kernel: str, degree: int, classes: int) -> None:
        super().__init__(shapes)
        self.kernel, self.degree = kernel, degree
        pairs = torch.tensor(list(combinations(range(classes), 2)))
        self.register_buffer("first", functional.one_hot(pairs[:, 0], classes).float(), persistent=False)
        self.register_buffer("second", functional.one_hot(pairs[:, 1], classes).float(), persistent=False)

    def compute_logits(self: Any, fea: Tensor) -> Tensor:
        x = (fea - self.centre) / self.spread
        gram = x @ self.vectors.T
        if self.kernel == "rbf":
            gram = (self.gamma * (2 * gram - (x * x).sum(1, keepdim=True) - (self.vectors**2).sum(1))).exp()
        elif self.kernel != "linear":
            gram = self.gamma * gram + self.offset
            gram = gram**self.degree if self.kernel == "poly" else gram.tanh()
        margins = gram @ self.weight + self.bias  # [B, pairs], above 0 for the first class
        wins = (margins > 0).float()
        confidence = margins @ (self.first - self.second)
        votes = wins @ self.first + (1 - wins) @ self.second
        scores = confidence / 2 if int(self.first.shape[0]) == 1 else votes + confidence / (3 * (confidence.abs() + 1))
        # `predict` gives a tied vote to the first class, and so must the scores.
        is_predicted = votes.argmax(1, keepdim=True) == torch.arange(int(votes.shape[1]), device=fea.device)
        return self.sharpness * torch.where(is_predicted, scores.amax(1, keepdim=True) + 1e-3, scores)
