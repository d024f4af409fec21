"""Selects and locks the run directory that a command resumes, skips or creates. Other runs are never overwritten."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from lightning_fer.errors import UserError
from lightning_fer.runs.checkpoint import create_weights_checkpoint, read_card, read_checkpoint_file, write_checkpoint
from lightning_fer.runs.model_card import ModelCard
from lightning_fer.runs.settings import Settings
from lightning_fer.utils.files import list_versions, read_json, write_json, write_text

FORMAT = 1
_MODEL_FILES = ("best.ckpt", "last.ckpt", "model.skops")
_RUN_FILES = ("run.json", "config.yaml", "metrics.csv", *_MODEL_FILES, "winner.json", "candidates.csv")


@dataclass
class Run:
    """An unfinished run is locked by this process, until its `with` block or the process ends."""

    directory: Path
    settings: Settings
    lock: BaseFileLock | None = None

    @property
    def finished(self) -> bool:
        return self.lock is None

    def record(self, finished: bool) -> None:
        write_json(
            self.directory / "run.json", {"format": FORMAT, "finished": finished, "settings": self.settings.values}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.lock is not None:
            self.lock.release()


def acquire_run_directory(directory: Path, settings: Settings) -> Run:
    """Return the run in `directory`, locked unless it has finished. An existing run must have these `settings`."""
    if _is_finished(directory, settings):
        return Run(directory, settings)
    _validate_run_directory(directory, settings)
    lock = FileLock(directory / ".lightning-fer.lock")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)  # the ranks of a killed run exit with a short delay
    except Timeout as error:
        raise _RunDirectoryInUseError(
            f"Another process is working in {directory}. Wait for it, or choose another --out."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot write {directory}: {error.strerror}. Choose a writable --out.") from error
    try:
        _validate_run_directory(directory, settings)  # check again while holding the lock
        if _is_finished(directory, settings):
            lock.release()
            return Run(directory, settings)
        for partial_file in directory.glob(f".{'[0-9a-f]' * 12}.partial*"):
            partial_file.unlink()
        run = Run(directory, settings, lock)
        run.record(finished=False)
    except BaseException:
        lock.release()
        raise
    return run


def write_finished_run(directory: Path, card: ModelCard, weights: Mapping[str, Tensor], config_text: str = "") -> None:
    """Store a model that no Trainer has produced. A run that has the card's settings already is kept."""
    with acquire_run_directory(directory, Settings(card.run.settings)) as run:
        if run.finished:
            return
        if config_text:
            write_text(directory / "config.yaml", config_text)
        write_checkpoint(create_weights_checkpoint(card, weights, epoch=0), directory / "best.ckpt")
        run.record(finished=True)


def find_finished_run(parent: Path, settings: Settings) -> Path | None:
    """Return the newest version in `parent` that has finished with these settings."""
    return next((run for run in reversed(list_versions(parent).values()) if _is_finished(run, settings)), None)


def acquire_next_version(parent: Path, settings: Settings, reuse_finished: bool) -> Run:
    """Lock the newest unfinished, unlocked run with these `settings`, or else a new version in `parent`."""
    if reuse_finished and (finished := find_finished_run(parent, settings)):
        return Run(finished, settings)
    versions = list_versions(parent)
    matching = [directory for directory in reversed(versions.values()) if _has_settings(directory, settings)]
    new_versions = (parent / f"version_{number}" for number in count(max(versions, default=-1) + 1))
    for candidates in ([directory for directory in matching if not _is_finished(directory, settings)], new_versions):
        for directory in candidates:
            with suppress(_RunDirectoryInUseError):
                run = acquire_run_directory(directory, settings)
                if reuse_finished or not run.finished:
                    return run
    raise AssertionError("unreachable: the sequence of new versions is infinite")


class _RunDirectoryInUseError(UserError):
    pass


def _read_run_record(directory: Path) -> dict[str, Any]:
    """Read run.json. If it is corrupt, fall back to the settings in the run's checkpoints."""
    if not (directory / "run.json").is_file():
        return {}
    with suppress(UserError):
        record = read_json(directory / "run.json")
        if isinstance(record, dict) and isinstance(record.get("settings"), dict) and "finished" in record:
            return record if record.get("format") == FORMAT else {}
    for name in ("last.ckpt", "best.ckpt"):
        with suppress(UserError):
            card = read_card(read_checkpoint_file(directory / name))
            if card.run.settings:
                is_finished = card.run.finished and not (directory / "last.ckpt").exists()
                return {"settings": card.run.settings, "finished": is_finished}
    return {}


def _has_settings(directory: Path, settings: Settings) -> bool:
    record = _read_run_record(directory)
    return bool(record) and not settings.describe_changes(record["settings"])


def _is_finished(directory: Path, settings: Settings) -> bool:
    has_model = (directory / "best.ckpt").is_file() or (directory / "model.skops").is_file()
    return _has_settings(directory, settings) and _read_run_record(directory)["finished"] and has_model


def _validate_run_directory(directory: Path, settings: Settings) -> None:
    if record := _read_run_record(directory):
        if changes := settings.describe_changes(record["settings"]):
            raise _RunDirectoryInUseError(
                f"{directory} contains a run with other settings: {changes}. Choose another --out."
            )
    elif existing := [name for name in _RUN_FILES if (directory / name).exists()]:
        raise _RunDirectoryInUseError(
            f"{directory} already contains a {existing[0]} that would be overwritten. Choose another --out."
        )
