"""The `explain` command."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_fer.data.config import DataConfig
from lightning_fer.data.modules import ExpressionData, get_data_class
from lightning_fer.data.resolver import inherit_options
from lightning_fer.engine.explain import Explainer
from lightning_fer.errors import UserError
from lightning_fer.experiments.resources import parse_devices
from lightning_fer.inference.torch_backend import load_run
from lightning_fer.reporting.document import write_page
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.training.classifier import Classifier
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.devices import check_usable, explain_missing_gpu
from lightning_fer.utils.files import create_unique_directory, validate_output_path
from lightning_fer.utils.hyperparameters import get_class_path, iterate_subclasses
from lightning_fer.utils.output_directory import OutputDirectory

_FACES_NOTICE = (
    "This page shows participants' faces. EmoHeVRDB's license forbids passing them on, and your own participants' "
    "consent may too. Do not share, publish or commit this file. report.html holds no face."
)
_MAX_EXAMPLES = 20


def explain(
    ckpt_path: Path,
    data: DataConfig,
    split: Literal["validation", "test"] = "validation",
    examples: int = 3,
    out: Path | None = None,
    allow_leakage: bool = False,
    other_study: bool = False,
    config: Path | None = None,
    trainer: dict[str, Any] | None = None,
) -> None:
    """Write one page with a model's most confident mistakes, and their attributions.

    Args:
        ckpt_path: A run directory or checkpoint.
        data: The data.
        split: The split to explain. Inspecting test mistakes biases later test scores.
        examples: Number of mistakes to show for each pair of classes.
        out: Output directory for explain.html. By default a new one in the run.
        allow_leakage: Allow participants that the model was trained on.
        other_study: Treat participant IDs that match training IDs as different participants.
        config: A YAML file that names the checkpoint's custom classes.
        trainer: The device, as in --trainer.devices '[1]' for the second GPU, or --trainer.accelerator cpu.
    """
    if not 1 <= examples <= _MAX_EXAMPLES:
        raise UserError(f"--examples must be from 1 to {_MAX_EXAMPLES}, got {examples}.")
    device = _select_device(trainer or {})
    model = load_run(ckpt_path, config)
    requested_directory = out or Checkpoint.read(ckpt_path).get_default_output_path("explain")
    validate_output_path(requested_directory, data.root)
    if out:
        OutputDirectory(out, "explain").check()
    card = model.card
    stored = inherit_options(data, card, ("label_map", "views", "split_seed"))  # the DataModule inherits the others
    source = replace(data, seal_test=data.seal_test or split == "validation")
    source = replace(source, label_map=stored.label_map, views=stored.views, split_seed=stored.split_seed)
    data_class: Any = _find_data_class(model)
    datamodule: ExpressionData = data_class(allow_leakage=allow_leakage, other_study=other_study, **asdict(source))
    datamodule.setup_for_model("validate" if split == "validation" else "test", card)
    model.configure_model(datamodule)

    explainer = Explainer(model, datamodule.prepared.examples[split], device)
    notes = [_FACES_NOTICE] if explainer.image_inputs else []
    notes += [SYNTHETIC_NOTICE] if card.synthetic or datamodule.prepared.samples.origin == "synthetic" else []
    notes += (
        [f"The model was trained on {', '.join(datamodule.prepared.leaked)}."] if datamodule.prepared.leaked else []
    )
    attention, attention_summary = explainer.summarize_attention()
    is_wrong = explainer.labels != explainer.predicted
    summary = [f"{card.name} is wrong on {is_wrong.sum():,} of {len(is_wrong):,} {split} examples.", *attention_summary]
    sections = {"Where it looks": attention, "The most confident mistakes": explainer.explain_errors(examples)}
    directory = out or create_unique_directory(requested_directory)
    with OutputDirectory(directory, "explain").stage_files() as staging:
        write_page(staging / "explain.html", summary, notes, sections)
    print_lines(*summary, *notes, f"The page is {directory / 'explain.html'}")


def _select_device(trainer: dict[str, Any]) -> str:
    if unknown := trainer.keys() - {"accelerator", "devices"}:
        raise UserError(f"`explain` takes --trainer.accelerator and --trainer.devices, not --trainer.{min(unknown)}.")
    accelerator = trainer.get("accelerator", "auto")
    if accelerator not in ("auto", "cpu", "gpu", "cuda"):
        raise UserError(f"--trainer.accelerator must be auto, cpu, gpu or cuda, got {accelerator}.")
    device_count, gpus = parse_devices(trainer)
    if device_count > 1:
        raise UserError("`explain` runs on one device. Choose it, as in --trainer.devices '[1]'.")
    if not gpus and accelerator in ("gpu", "cuda"):
        raise UserError(f"--trainer.accelerator is {accelerator}. {explain_missing_gpu()} Leave the option out.")
    device = f"cuda:{gpus[0]}" if gpus else "cpu"
    check_usable(torch.device(device))
    return device


def _find_data_class(model: Classifier) -> type:
    """The DataModule class used in training if it has been imported, else the default for the model's inputs."""
    stored_path = model.card.config.get("data", {}).get("class_path")
    classes = (cls for cls in iterate_subclasses(ExpressionData) if get_class_path(cls) == stored_path)
    return next(classes, get_data_class(model.inputs))
