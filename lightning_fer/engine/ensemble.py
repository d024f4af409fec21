"""The `ensemble` command."""

from dataclasses import replace
from pathlib import Path

from lightning_fer.errors import UserError
from lightning_fer.inference.torch_backend import load_run
from lightning_fer.runs.checkpoint import compute_weights_digest
from lightning_fer.runs.directories import write_finished_run
from lightning_fer.runs.model_card import RunInfo
from lightning_fer.training.ensemble import EnsembleModel
from lightning_fer.utils.console import print_lines


def ensemble(runs: list[Path], out: Path, config: Path | None = None) -> None:
    """Join trained models into one, which averages their probabilities.

    Args:
        runs: Run directories or checkpoints, with the same inputs and classes.
        out: The new run directory.
        config: A YAML file that names the checkpoints' custom classes.
    """
    members = [load_run(run.expanduser(), config) for run in runs]
    digests = [compute_weights_digest(member.state_dict()) for member in members]
    if repeated := [run for index, run in enumerate(runs) if digests[index] in digests[:index]]:
        raise UserError(f"{repeated[0]} has the same weights as an earlier run. Train each with its own seed.")
    model = EnsembleModel.from_members(members)
    card = replace(model.card, run=RunInfo({"member contents": digests}, finished=True))
    write_finished_run(out, card, model.state_dict())
    print_lines(f"The ensemble of {len(members)} models is in {out}")
