"""A compact --help for `fit`, `validate`, `test` and `predict`. The parser's own takes 500 lines."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import docstring_parser

from lightning_fer.data.config import Columns, DataConfig
from lightning_fer.utils.hyperparameters import get_default_arguments

_LINE_WIDTH, _FLAG_WIDTH = 120, 34


class Option(NamedTuple):
    description: str
    default: Any = None
    type: Any = None


_TRAINER_OPTIONS = {
    "trainer.devices": Option("A count, a list of indices such as [2, 3], or auto for all GPUs.", 1),
    "trainer.accelerator": Option("cpu or gpu.", "auto"),
    "trainer.precision": Option("32, 16-mixed or bf16-mixed. By default 16-mixed for images on a GPU, and else 32."),
    "trainer.max_epochs": Option("The limit of epochs."),
    "trainer.max_time": Option("Stop after DD:HH:MM:SS, so that the same command can resume."),
    "trainer.logger": Option("A Lightning logger, such as TensorBoardLogger."),
    "trainer.callbacks": Option("Further Lightning callbacks."),
    "trainer.help": Option("List all of the Trainer's options."),
}


def format_help(
    title: str, classes: Mapping[str, list[type]], config: Mapping[str, Any], options: Mapping[str, Option]
) -> str:
    """`classes` are those of the sections model and data, and `config` has values that replace their defaults."""
    model_options = _describe_classes("model", classes["model"], config)
    data_options = _describe_classes("data", [DataConfig, *classes["data"]], config)
    data_options.pop("data.columns")
    trainer_values = {f"trainer.{name}": value for name, value in config.get("trainer", {}).items()}
    sections = {
        f"Model ({', '.join(cls.__name__ for cls in classes['model'])})": model_options,
        "Data": data_options | _describe_classes("data.columns", [Columns], {}),
        "Command": options,
        "Trainer": {
            name: option._replace(default=trainer_values.get(name, option.default))
            for name, option in _TRAINER_OPTIONS.items()
        },
    }
    lines = [title]
    for heading, section in sections.items():
        lines += ["", f"{heading}:", *(_format_option(name, option) for name, option in section.items())]
    return "\n".join(lines)


def _describe_classes(section: str, classes: list[type], config: Mapping[str, Any]) -> dict[str, Option]:
    """From the `Args` of their docstrings. A subclass's description comes before its base's."""
    options: dict[str, Option] = {}
    for cls in classes:
        defaults = get_default_arguments(cls) | config.get(section, {}).get("init_args", {})
        for base in cls.__mro__:
            is_library_class = base.__module__.startswith(("lightning.", "torch.", "builtins"))
            for parameter in () if is_library_class else docstring_parser.parse(base.__doc__ or "").params:
                option = Option(parameter.description or "", defaults.get(parameter.arg_name))
                options.setdefault(f"{section}.{parameter.arg_name}", option)
        for name in get_default_arguments(cls):
            options.setdefault(f"{section}.{name}", Option("", defaults[name]))
    return options


def _format_option(name: str, option: Option) -> str:
    text = " ".join(option.description.split())
    if option.default not in (None, []):
        text += f" Default: {option.default if isinstance(option.default, str) else json.dumps(option.default)}"
    flag = f"  --{name} ".ljust(_FLAG_WIDTH)
    return textwrap.fill(text.strip(), _LINE_WIDTH, initial_indent=flag, subsequent_indent=" " * _FLAG_WIDTH) or flag
