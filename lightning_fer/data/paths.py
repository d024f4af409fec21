"""Metadata from file paths: the participant, and with --data.pattern also the label and the split."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from string import Formatter

import parse

from lightning_fer.errors import UserError
from lightning_fer.schema import SPLIT_ALIASES
from lightning_fer.utils.text import get_column_key, get_participant_key

PATTERN_FIELDS = ("participant", "label", "split")
_PARTICIPANT_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:sub-[a-z0-9]+|(?:p|pp|vp|pid|sub|subj|subject|participant|user|actor)[-_ ]?\d+)", re.IGNORECASE
)


def get_relative_name(file: Path, root: Path) -> str:
    return file.name if file == root else file.relative_to(root).as_posix()


def compile_pattern(pattern: str, root: Path) -> Callable[[Path], dict[str, str] | None]:
    """Compile `pattern` to a function from a file to its fields. If `root` is the file, match the end of its path."""
    try:
        pieces = list(Formatter().parse(pattern))
    except ValueError as error:
        raise UserError(
            f"--data.pattern {pattern} is not valid: {error}. Write it like '{{participant}}/{{}}'."
        ) from error
    if unknown := [name for _, name, spec, _ in pieces if (name and name not in PATTERN_FIELDS) or spec]:
        raise UserError(f"--data.pattern has {{{unknown[0]}}}. Use {{participant}}, {{label}}, {{split}} or {{}}.")
    path_component = parse.with_pattern(r"[^/]+?")(lambda text: text)
    compiled = parse.compile(re.sub(r"\{(\w+)\}", r"{\1:part}", pattern), {"part": path_component})

    def match(file: Path) -> dict[str, str] | None:
        tail = "/".join(file.absolute().parts[-pattern.count("/") - 1 :])
        result = compiled.parse(tail if file == root else get_relative_name(file, root))
        return result.named if result else None

    return match


def infer_participant(file: Path, root: Path) -> str:
    """Find an ID like P01 or sub-01 in the path below `root`, or else in its directory's name. Empty if ambiguous."""
    directory = root.absolute().parent if file == root else root.absolute()
    name = get_relative_name(file, root)
    return extract_participant_id(name if _PARTICIPANT_PATTERN.search(name) else directory.name)


def extract_participant_id(text: str) -> str:
    matches = _PARTICIPANT_PATTERN.findall(text)
    return matches[0] if len(set(map(get_participant_key, matches))) == 1 else ""


def iter_name_keys(name: str) -> Iterator[str]:
    """Yield the participant key of `name`, then without each further last part, and then of an ID inside it."""
    ends = [len(name), *reversed([separator.start() for separator in re.finditer(r"[_\-. ]", name)])]
    yield from map(get_participant_key, filter(None, (*(name[:end] for end in ends), extract_participant_id(name))))


def infer_class_pattern(files: Sequence[Path], root: Path) -> str | None:
    """Return the pattern for a <split>/<class>/ directory structure, if all `files` follow it."""
    paths = [get_relative_name(file, root).split("/") for file in files]
    is_match = all(len(parts) == 3 and get_column_key(parts[0]) in SPLIT_ALIASES for parts in paths)
    return "{split}/{label}/{}" if is_match else None
