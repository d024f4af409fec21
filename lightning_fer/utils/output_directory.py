"""Output directories. A manifest lists the generated files, so that a rerun replaces those and never a user's file."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_fer.errors import UserError
from lightning_fer.utils.files import write_json

MANIFEST_NAME = ".lightning-fer.json"
PREDICTIONS, REPORT = "predictions", "report"
# The files that each kind of result always includes, so that a command can detect conflicts before it starts.
_REQUIRED_FILES = {
    PREDICTIONS: ("predictions.csv", "about.json"),
    REPORT: ("report.html", "metrics.json", *(f"tables/summary.{suffix}" for suffix in ("csv", "md", "tex"))),
    "folds": ("folds.json",),
    "ablation": ("ablation.json",),
    "tune": ("trials.csv", "best.yaml", "tune.html"),
    "explain": ("explain.html",),
}
_WRITTEN_LAST = ("about.json", "metrics.json")  # their presence marks the result as complete
_COMMANDS_BY_SPLIT: dict[str | None, str] = {"mixed": "predict", "crossval": "crossval"}  # any other is a scored split

Manifest = dict[str, dict[str, Any]]  # relative path → kind and accepted hashes (an empty list accepts any)


@dataclass(frozen=True)
class OutputDirectory:
    directory: Path
    kind: str
    inputs: Collection[Path] = ()  # never replaced, even if they are in the manifest
    legacy_files: Collection[str] = ()  # files of this kind that format 1 wrote
    split: str | None = None  # of predictions or a report, as in about.json. It identifies the kind of command

    def check(self, names: Iterable[str] | None = None) -> Manifest:
        """Raise UserError if writing `names` (default: the required files) would replace any other file or result."""
        if self.directory.exists() and not self.directory.is_dir():
            raise UserError(f"{self.directory} is a file. Set --out to a directory.")
        manifest = {name: {"kind": self.kind, "sha256": []} for name in self.legacy_files} | read_manifest(
            self.directory
        )
        names = list(_REQUIRED_FILES.get(self.kind, ()) if names is None else names)
        inputs = {path.resolve() for path in self.inputs}
        for name in (*names, *self._list_stale_files(manifest)) if inputs else ():
            if (self.directory / name).resolve() in inputs:
                raise UserError(
                    f"{self.directory / name} is an input of this command, and would be replaced. Choose another --out."
                )
        self._check_other_results(manifest, names)
        for name in names:
            path = self.directory / name
            if (path.exists() or path.is_symlink()) and not _is_unchanged(path, manifest.get(name)):
                reason = "has changed since lightning-fer wrote it" if name in manifest else "is not from lightning-fer"
                raise UserError(f"{path} {reason}, and would be replaced. Move it away, or choose another --out.")
        return manifest

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield an empty staging directory, whose files replace the previous result if the block succeeds."""
        self.check()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            staging = Path(tempfile.mkdtemp(prefix=".lightning-fer-", dir=self.directory))
            try:
                yield staging
                self._commit_files(staging)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        except OSError as error:
            raise UserError(f"Cannot write {self.directory}: {error.strerror}. Choose another --out.") from error

    def _check_other_results(self, manifest: Manifest, names: Iterable[str]) -> None:
        """Raise UserError if this result would replace or remove a file of another kind of result."""
        stale = set(self._list_stale_files(manifest))
        conflicts = [name for name in names if name in manifest and name not in stale]
        if self.kind == PREDICTIONS and "predictions.csv" not in manifest:  # the report is of other predictions
            conflicts += [name for name in _REQUIRED_FILES[REPORT] if name in manifest]
        for name in _WRITTEN_LAST if self.split else ():
            stored_split = _read_json_object(self.directory / name).get("split") if name in manifest else None
            if stored_split and _COMMANDS_BY_SPLIT.get(stored_split) != _COMMANDS_BY_SPLIT.get(self.split):
                conflicts.append(name)
        if existing := [self.directory / name for name in conflicts if (self.directory / name).exists()]:
            raise UserError(f"{existing[0]} belongs to another command's result, which is kept. Choose another --out.")

    def _list_stale_files(self, manifest: Manifest) -> list[str]:
        """List the files that this result supersedes. New predictions also invalidate the report."""
        kinds = (PREDICTIONS, REPORT) if self.kind == PREDICTIONS else (self.kind,)
        return [name for name in manifest if manifest[name]["kind"] in kinds]

    def _commit_files(self, staging: Path) -> None:
        files = sorted(
            (path for path in staging.rglob("*") if path.is_file()), key=lambda path: path.name in _WRITTEN_LAST
        )
        new_entries: Manifest = {
            path.relative_to(staging).as_posix(): {"kind": self.kind, "sha256": [_hash_file(path)]} for path in files
        }
        manifest = self.check(new_entries)
        superseded = set(self._list_stale_files(manifest))
        stale = [name for name in superseded if _is_unchanged(self.directory / name, manifest[name])]
        # Accept old and new hashes during the move, so that a killed process leaves no file outside the manifest.
        transitional = {
            name: {**new_entries[name], "sha256": [*new_entries[name]["sha256"], _hash_file(self.directory / name)]}
            for name in new_entries.keys() & stale
        }
        write_json(self.directory / MANIFEST_NAME, manifest | new_entries | transitional)
        for name in sorted(stale, key=lambda name: name not in _WRITTEN_LAST):
            (self.directory / name).unlink()
        for parent in {(self.directory / name).parent for name in stale} - {self.directory}:
            with suppress(OSError):
                parent.rmdir()
        for name in new_entries:
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(self.directory / name)
        retained = {name: manifest[name] for name in manifest if name not in superseded}
        write_json(self.directory / MANIFEST_NAME, retained | new_entries)


def read_manifest(directory: Path) -> Manifest:
    entries = _read_json_object(directory / MANIFEST_NAME) or _infer_format_1_manifest(directory)
    return {
        name: entry
        for name, entry in entries.items()
        if not (Path(name).is_absolute() or ".." in Path(name).parts)
        if isinstance(entry, dict) and entry.keys() == {"kind", "sha256"}
    }


def _infer_format_1_manifest(directory: Path) -> Manifest:
    """Format 1 wrote no manifest, but metrics.json lists the report's files, and about.json implies the predictions."""
    kinds: dict[str, str] = {}
    metrics, metadata = _read_json_object(directory / "metrics.json"), _read_json_object(directory / "about.json")
    if metrics.get("format") == 1 and {"files", "models", "comparisons"} <= metrics.keys():
        kinds |= dict.fromkeys(("report.html", "metrics.json", *metrics["files"]), REPORT)
        kinds |= {"folds.json": "folds"} if metrics["split"] == "crossval" else {}
    if metadata.get("format") == 1 and {"origin", "trained_on_synthetic"} <= metadata.keys():
        names = list(_REQUIRED_FILES[PREDICTIONS])
        if metadata["split"] == "mixed":
            names += ["timeline.png", "timeline.pdf"]
            names += [path.name for path in directory.glob("timeline_[0-9]*_*.p[nd][gf]")]
        kinds |= dict.fromkeys(names, PREDICTIONS)
    return {name: {"kind": kind, "sha256": []} for name, kind in kinds.items()}


def _read_json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _is_unchanged(path: Path, entry: dict[str, Any] | None) -> bool:
    return entry is not None and path.is_file() and (not entry["sha256"] or _hash_file(path) in entry["sha256"])


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
