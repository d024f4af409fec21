"""A fitted scikit-learn baseline, wrapped as a Classifier."""

from typing import Any, NoReturn

from torch import nn

from lightning_fer.errors import UserError
from lightning_fer.networks import classical
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.training.classifier import Classifier

_NETWORKS = {cls.__name__: cls for cls in (classical.Linear, classical.OneVsRest, classical.Forest, classical.Boosting)}


class BaselineModel(Classifier):
    """Created by `lightning-fer baselines`, which sets these arguments.

    Args:
        kind: The class of its network.
        shapes: The shapes of the network's tensors.
        kernel: The kernel of an SVM.
        degree: The degree of a polynomial kernel.
    """

    inputs = ("fea",)

    def __init__(self, kind: str, shapes: dict[str, list[int]], kernel: str = "", degree: int = 1) -> None:
        super().__init__()
        self.kind, self.shapes, self.kernel, self.degree = kind, shapes, kernel, degree

    def create_network(self, card: ModelCard) -> nn.Module:
        if self.kernel:
            return classical.Svm(self.shapes, self.kernel, self.degree, len(card.classes))
        return _NETWORKS[self.kind](self.shapes)

    def configure_optimizers(self, *_: Any) -> NoReturn:
        raise UserError("A baseline is not trained further. Run `lightning-fer baselines` on the new data.")
