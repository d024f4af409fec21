"""The `predict` command for an exported model. LightningCLI handles checkpoints."""

from pathlib import Path

from lightning_fer.data.config import DataConfig
from lightning_fer.engine.predict import PredictOptions
from lightning_fer.inference.onnx_backend import OnnxBackend


def predict(
    ckpt_path: Path,
    data: DataConfig,
    out: Path | None = None,
    name: str | None = None,
    smoothing: float = 0.0,
    keep: list[str] | str | None = None,
    by: list[str] | str | None = None,
    log: Path | None = None,
    offset: float | None = None,
) -> None:
    """Predict with an exported model.

    Args:
        ckpt_path: An .onnx file from `export`.
        data: A recording, images or a video.
        out: The output directory. By default a new one next to the model.
        name: The model's name in reports.
        smoothing: Average each frame's probabilities over this many past seconds.
        keep: Columns of the log to copy to predictions.csv.
        by: Columns of the events by which to aggregate each participant's trials.
        log: The FEA log recorded with the video in --data.root, for a fusion.
        offset: The log time at which the video starts, in seconds.
    """
    backend = OnnxBackend(ckpt_path)
    default_out = ckpt_path.with_name(f"{ckpt_path.stem}-predict")
    name = name or backend.card.name
    PredictOptions(data, backend.card, name, default_out, out, smoothing, keep or (), by or (), log, offset).run(
        backend
    )
