"""Finding and reading configs: those that ship with the package, and the user's own."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_fer.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel holds them inside the package, a checkout beside it.
CONFIGS = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
# Options that hold ids, labels and column names. YAML would read 010 as 8, 1e3 as 1000.0, and no as false.
TEXT_OPTIONS = re.compile(
    r"(^|\.)(split(\.\w+)?|label_map(\..+)?|features|classes|names|pairs|keep|by|participant)\+?$"
)


def find_config(name: str | Path, subdirectory: str = "") -> Path:
    """The file at `name`, or else the packaged config of that name in `subdirectory`."""
    packaged = CONFIGS / subdirectory
    for path in (Path(name).expanduser(), packaged / f"{name}.yaml", packaged / name, CONFIGS.parent / name):
        if path.is_file():
            return path
    available = ", ".join(sorted(path.stem for path in packaged.glob("*.yaml")))
    raise UserError(f"There is no config '{name}'. Give a YAML file, or one of: {available}.")


def read_config(name: str | Path) -> dict[str, Any]:
    """A config with the key `base` is merged onto the config that it names."""
    layers = read_config_layers(name)
    return merge_layers(layers) if len(layers) > 1 else layers[0]


def read_config_layers(name: str | Path, overlay_paths: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """Return the config's chain of bases, and then its own options. `overlay_paths` are the files that led here."""
    path = find_config(name)
    config = yaml.safe_load(read_config_text(path))
    if not isinstance(config, dict):
        raise UserError(f"{path} is not a config. Start from a packaged one: `fit --config mlp --print_config`.")
    if "base" not in config:
        return [config]
    base = str(config.pop("base"))
    try:
        base_path = path.parent / base if (path.parent / base).is_file() else find_config(base)
    except UserError as error:
        raise UserError(f"{path}, base: {error}") from error
    overlay_paths = (*overlay_paths, path.resolve())
    if base_path.resolve() in overlay_paths:
        raise UserError(f"{path}, base: {base} leads back to this file. Name another config.")
    return [*read_config_layers(base_path, overlay_paths), config]


def read_config_text(path: Path) -> str:
    """Return valid YAML, in which the values of TEXT_OPTIONS are quoted."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())}. Correct the file.") from error
    return quote_text_values(text)


def merge_layers(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        _merge_layer(merged, layer)
    return merged


def _merge_layer(config: dict[str, Any], layer: Mapping[str, Any]) -> None:
    """Merge like CLI flags: `init_args` may be omitted, and a string may stand for a `class_path`."""
    for key, value in layer.items():
        name, _, subkey = key.partition(".")
        is_direct_key = name in ("class_path", "init_args") or "class_path" not in config
        target = config if is_direct_key else config.setdefault("init_args", {})
        if isinstance(target.get(name), str) and (subkey or isinstance(value, Mapping)):
            target[name] = {"class_path": target[name]}
        if subkey or (isinstance(value, Mapping) and name != "label_map"):
            target[name] = target[name] if isinstance(target.get(name), dict) else {}
            _merge_layer(target[name], {subkey: value} if subkey else value)
        else:
            target[name] = value


def quote_text_values(text: str, quote_all: bool = False) -> str:
    """The same YAML, with quotes around the values of TEXT_OPTIONS, or around `quote_all` but null."""

    def quote(node: yaml.Node, is_text: bool) -> bool:
        if isinstance(node, yaml.SequenceNode):
            return any([quote(child, is_text) for child in node.value])  # noqa: C419
        if isinstance(node, yaml.MappingNode):
            results = []
            for key, child in node.value:
                is_text_option = is_text or bool(TEXT_OPTIONS.search(str(key.value)))
                results += [quote(key, is_text), quote(child, is_text_option)]
            return any(results)
        if not is_text or node.tag.endswith(":null"):
            return False
        node.tag, node.style = "tag:yaml.org,2002:str", '"'  # type: ignore[attr-defined]
        return True

    if not (quote_all or ":" in text):  # no mapping
        return text
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return text  # the caller's parser reports the error
    is_changed = isinstance(root, yaml.CollectionNode) and quote(root, quote_all)
    return yaml.serialize(root, Dumper=yaml.SafeDumper) if is_changed else text
