"""Turning one of the authors' Keras models into a run."""

import hashlib
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from lightning_fer.engine.config import Config, merge_layers
from lightning_fer.errors import UserError
from lightning_fer.evaluation.metadata import get_library_versions
from lightning_fer.keras_import.architectures import convert_model
from lightning_fer.keras_import.archive import KerasArchive
from lightning_fer.keras_import.catalog import PUBLISHED_MODELS, PublishedModel, get_published_model
from lightning_fer.keras_import.efficientnet import KERAS_BACKBONE
from lightning_fer.keras_import.tensors import add_prefix
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.directories import write_finished_run
from lightning_fer.runs.model_card import EMOHEVRDB_TRAINING_SET, ModelCard, Provenance, RunInfo
from lightning_fer.runs.settings import Settings
from lightning_fer.schema import EMOTIONS, FEA_NAMES
from lightning_fer.training.loading import load_model, rebuild_model
from lightning_fer.utils.config_files import read_config

DEFAULT_RUNS_DIRECTORY = Path("checkpoints")
_IMAGE_FILE_NAME = "image_model.keras"  # the authors' name for the paper's image model
_UNIDENTIFIED_IMAGE_NAME = "keras_image"
_PART_ARCHITECTURES = {"image": "image", "fea": "mlp"}


def import_model(source: str | Path, out: str | Path | None = None, name: str | None = None) -> Path:
    """Import one of the authors' Keras models, and return its run directory.

    Args:
        source: A .keras file, or the name of a published model to download.
        out: The run directory. By default checkpoints/authors_<name>.
        name: The published model that the file is. Only the two image models have the same architecture.
    """
    out_directory = None if out is None else Path(out).expanduser()
    if isinstance(source, str) and source in PUBLISHED_MODELS:
        if name not in (None, source):
            raise UserError(f"--name {name} identifies a file, but {source} is downloaded. Leave out --name.")
        return _import_download(PUBLISHED_MODELS[source], out_directory)
    path = Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a .keras file, or one of: {', '.join(PUBLISHED_MODELS)}.")
    return _import_file(path, out_directory, get_published_model(name) if name else None, path.name)


def _import_download(published: PublishedModel, out: Path | None) -> Path:
    out = out or DEFAULT_RUNS_DIRECTORY / published.run_name
    if (out / "best.ckpt").is_file() and Checkpoint.read(out).card.provenance.source.get("model") == published.name:
        return out
    with tempfile.TemporaryDirectory(prefix="lightning-fer-") as directory:
        path = Path(directory, f"{published.name}.keras")
        published.download(path, out)
        if not zipfile.is_zipfile(path):
            raise published.create_download_error("the response is not a .keras archive", out)
        try:
            return _import_file(path, out, published, published.url)
        except UserError as error:  # the temporary path would mean nothing to the user
            raise type(error)(str(error).replace(str(path), published.url)) from error


def _import_file(path: Path, out: Path | None, published: PublishedModel | None, location: str) -> Path:
    """`location` is the file name or URL that the run records."""
    archive = KerasArchive.read(path)
    converted = convert_model(archive)
    architecture = converted.architecture
    if published and published.architecture != architecture:
        raise UserError(
            f"{path} has the architecture {architecture}, but {published.name} has {published.architecture}. "
            "Correct --name, or leave it out."
        )
    if not published and (architecture != "image" or path.name == _IMAGE_FILE_NAME):
        published = PUBLISHED_MODELS[architecture]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    source = {"file": location, "sha256": digest, "keras_version": archive.keras_version}
    if published:
        source |= {"model": published.name, "url": published.url, "license": published.license}
    name = published.run_name if published else _UNIDENTIFIED_IMAGE_NAME
    settings = Settings({"imported model": name, "imported content": digest[:16]})
    out = out or DEFAULT_RUNS_DIRECTORY / name
    with torch.random.fork_rng([]):  # constructing a model draws a seed
        card = replace(
            _create_card(architecture, name),
            provenance=Provenance((EMOHEVRDB_TRAINING_SET,), source=source),
            run=RunInfo(settings.values, finished=True, versions=get_library_versions()),
        )
        # The load is strict, so every tensor of the network has a value from the file.
        model = load_model(Checkpoint(path, card, add_prefix("network", converted.weights)))
    config_text = yaml.safe_dump(_read_packaged_config(architecture), sort_keys=False)
    write_finished_run(out, model.card, model.state_dict(), config_text)
    return out


def _read_packaged_config(architecture: str) -> Config:
    overrides = {"model.backbone": KERAS_BACKBONE, "model.pretrained": False} if architecture == "image" else {}
    return merge_layers([read_config(architecture), {"name": architecture}, overrides])


def _create_card(architecture: str, name: str) -> ModelCard:
    """The card has no seed, because no run of ours produced its weights."""
    packaged = _read_packaged_config(architecture)
    model = rebuild_model(ModelCard(config=packaged), architecture)
    parts = {}
    if len(model.inputs) > 1:
        features_only = architecture.startswith("intermediate")
        for part_name, part_architecture in _PART_ARCHITECTURES.items():
            parts[part_name] = replace(_create_card(part_architecture, part_architecture), features_only=features_only)
    config = model.card.config | {"data": {"class_path": packaged["data"]["class_path"]}}
    return replace(model.card, name=name, config=config, classes=list(EMOTIONS), features=list(FEA_NAMES), parts=parts)
