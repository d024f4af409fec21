"""`Predictor`'s backend for exported models. It imports neither torch nor Lightning."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from lightning_fer.data.inputs import INPUTS
from lightning_fer.data.samples import Samples
from lightning_fer.errors import UserError
from lightning_fer.runs.model_card import ModelCard, Provenance
from lightning_fer.utils.extras import require_extra

_METADATA_KEYS = ("name", "data", "classes", "features", "synthetic", "calibrated_participant")


class OnnxBackend:
    def __init__(self, path: Path, device: str = "cpu") -> None:
        require_extra("live", "An exported model", "onnxruntime")
        import onnxruntime

        device_type, _, device_index = device.partition(":")
        provider = f"{device_type.upper()}ExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise UserError(f"This ONNX Runtime cannot use {device}. Install onnxruntime-gpu, or run on the CPU.")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors only
        # Otherwise its threads busy-wait between frames, on cores that a game needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            providers = [(provider, {"device_id": device_index} if device_index else {})]
            self._session = onnxruntime.InferenceSession(path.read_bytes(), options, providers)
            metadata = self._session.get_modelmeta().custom_metadata_map
            stored = {key: json.loads(value) for key, value in metadata.items() if key in _METADATA_KEYS}
            self.card = ModelCard(
                name=stored.get("name") or path.stem,
                config={"data": {"init_args": stored.get("data", {})}},
                classes=stored["classes"],
                features=stored["features"],
                provenance=Provenance(
                    synthetic=stored["synthetic"],
                    has_participant_ids=False,
                    calibrated_participant=stored.get("calibrated_participant"),
                ),
            )
            self.inputs = tuple(INPUTS[graph_input.name].name for graph_input in self._session.get_inputs())
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check --ckpt_path.") from error
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise UserError(f"{path} is damaged, or is not from `lightning-fer export`. Export it again.") from error
        self.card = replace(self.card, tolerates_missing=len(self.inputs) > 1 and self._can_predict_without_feas())

    def compute(self, arrays: list[np.ndarray], present: np.ndarray | None) -> np.ndarray:
        feed = {}
        for index, (name, array) in enumerate(zip(self.inputs, arrays, strict=True)):
            feed[name] = np.array(array, np.float32, order="C", copy=True)
            if present is not None:
                feed[name][~present[:, index]] = INPUTS[name].missing_value
        (probabilities,) = self._session.run(None, feed)
        probabilities[~probabilities.any(1)] = np.nan
        return probabilities

    def calibrated(self, samples: Samples) -> NoReturn:
        raise UserError("An exported model cannot be calibrated. Calibrate its checkpoint, and export that.")

    def _can_predict_without_feas(self) -> bool:
        arrays = [INPUTS[name].create_dummy_input(1, self.card.features) for name in self.inputs]
        return not np.isnan(self.compute(arrays, np.array([[INPUTS[name].is_image for name in self.inputs]]))).any()
