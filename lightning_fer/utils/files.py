"""Path helpers, and atomic writes that leave no partial file after a killed process or a full disk."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from lightning_fer.errors import UserError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # network file systems report a full disk only here
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space, or choose another --out."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore the file, or delete it.") from error


def validate_output_path(out: Path, data_root: str) -> None:
    """Reject an `out` inside `data_root`, because the next command would read the results as data."""
    if out.resolve().is_relative_to(Path(data_root).expanduser().resolve()):
        raise UserError(f"{out} is inside the data directory {data_root}. Choose an --out outside it.")


def create_unique_directory(path: Path, is_reusable: Callable[[Path], bool] = lambda _: False) -> Path:
    """Create `path`, or else `path-2` and so on, so that no earlier result is overwritten."""
    for number in count(1):
        directory = path if number == 1 else path.with_name(f"{path.name}-{number}")
        try:
            directory.mkdir(parents=True)
            break
        except FileExistsError:
            if is_reusable(directory):
                break
        except OSError as error:
            raise UserError(f"Cannot write {directory}: {error.strerror}. Choose another --out.") from error
    return directory


def make_safe_file_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to a unique, sanitized file name."""
    slugs: dict[str, str] = {}
    for name in names:
        slug = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:60] or "unnamed"
        slugs[name] = f"{slug}-{len(slugs) + 1}" if slug in slugs.values() else slug
    return slugs


def list_versions(directory: Path) -> dict[int, Path]:
    """Return the `version_<n>` subdirectories by number, in ascending order."""
    numbered = {path.name.removeprefix("version_"): path for path in directory.glob("version_*")}
    return dict(sorted((int(number), path) for number, path in numbered.items() if number.isdecimal()))


def resolve_single_version(directory: Path) -> Path:
    """Return the only `version_<n>` subdirectory, or `directory` if it has none. Reject more than one."""
    runs = list(list_versions(directory).values())
    if len(runs) > 1:
        raise UserError(f"{directory} contains {len(runs)} runs. Choose one, such as the newest, {runs[-1]}.")
    return runs[0] if runs else directory


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning-fer").expanduser()


def is_exported(run: str | Path) -> bool:
    return Path(run).suffix.lower() == ".onnx"
