"""Creating a timm backbone, and checking that given weights belong to it."""

from pathlib import Path
from typing import Any

import timm

from lightning_fer.errors import UserError
from lightning_fer.keras_import.efficientnet import KERAS_BACKBONE
from lightning_fer.runs.checkpoint import Checkpoint


def check_backbone(name: str, keras_weights_path: Path | None, initial_checkpoint: Checkpoint | None) -> None:
    """efficientnet_b0 and tf_efficientnet_b0 have equal state-dict keys and shapes, but other padding and eps."""
    if ":" in name or not timm.is_model(name):  # hf-hub: and local-dir: would fetch a config
        raise UserError(f"timm has no model '{name}'. Choose one of timm.list_models(pretrained=True).")
    architecture = name.partition(".")[0]
    if keras_weights_path and architecture != KERAS_BACKBONE.partition(".")[0]:
        raise UserError(
            f"--model.weights {keras_weights_path} is a Keras file, which does not fit --model.backbone {name}. "
            f"Set --model.backbone {KERAS_BACKBONE}."
        )
    if initial_checkpoint:
        stored = initial_checkpoint.card.config["model"].get("init_args", {}).get("backbone", name)
        if stored.partition(".")[0] != architecture:
            raise UserError(
                f"--model.init_from: {initial_checkpoint.path} has other layers than --model.backbone {name}. "
                f"Set --model.backbone {stored}."
            )


def create_backbone(name: str, pretrained: bool, weights: str | None, stochastic_depth: float, image_size: int) -> Any:
    """Without its classifier. `weights` is a local file that replaces the download."""
    options: dict[str, Any] = {"num_classes": 0, "drop_path_rate": stochastic_depth or None}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = image_size
    if pretrained and weights:
        options["pretrained_cfg_overlay"] = {"file": str(Path(weights).expanduser()), "custom_load": False}
    try:
        return timm.create_model(name, pretrained, **options)
    except TypeError as error:
        raise UserError(
            f"Cannot create {name} ({error}). Set --model.stochastic_depth 0, or choose another backbone."
        ) from error
    except Exception as error:  # the hub, the file readers and timm raise different exception types
        origin = f"from {weights}" if weights else "from the Hugging Face Hub"
        raise UserError(
            f"Cannot load the weights of {name} {origin}: {str(error).partition(chr(10))[0]} "
            f"Fetch model.safetensors of timm/{name}, and pass it as --model.weights FILE."
        ) from error
