"""The checkpoint format: Lightning's, with the model's card beside the weights."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_fer.errors import UserError
from lightning_fer.runs import migrations, pipelines
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.utils.files import is_exported, resolve_single_version, write_atomically
from lightning_fer.utils.hyperparameters import as_hyperparameters

FORMAT = 3
CARD_KEY = "lightning_fer"


@dataclass
class Checkpoint:
    path: Path
    card: ModelCard
    weights: dict[str, Tensor]
    resumable: bool = False

    @classmethod
    def read(cls, run: str | Path, name: str = "best.ckpt") -> "Checkpoint":
        """`run` is a checkpoint, or a run directory, which stands for its file `name`."""
        path = resolve_single_version(Path(run).expanduser())
        if path.is_dir():
            path /= pipelines.FILE if (path / pipelines.FILE).is_file() and not (path / name).exists() else name
        if is_exported(path):
            raise UserError(
                f"{path} is an exported model, which `predict --ckpt_path`, `serve` and `listen` take. "
                "Here, give the run that it was exported from."
            )
        if path.suffix == ".skops" and path.is_file():
            if path.with_name("best.ckpt").is_file():
                return cls.read(path.parent)
            stored = pipelines.read_format_1(path)
            return cls(path, migrations.create_baseline_card(stored, path.resolve().parent), stored["weights"])
        if not path.is_file():
            run_again = ", or repeat the command that made the run" if path.with_name("run.json").exists() else ""
            raise UserError(f"There is no checkpoint at {path}. Give a .ckpt file or a run directory{run_again}.")
        content = read_checkpoint_file(path)
        checkpoint = cls(path, read_card(content, path), dict(content["state_dict"]), "snapshots" in content)
        if content.get("frozen_weights_in_best"):
            checkpoint.weights = cls.read(path.with_name("best.ckpt")).weights | checkpoint.weights
        return checkpoint

    def get_default_output_path(self, name: str) -> Path:
        """The default output path: in the run directory, or next to a checkpoint that has none."""
        is_in_run = self.path.name in ("best.ckpt", pipelines.FILE)
        return self.path.with_name(name if is_in_run else f"{self.path.stem}-{name}")


def create_card_entry(card: ModelCard) -> dict[str, Any]:
    """The entry that a checkpoint has besides Lightning's."""
    return {CARD_KEY: {"format": FORMAT, **card.to_dict()}}


def create_weights_checkpoint(card: ModelCard, weights: Mapping[str, Tensor], epoch: int) -> dict[str, Any]:
    """The content of a best.ckpt, which has no training state."""
    return create_card_entry(card) | {
        "state_dict": weights,
        "epoch": epoch,
        "hyper_parameters": as_hyperparameters(card.config["model"]),
        "pytorch-lightning_version": version("lightning"),
    }


def read_card(content: Any, path: object = "The checkpoint") -> ModelCard:
    entry = content.get(CARD_KEY) if isinstance(content, dict) and "state_dict" in content else None
    if not isinstance(entry, dict) or not isinstance(entry.get("format"), int):
        raise UserError(f"{path} is not a lightning-fer checkpoint. Give one that `fit` wrote.")
    if entry["format"] > FORMAT:
        raise UserError(f"{path} comes from a newer lightning-fer. Upgrade to open it.")
    try:
        return ModelCard.from_dict(migrations.migrate_card(entry, entry["format"], content.get("epoch")))
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from error


def read_checkpoint_file(path: Path) -> Any:
    """Tensors and plain values only: torch rejects anything that would run code."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes a CRC for each tensor, and never checks one
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise zipfile.BadZipFile(damaged)
        return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Ask its owner for access.") from error
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(
            f"{path} is damaged or truncated, is no lightning-fer checkpoint, or holds more than plain values. "
            "Copy it again. If it is in a run of your own, delete it and repeat the command that made the run."
        ) from error


def write_checkpoint(content: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # torch would report a full disk as an obscure RuntimeError
    torch.save(content, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def compute_weights_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(weights.items()):
        if value.numel():
            digest.update(name.encode())
            digest.update(value.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
