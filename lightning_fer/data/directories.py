"""Directory listings that exclude hidden files and temporary files of operating systems and editors."""

from collections.abc import Collection
from pathlib import Path

from PIL import Image

from lightning_fer.utils.output_directory import PREDICTIONS, REPORT, read_manifest

# Pillow registers these, but cannot decode them by itself. For EPS, it would run Ghostscript.
_UNSUPPORTED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"}
READABLE_IMAGE_SUFFIXES = {
    suffix for suffix, name in Image.registered_extensions().items() if name not in _UNSUPPORTED_FORMATS
}
IMAGE_FORMATS = tuple(name for name in Image.ID if name not in _UNSUPPORTED_FORMATS)
# It includes formats that Pillow cannot decode, so that such files are reported.
IMAGE_SUFFIXES = READABLE_IMAGE_SUFFIXES | {
    *(".avif", ".dcm", ".exr", ".heic", ".heif", ".hif", ".jxl"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
VIDEO_SUFFIXES = {
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv"),
}
SYNTHETIC_MARKER = "SYNTHETIC"  # a file that `synth` leaves in each subset


def list_directory(directory: Path) -> list[Path]:
    """Return the entries sorted by name, or an empty list if `directory` is not a directory."""
    entries = directory.iterdir() if directory.is_dir() else ()
    visible = (path for path in entries if not path.name.startswith((".", "~$", "__MACOSX")))
    return sorted(visible, key=lambda path: path.name)


def find_data_files(directory: Path, suffixes: Collection[str] | None, excluded: Collection[Path] = ()) -> list[Path]:
    """List the files with one of `suffixes`, or all, recursively, except the results that this package wrote."""
    owned = read_manifest(directory)
    outputs = (name for name in owned if owned[name]["kind"] in (PREDICTIONS, REPORT, "tune"))
    excluded = {*excluded, *(directory / name for name in outputs)}
    files = []
    for path in list_directory(directory):
        if path.is_dir():
            files += find_data_files(path, suffixes, excluded)
        elif (suffixes is None or path.suffix.lower() in suffixes) and path not in excluded:
            files.append(path)
    return files


def is_video(path: str | Path) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES and not Path(path).is_dir()


def is_synthetic(path: Path) -> bool:
    """Whether `path` is, or is inside, a subset that `synth` wrote."""
    path = path.resolve()
    return any((directory / SYNTHETIC_MARKER).is_file() for directory in (path, *path.parents[:3]))
