"""The `demo` command."""

from pathlib import Path
from typing import Any

from lightning_fer.data.config import DataConfig
from lightning_fer.data.synthetic import synth
from lightning_fer.experiments.reproduce import reproduce

_SCALE = 0.2
# Small images and backbones, few epochs, and higher learning rates to compensate for the few steps.
_DEMO_OVERRIDES = {
    "image*": {"model.image_size": 64},
    "image": {"model.epochs": [1, 1, 4, 1, 1, 1]},
    "image_[pl]*": {
        "model.backbone": "convnext_atto.d2_in1k",
        "model.epochs": [2],
        "model.head_init_scale": 0.01,
    },
    "image_large": {"model.rates": [4e-4]},
    "late_[wcb]*": {"model.draws": 2, "model.lr": 0.03, "trainer.max_epochs": 15},
    "intermediate_*": {"model.draws": 2, "model.lr": 5e-4, "data.batch_size": 32, "trainer.max_epochs": 15},
}


def demo(out: Path = Path("checkpoints/demo"), trainer: dict[str, Any] | None = None) -> None:
    """Generate a small synthetic data set, and run `reproduce` on it in a few minutes.

    Args:
        out: The output directory for the data, the runs and the report.
        trainer: Trainer options for all stages, as in --trainer.accelerator cpu.
    """
    synth(out / "data", _SCALE, sequences=True)
    reproduce(DataConfig(str(out / "data")), out, grids="baselines_small", overrides=_DEMO_OVERRIDES, trainer=trainer)
