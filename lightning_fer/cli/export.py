"""The `export` command."""

from pathlib import Path

from lightning_fer.inference.export import export_onnx
from lightning_fer.inference.torch_backend import load_run
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.utils.console import print_lines


def export(ckpt_path: Path, out: Path = Path("model.onnx"), opset: int = 15, config: Path | None = None) -> None:
    """Write a model as one ONNX file, and check it against PyTorch.

    Args:
        ckpt_path: A run directory or checkpoint.
        out: The file to write.
        opset: From 13 to 25. Unity's Sentis 2.1 reads up to 15, its Inference Engine 2.6 up to 25.
        config: A YAML file that names the checkpoint's custom classes.
    """
    model = load_run(ckpt_path, config)
    max_difference = export_onnx(model, out, opset)
    if model.card.synthetic:
        print_lines(SYNTHETIC_NOTICE)
    print_lines(f"Inputs {', '.join(model.inputs)}, opset {opset}, within {max_difference:.0e} of PyTorch: {out}")
