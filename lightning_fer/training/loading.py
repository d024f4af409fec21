"""Rebuilding a model from its checkpoint, without executing untrusted code that the checkpoint names."""

import inspect
import pkgutil
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import LightningModule
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchvision.transforms.v2 import Transform

from lightning_fer.data.resolver import LAYOUT_OPTIONS
from lightning_fer.errors import UserError
from lightning_fer.networks.fusion import Head
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.model_card import ModelCard, RunInfo
from lightning_fer.runs.settings import strip_runtime_options
from lightning_fer.utils.hyperparameters import get_class_path, is_unnamed, iterate_subclasses

if TYPE_CHECKING:
    from lightning_fer.training.classifier import Classifier

_TRAINING_ONLY_KEYS = ("optimizer", "lr_scheduler", "loss", "augmentation", "mixing")
# Classes that any checkpoint may name: class path prefix → required base class.
_ALLOWED_CLASSES = {
    "lightning_fer.": object,
    "torch.optim.": Optimizer | LRScheduler,
    "torch.nn.": tuple(cls for name, cls in vars(nn).items() if name.endswith("Loss")),
    "torchvision.transforms.v2.": Transform,
}
# jsonargparse would interpret a string under these keys as a class to import, or as a config file that names one.
_CLASS_KEYS = ("model", "data", "head", "columns", "init_args", *_TRAINING_ONLY_KEYS)
_LIBRARY_MODULES = sys.stdlib_module_names | {
    "lightning_fer",
    "lightning",
    "torch",
    "torchvision",
    "torchmetrics",
    "timm",
}
_TRAINER_TEXT_KEYS = ("precision", "gradient_clip_algorithm")


def load_model(
    checkpoint: Checkpoint,
    trusted: Collection[str] = (),
    model_class: type | None = None,
    changes: Mapping[str, Any] = {},
    strict: bool = True,
) -> "Classifier":
    """Return the model in eval mode. Also allows the `trusted` classes, and models and heads already imported."""
    card = checkpoint.card
    with wrap_checkpoint_errors(checkpoint.path):
        model = rebuild_model(card, checkpoint.path, trusted, model_class, changes)
        if changes or get_class_path(type(model)) != card.config["model"]["class_path"]:
            # The model now differs from the run's, so the stored arguments and run settings no longer apply.
            card = replace(card, config=card.config | {"model": model.card.config["model"]}, run=RunInfo())
        model.restore(card, checkpoint.weights, strict)
    return model.eval()


def rebuild_model(
    card: ModelCard,
    path: object,
    trusted: Collection[str] = (),
    model_class: type | None = None,
    changes: Mapping[str, Any] = {},
) -> "Classifier":
    """Instantiate the model that `card` describes, without restoring its weights."""
    subclasses = (cls for base in (LightningModule, Head) for cls in iterate_subclasses(base))
    defined = {get_class_path(cls): cls for cls in subclasses if issubclass(cls, Head) or _is_model_class(cls)}

    def instantiate(name: str, value: Any) -> Any:
        if is_unnamed(value):
            raise UserError(f"{path} has no serialized {name}. Pass it again: load_from_checkpoint(path, {name}=...).")
        if not (isinstance(value, dict) and "class_path" in value):
            return value
        cls = defined.get(value["class_path"]) or _resolve_class(value["class_path"], path, trusted)
        factory = partial(cls, **{key: instantiate(key, child) for key, child in value.get("init_args", {}).items()})
        return factory if issubclass(cls, Head | Optimizer | LRScheduler) else factory()

    stored_path = card.config["model"]["class_path"]
    cls: Any = defined.get(stored_path) or _resolve_class(stored_path, path, trusted)
    if model_class is not None and (get_class_path(model_class) == stored_path or issubclass(model_class, cls)):
        cls = model_class
    if not (_is_model_class(cls) and issubclass(cls, model_class or object)):
        raise UserError(f"{path} holds a {cls.__name__}. Open it with that class.")
    arguments = dict(changes)
    for name, value in strip_runtime_options(card.config, cls.runtime_options)["model"].get("init_args", {}).items():
        try:
            if name not in changes:
                arguments[name] = instantiate(name, value)
        except UserError as error:
            if name not in _TRAINING_ONLY_KEYS:
                raise
            arguments[name] = partial(_raise_user_error, str(error))
    return cls(**arguments)


def _is_model_class(cls: type) -> bool:
    return issubclass(cls, LightningModule) and hasattr(cls, "runtime_options")


def sanitize_config(checkpoint: Checkpoint, trusted: Collection[str], training: bool) -> dict[str, Any]:
    """Return the part of a checkpoint's config that is safe to parse. `trusted` has the classes the user named."""
    card, path = checkpoint.card, checkpoint.path
    with wrap_checkpoint_errors(path):
        configs = []
        for model_card in (card, *card.parts.values()):
            cls = _resolve_class(model_card.config["model"]["class_path"], path, trusted)
            configs.append(strip_runtime_options(model_card.config, getattr(cls, "runtime_options", ())))
        config, *part_configs = configs
        trainer = config.pop("trainer", {})
        parts = [part_config["model"] for part_config in part_configs]
        for section in (*parts, *(() if training else (config["model"], config.get("data", {})))):
            for name in _TRAINING_ONLY_KEYS:
                section.get("init_args", {}).pop(name, None)
        if is_unnamed(config):
            raise UserError(f"{path} was trained with a function that cannot be serialized. Use it from Python.")
        for key, value in _iterate_entries([config, *parts]):
            may_name_class = isinstance(value, str) and ("class_path" in value or key in _CLASS_KEYS)
            if may_name_class or key in ("dict_kwargs", "__path__"):
                raise ValueError(f"its {key} has an unsafe value")
            if key == "class_path":
                _resolve_class(value, path, trusted)
        for name in () if training else LAYOUT_OPTIONS:  # the DataModule takes these from the card, where they fit
            config.get("data", {}).get("init_args", {}).pop(name, None)
        options = {
            key: value for key, value in trainer.items() if isinstance(value, int | float) or key in _TRAINER_TEXT_KEYS
        }
    return config | {"trainer": options} if training else config


def find_class_paths(config: Mapping[str, Any]) -> set[str]:
    paths = {
        value
        for key, value in _iterate_entries(config)
        if key in ("class_path", *_CLASS_KEYS) and isinstance(value, str)
    }
    return paths | set(config.get("trust") or ())


def import_trusted(names: Collection[str]) -> None:
    """Import the classes in `names`, so that the checkpoints that a model is built from may refer to them."""
    for name in names:
        try:
            if "." in name:  # else it is the short name of a lightning_fer class
                pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"Cannot import {name}: {error}. Add its directory to PYTHONPATH.") from error


@contextmanager
def wrap_checkpoint_errors(path: Path) -> Iterator[None]:
    """Convert an error to a UserError about the checkpoint at `path`, unless its traceback includes user code."""
    try:
        yield
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        if {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames} - _LIBRARY_MODULES:
            raise
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"{path} does not fit the model that it describes ({reason}). Copy it again.") from error


def _resolve_class(name: str, path: object, trusted: Collection[str]) -> type:
    if name in trusted:
        import_trusted([name])
        return pkgutil.resolve_name(name)
    for prefix, base in _ALLOWED_CLASSES.items():
        try:
            cls = pkgutil.resolve_name(name) if name.startswith(prefix) and "__" not in name else None
        except (ImportError, AttributeError):
            break
        if inspect.isclass(cls) and issubclass(cls, base) and get_class_path(cls).startswith(prefix):  # type: ignore[arg-type]
            return cls
    raise UserError(
        f"{path} asks for the class {name}, which is not part of lightning-fer. If it is yours, import it first, "
        f"or give a command --config with a YAML that names it, or that has the line 'trust: [{name}]'."
    )


def _raise_user_error(message: str, *_: object) -> None:
    raise UserError(message)


def _iterate_entries(value: Any, key: str | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield (key, value) recursively. A dotted key is reduced to its last part, and list items get the list's key."""
    yield key, value
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from _iterate_entries(child, str(name).rpartition(".")[2])
    elif isinstance(value, list | tuple):
        for child in value:
            yield from _iterate_entries(child, key)
