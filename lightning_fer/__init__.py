"""Facial expression recognition for VR users, from Quest Pro face tracking and camera images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_fer.errors import UserError

if TYPE_CHECKING:
    from lightning_fer.callbacks.prediction_writer import PredictionWriter
    from lightning_fer.data.modules import AllViewsData, FeaData, ImageData, PairedData, SequenceData
    from lightning_fer.engine.import_model import import_model
    from lightning_fer.inference.export import export_onnx
    from lightning_fer.inference.predictor import Predictor
    from lightning_fer.training.fea import FeaModel
    from lightning_fer.training.fusion import FusionModel
    from lightning_fer.training.image import ImageModel
    from lightning_fer.training.lstm import LstmModel
    from lightning_fer.training.personal import PersonalModel

__version__ = "0.3.0"
__all__ = [
    "AllViewsData",
    "FeaData",
    "FeaModel",
    "FusionModel",
    "ImageData",
    "ImageModel",
    "LstmModel",
    "PairedData",
    "PersonalModel",
    "PredictionWriter",
    "Predictor",
    "SequenceData",
    "UserError",
    "export_onnx",
    "import_model",
]
_MODULES = {
    **dict.fromkeys(("AllViewsData", "FeaData", "ImageData", "PairedData", "SequenceData"), "data.modules"),
    "FeaModel": "training.fea",
    "FusionModel": "training.fusion",
    "ImageModel": "training.image",
    "LstmModel": "training.lstm",
    "PersonalModel": "training.personal",
    "PredictionWriter": "callbacks.prediction_writer",
    "export_onnx": "inference.export",
    "import_model": "engine.import_model",
    "Predictor": "inference.predictor",
}


def __getattr__(name: str) -> Any:
    """These bring torch with them, for which `--help` must not wait."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
