"""A module's arguments as JSON-serializable values, which loggers can show and checkpoints can hold without pickle."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, is_dataclass
from functools import cache, partial
from typing import Any

UNNAMED = "unnamed"  # the key that marks a value that cannot be serialized, such as a lambda


def get_class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def unwrap_factory(factory: Callable) -> Any:
    """jsonargparse wraps a class in its own helpers, which cannot be pickled."""
    if isinstance(factory, partial) and getattr(factory.func, "__module__", "").startswith("jsonargparse"):
        return partial(factory.args[-1], **factory.keywords)
    return factory


def to_serializable(value: Any) -> Any:
    """A class, or a `partial` of one, gets the form that it has in a config."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {to_serializable(key): to_serializable(child) for key, child in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(to_serializable, value))
    if isinstance(value, type):
        return {"class_path": get_class_path(value), "init_args": {}}
    if is_dataclass(value) and not isinstance(value, type):
        return to_serializable(asdict(value))
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if isinstance(value := unwrap_factory(value), partial) and isinstance(value.func, type) and not value.args:
        return {"class_path": get_class_path(value.func), "init_args": to_serializable(value.keywords)}
    return {UNNAMED: getattr(value, "__name__", None) or " ".join(repr(value).split())}


def save_init_arguments(module: Any) -> dict[str, Any]:
    """Called by a base `__init__`. Saves the arguments as hyperparameters, and returns them as a config."""
    from lightning.pytorch.utilities.parsing import collect_init_args

    frame: Any = inspect.currentframe()
    calls = collect_init_args(frame.f_back, [], classes=type(module).__mro__[:-1])  # the outermost comes last
    provided = {name: to_serializable(value) for call in calls for name, value in call.items()}
    module.save_hyperparameters({name: value for name, value in provided.items() if name != "features" or value})
    return {"class_path": get_class_path(type(module)), "init_args": to_serializable(calls[-1])}


@cache
def _collect_defaults(*classes: type) -> dict[str, Any]:
    signatures = [inspect.signature(base.__init__) for cls in classes for base in reversed(cls.__mro__)]  # type: ignore[misc]
    parameters = (parameter for signature in signatures for parameter in list(signature.parameters.values())[1:])
    return {
        value.name: value.default for value in parameters if value.kind not in (value.VAR_KEYWORD, value.VAR_POSITIONAL)
    }


def list_parameters(*classes: type) -> list[str]:
    """The constructor arguments of these classes, and of their bases."""
    return list(_collect_defaults(*classes))


def get_default_arguments(*classes: type) -> dict[str, Any]:
    """The default values of the constructor arguments that have one."""
    defaults = _collect_defaults(*classes)
    return {
        name: to_serializable(default) for name, default in defaults.items() if default is not inspect.Parameter.empty
    }


def iterate_subclasses(base: Any) -> Iterator[type]:
    """Oldest first, so that a class that a notebook has defined again comes last."""
    for cls in base.__subclasses__():
        yield cls
        yield from iterate_subclasses(cls)


def as_hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    """In the form that a stock LightningCLI reads from its `--ckpt_path`."""
    arguments = {name: value for name, value in config.get("init_args", {}).items() if not is_unnamed(value)}
    return {"_class_path": config["class_path"], **arguments}


def is_unnamed(value: Any) -> bool:
    if isinstance(value, Mapping):
        return UNNAMED in value or any(map(is_unnamed, value.values()))
    return isinstance(value, list) and any(map(is_unnamed, value))
