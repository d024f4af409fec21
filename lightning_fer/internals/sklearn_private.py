"""Private scikit-learn API, in a separate module so that processes without torch can import it."""

from typing import Any


def check_parameters(estimator: Any) -> None:
    """Validate the hyperparameters now. scikit-learn does so only in `fit`, which delays errors in later grids."""
    estimator._validate_params()
