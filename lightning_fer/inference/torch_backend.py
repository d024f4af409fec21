"""`Predictor`'s torch backend."""

from pathlib import Path

import numpy as np
import torch

from lightning_fer.data.samples import Samples
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.loading import find_class_paths, import_trusted, load_model
from lightning_fer.training.personal import calibrate_model
from lightning_fer.utils.config_files import read_config


def load_run(run: Path, config: str | Path | None) -> Classifier:
    """`config` is a YAML that names the user's own classes."""
    trusted = find_class_paths(read_config(config)) if config else set()
    import_trusted(trusted)
    return load_model(Checkpoint.read(run), trusted).requires_grad_(False)


class TorchBackend:
    def __init__(self, model: Classifier, device: str) -> None:
        self.model, self.device = model.to(device).eval().requires_grad_(False), device
        self.inputs, self.card = model.inputs, model.card

    def compute(self, arrays: list[np.ndarray], present: np.ndarray | None) -> np.ndarray:
        """The inputs, and which of them each sample has → probabilities."""
        columns = dict(zip(self.inputs, arrays, strict=True)) | ({} if present is None else {"present": present})
        batch = {name: torch.from_numpy(value).to(self.device) for name, value in columns.items()}
        return self.model.compute_probabilities(batch).cpu().numpy()

    def calibrated(self, samples: Samples) -> "TorchBackend":
        return TorchBackend(calibrate_model(self.model, samples), self.device)
