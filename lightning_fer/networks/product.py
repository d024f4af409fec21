"""Products of probabilities, with exponents fitted on the classifiers' outputs for held-out data."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn import functional

from lightning_fer.networks.fusion import Head, Sizes

# The lower bound is positive, so that each input can still predict alone. The upper bound is needed because the
# optimum is infinite for a validation set without errors.
_EXPONENT_BOUNDS = (0.01, 10.0)


class Product(Head):
    """p^a · q^b, normalized. A missing input drops out of the product."""

    tolerates_missing = True

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.exponents = nn.Parameter(torch.ones(len(self.inputs)), requires_grad=False)

    def forward(self, *log_probabilities: Tensor) -> Tensor:
        return (torch.stack(log_probabilities, 2) * self.exponents).sum(2)

    def fit_on_validation(self, inputs: Sequence[Tensor], labels: Tensor) -> None:
        """Minimize the log loss, which is convex in the exponents."""
        log_probabilities, labels = torch.stack(list(inputs), 2).cpu().double(), labels.cpu()

        def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            gradient, loss = torch.func.grad_and_value(
                lambda exponents: functional.cross_entropy(log_probabilities @ exponents, labels)
            )(torch.from_numpy(values))
            return loss.item(), gradient.numpy()

        input_count = len(self.inputs)
        result = minimize(
            compute_loss_and_gradient, np.ones(input_count), jac=True, bounds=[_EXPONENT_BOUNDS] * input_count
        )
        self.exponents.copy_(torch.from_numpy(result.x))


class AllViews(Product):
    """One prediction for a reenactment, from both of its images and its FEA vector."""

    inputs: ClassVar[tuple[str, ...]] = ("central", "side", "fea")
