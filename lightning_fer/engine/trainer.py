"""Creates Lightning's Trainer, and rejects options that would give a wrong result or lose a run."""

import logging
import os
import warnings
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_fer.callbacks.checkpoint import AtomicIO, RunCheckpoint
from lightning_fer.callbacks.prediction_writer import PredictionWriter
from lightning_fer.callbacks.progress import RunProgressBar
from lightning_fer.data.inputs import has_image_input
from lightning_fer.errors import UserError
from lightning_fer.internals.torch_private import disable_signal_handlers, get_start_method
from lightning_fer.training.checks import check_trainer
from lightning_fer.training.classifier import Classifier
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.devices import check_usable, configure_malloc, describe_device, explain_missing_gpu
from lightning_fer.utils.hyperparameters import get_default_arguments

print_rank_zero = rank_zero_only(print_lines)

TRAINER_DEFAULTS = {"devices": 1, "logger": False, "num_sanity_val_steps": 0, "enable_model_summary": False}

_PER_EPOCH_REASON = "epoch selection, the schedule and resuming require one validation and a checkpoint per epoch"
# Option → its allowed values, and the reason.
_RESTRICTED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "check_val_every_n_epoch": ((1,), _PER_EPOCH_REASON),
    "val_check_interval": ((None,), _PER_EPOCH_REASON),
    "enable_checkpointing": ((None, True), _PER_EPOCH_REASON),
    "overfit_batches": ((0,), "validation must use other participants than training"),
    "barebones": ((False,), _PER_EPOCH_REASON),
    "min_epochs": ((None,), "--model.patience decides when to stop"),
    "min_steps": ((None,), "--model.patience decides when to stop"),
    "sync_batchnorm": ((False,), "it drops timm's activations, and the fusion heads synchronize their own statistics"),
}
# Warnings that do not apply: frozen models belong in eval mode, the phases set the epochs, and so on.
_IGNORED_WARNINGS = (
    "LightningCLI's args parameter",
    r"Found \d+ module\(s\) in eval mode",
    "`max_epochs` was not set",
    "The number of training batches",
    "`broadcast_buffers` is deprecated",  # torch 2.9 has no alternative
    "GPU available but not used",
    "Grad strides do not match",
    "The `srun` command is available",
    r"`isinstance\(treespec, LeafSpec\)`",
)


def suppress_lightning_warnings() -> None:
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # which prints a profiler's table
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)


def create_trainer(options: dict[str, Any], model: Classifier, fitting: bool, saves: bool = True) -> Trainer:
    """A Trainer whose device has been tested. With `fitting` and `saves`, it prints that device."""
    trainer = build_trainer(options, model, fitting, saves)
    device = trainer.strategy.root_device
    is_cpu_fallback = device.type == "cpu" and options.get("accelerator", "auto") == "auto"
    if is_cpu_fallback and trainer.world_size > 1:
        raise create_device_count_error(trainer.num_devices)
    check_usable(device)
    if device.type == "cpu" and has_image_input(model.inputs):
        configure_malloc()
    if fitting and saves:
        precision = {"16-mixed": "fp16 mixed", "bf16-mixed": "bf16 mixed"}.get(trainer.precision, "fp32")
        hint = f" {explain_missing_gpu()}" if is_cpu_fallback else ""
        print_rank_zero(f"Training on {describe_device(device, trainer.world_size)}, in {precision} precision.{hint}")
    return trainer


def build_trainer(options: dict[str, Any], model: Classifier, fitting: bool, saves: bool = True) -> Trainer:
    """Validates `options` without initializing a device."""
    options = get_default_arguments(Trainer) | options
    for name, (allowed, reason) in _RESTRICTED_OPTIONS.items():
        if options[name] not in allowed:
            raise UserError(f"--trainer.{name} cannot be {options[name]}: {reason}.")
    for name in ("max_epochs", "max_steps", "limit_train_batches", "limit_val_batches", "limit_test_batches"):
        if options[name] == 0:
            raise UserError(f"--trainer.{name} cannot be 0: there would be nothing to score.")
    saves_checkpoints = fitting and saves and not options["fast_dev_run"]
    options |= {"callbacks": _create_callbacks(options, saves_checkpoints), "enable_checkpointing": saves_checkpoints}
    uses_gpu = options["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.device_count() > 0
    if options["precision"] is None and fitting and model.trains_backbone and uses_gpu:
        options["precision"] = "16-mixed"
    if not options["plugins"] and _is_single_slurm_task(options):
        options["plugins"] = [LightningEnvironment()]
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, RuntimeError, ValueError) as error:
        raise UserError(f"Check the --trainer options. {error}") from error
    check_trainer(trainer)
    if isinstance(trainer.strategy, DDPStrategy) and (method := get_start_method(trainer.strategy)) != "popen":
        raise UserError(
            f"--trainer.strategy cannot start its processes by {method} in a command, where the ranks share a run "
            "directory. Set it to ddp, or use this strategy with a Trainer in Python."
        )
    trainer.strategy.checkpoint_io = AtomicIO()
    disable_signal_handlers(trainer)  # checkpoints are written atomically, so the process may exit at any time
    return trainer


def create_device_count_error(count: int) -> UserError:
    return UserError(
        f"--trainer.devices asks for {count} devices. {explain_missing_gpu()} For that many processes on the CPU, "
        "pass --trainer.accelerator cpu."
    )


def get_prediction_writer(trainer: Any) -> PredictionWriter:
    return next(callback for callback in reversed(trainer.callbacks) if isinstance(callback, PredictionWriter))


def _is_single_slurm_task(options: dict[str, Any]) -> bool:
    """Lightning would wait for ranks that SLURM does not start."""
    if "SLURM_NTASKS" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    # SLURM_NTASKS counts the tasks that sbatch has reserved, SLURM_STEP_NUM_TASKS those that srun has started.
    is_single_task = os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1"
    if is_single_task and options["num_nodes"] > 1:
        raise UserError("Several nodes need a task for each device. Put srun before the command.")
    return is_single_task


def _create_callbacks(options: dict[str, Any], saves_checkpoints: bool) -> list[Callback]:
    user_callbacks = options["callbacks"] or []
    callbacks = list(user_callbacks) if isinstance(user_callbacks, list) else [user_callbacks]
    if options["enable_progress_bar"] is not False and not any(
        isinstance(callback, ProgressBar) for callback in callbacks
    ):
        callbacks.append(RunProgressBar())
    return [*callbacks, RunCheckpoint() if saves_checkpoints else PredictionWriter()]
