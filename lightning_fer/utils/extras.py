"""Checks for optional dependencies."""

from importlib.util import find_spec

from lightning_fer.errors import UserError


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise UserError(
            f"{feature} needs {' and '.join(missing)}, from the '{extra}' extra. "
            f"In the lightning-fer source directory, run: pip install '.[{extra}]'"
        )


def require_torch(feature: str) -> None:
    """PyTorch is a required dependency, but the inference-only install omits it."""
    if not find_spec("torch"):
        raise UserError(
            f"{feature} needs PyTorch, and this install only runs exported models. Use an .onnx file with `predict`, "
            "`serve` or `listen`, or in the lightning-fer source directory, run: pip install ."
        )
