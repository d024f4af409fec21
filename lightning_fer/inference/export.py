"""A model as one ONNX file."""

import copy
import io
import json
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_fer import __version__
from lightning_fer.data.config import SHARED_OPTIONS
from lightning_fer.data.inputs import INPUTS, find_usable_examples
from lightning_fer.errors import UserError
from lightning_fer.training.classifier import Classifier
from lightning_fer.utils.extras import require_extra
from lightning_fer.utils.files import write_atomically

_OPSETS = range(13, 26)
_NEWEST_TRACED = 20  # later opsets are converted from this one
_TOLERANCE = 1e-4


class _ExportWrapper(nn.Module):
    """Probabilities, which are all zero for a sample that gets no prediction."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)  # the user's stays on its device, and in its mode
        self.card, self.kinds = model.card, [INPUTS[name] for name in model.inputs]

    def forward(self, *values: Tensor) -> Tensor:
        tolerant, presence, clean = self.card.tolerates_missing, [], []
        for kind, value in zip(self.kinds, values, strict=True):
            missing = kind.is_missing(value, self.card.features)
            presence.append(torch.ones_like(missing) if kind.is_image and not tolerant else ~missing)
            row_mask = presence[-1].view(-1, *[1] * (value.ndim - 1))
            clean.append(value if kind.is_image else torch.where(row_mask, value, 0))  # NaN would spread
        present = torch.stack(presence, 1)
        logits = self.model(*clean, present=present.float()) if tolerant else self.model(*clean)
        return logits.softmax(1) * find_usable_examples(present, tolerant)[:, None].float()


def export_onnx(model: Classifier, out: str | Path, opset: int = 15) -> float:
    """Write the file only if it agrees with PyTorch, and return their largest difference."""
    require_extra("onnx", "`export`", "onnx", "onnxruntime")
    if opset not in _OPSETS:
        raise UserError(f"--opset goes from {_OPSETS[0]} to {_OPSETS[-1]}.")
    if Path(out).suffix != ".onnx":
        raise UserError(f"--out is the file to write. Name it like model.onnx, not {out}.")
    if Path(out).expanduser().exists() and not _is_own_export(Path(out).expanduser()):
        raise UserError(
            f"{out} is not from lightning-fer, and would be replaced. Move it away, or choose another --out."
        )
    if not model.card.classes:
        raise UserError("The model has not been trained. Fit it, or load a checkpoint.")
    wrapper = _ExportWrapper(model).cpu().eval().requires_grad_(False)
    content = _convert(wrapper, model, opset)
    error = _compute_max_error(content, wrapper, model)
    if not error <= _TOLERANCE:
        raise UserError(f"The ONNX model differs from PyTorch by {error:.1e}, and is not written. Try another --opset.")
    with write_atomically(Path(out).expanduser()) as temporary_path:
        temporary_path.write_bytes(content)
    return error


def _is_own_export(path: Path) -> bool:
    import onnx

    try:
        return onnx.load(path, load_external_data=False).producer_name == "lightning-fer"
    except Exception:  # another file can fail in any way
        return False


def _convert(wrapper: _ExportWrapper, model: Classifier, opset: int) -> bytes:
    import onnx

    card, inputs, traced = model.card, list(model.inputs), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            wrapper,
            tuple(_create_inputs(model, 2)),
            traced,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=["probabilities"],
            dynamic_axes={name: {0: "batch"} for name in (*inputs, "probabilities")},
            opset_version=min(opset, _NEWEST_TRACED),
            dynamo=False,  # the other exporter ignores opsets below 18
        )
    graph = onnx.load_from_string(traced.getvalue())
    if opset > _NEWEST_TRACED:
        if opset > onnx.defs.onnx_opset_version():
            raise UserError(f"onnx {onnx.__version__} has no opset {opset}. Upgrade it, or lower --opset.")
        graph = onnx.version_converter.convert_version(graph, opset)
        graph.ir_version = onnx.helper.find_min_ir_version_for(list(graph.opset_import))
    if (written := {entry.domain: entry.version for entry in graph.opset_import}) != {"": opset}:
        raise UserError(f"This model comes out with the opsets {written}, not {opset}. Try another --opset.")
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(card.classes)
    graph.producer_name, graph.producer_version = "lightning-fer", __version__
    metadata = {
        "classes": card.classes,
        "features": [] if all(INPUTS[name].is_image for name in inputs) else card.features,
        "synthetic": card.synthetic,
        "name": card.name,
        "calibrated_participant": card.calibrated_participant,
        "data": {name: card.data_options.get(name) for name in SHARED_OPTIONS} | {"crop": card.crops or None},
    }
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.checker.check_model(graph)
    return graph.SerializeToString()


def _compute_max_error(content: bytes, wrapper: _ExportWrapper, model: Classifier) -> float:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise UserError(f"ONNX Runtime cannot check this model: {error} Upgrade it, or lower --opset.") from error
    errors = []
    for batch in (1, 7):
        values = _create_inputs(model, batch)
        (actual,) = session.run(None, {name: value.numpy() for name, value in zip(model.inputs, values, strict=True)})
        errors.append(np.abs(actual - wrapper(*values).numpy()).max())
    return float(np.max(errors))


def _create_inputs(model: Classifier, batch: int) -> list[Tensor]:
    return [torch.from_numpy(INPUTS[name].create_dummy_input(batch, model.card.features)) for name in model.inputs]
