"""Builds the model, the DataModule and the Trainer options from a config, with LightningCLI's parser."""

import difflib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import yaml
from jsonargparse import ArgumentError
from lightning import Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser

from lightning_fer.data.config import DataConfig
from lightning_fer.data.modules import ExpressionData
from lightning_fer.engine.trainer import TRAINER_DEFAULTS
from lightning_fer.errors import UserError
from lightning_fer.runs.settings import Settings, strip_runtime_options
from lightning_fer.training.classifier import Classifier
from lightning_fer.utils.config_files import merge_layers
from lightning_fer.utils.hyperparameters import (
    get_class_path,
    get_default_arguments,
    iterate_subclasses,
    list_parameters,
)

Config = dict[str, Any]  # seed_everything, model, data and trainer, as serializable values

_SYNONYMS = {"lr": "rates", "rates": "lr", "learning_rate": "lr"}  # the image model has `rates`, the others `lr`


def resolve_config(*layers: Mapping[str, Any]) -> Config:
    """Each layer overrides those before it, and may have dotted keys. Every default is filled in."""
    parser = _create_parser()
    try:
        parsed = parser.parse_object(merge_layers(layers))
    except ArgumentError as error:
        raise UserError(describe_unknown_option(layers) or str(error)) from error
    return dump_config(parser, parsed)


def describe_unknown_option(layers: Iterable[Mapping[str, Any]]) -> str | None:
    """A short message for a rejected config. The parser's message lists every type that it has tried."""
    config = merge_layers(layers)
    for section, base, extra_classes in (("model", Classifier, ()), ("data", ExpressionData, (DataConfig,))):
        options = config.get(section)
        if not isinstance(options, dict) or not (cls := _find_class(str(options.get("class_path")), base)):
            continue
        names = list_parameters(cls, *extra_classes)
        for name in options.get("init_args", {}):
            if name.rstrip("+") not in names:
                nearest = difflib.get_close_matches(_SYNONYMS.get(name, name), names, n=1, cutoff=0)[0]
                return f"{cls.__name__} has no option --{section}.{name}. The nearest is --{section}.{nearest}."
    return None


def _find_class(name: str, base: type) -> type | None:
    """By its path or, as the parser allows, by its name alone."""
    return next((cls for cls in iterate_subclasses(base) if name in (get_class_path(cls), cls.__name__)), None)


def dump_config(parser: Any, parsed: Any) -> Config:
    """jsonargparse names a class by its shortest path. Runs store the path of the defining module."""
    config = yaml.safe_load(parser.dump(parsed, skip_none=False, skip_validation=True))
    for section in filter(None, (config.get("model"), config.get("data"))):
        section["class_path"] = get_class_path(pkgutil.resolve_name(section["class_path"]))
    return config


def instantiate(config: Mapping[str, Any]) -> tuple[Classifier, ExpressionData, dict[str, Any]]:
    """`config` comes from `resolve_config`."""
    seed_everything(config["seed_everything"], verbose=False)
    parser = _create_parser()
    with unwrap_user_errors():
        instances = parser.instantiate_classes(parser.parse_object(dict(config), defaults=False))
    instances.data.permit_overlap(instances.allow_leakage, instances.other_study)
    return instances.model, instances.data, dict(instances.trainer)


@contextmanager
def unwrap_user_errors() -> Iterator[None]:
    """Re-raise a constructor's UserError, which jsonargparse wraps in a type validation error."""
    try:
        yield
    except ValueError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, UserError):
            cause = cause.__cause__ or cause.__context__
        raise cause or error from None


def get_settings(config: Config) -> Settings:
    defaults = {
        "model": _get_section_defaults(config["model"]),
        "data": _get_section_defaults(config["data"], DataConfig),
        "trainer": get_default_arguments(Trainer),
    }
    model_class = pkgutil.resolve_name(config["model"]["class_path"])
    return Settings.from_config(strip_runtime_options(config, model_class.runtime_options), defaults)


def _get_section_defaults(section: Config, *extra_classes: type) -> Config:
    defaults = get_default_arguments(pkgutil.resolve_name(section["class_path"]), *extra_classes)
    head = section.get("init_args", {}).get("head")
    return defaults | {"head": _get_section_defaults(head)} if isinstance(head, dict) else defaults


def add_trainer_arguments(parser: LightningArgumentParser) -> None:
    """Python caches Lightning's Union[int, float] in the first order seen, so 1 batch could parse as 100%."""
    limits = [f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")]
    parser.add_class_arguments(
        Trainer, "trainer", skip=set(limits), instantiate=False, fail_untyped=False, sub_configs=True
    )
    for name in limits:
        parser.add_argument(f"--trainer.{name}", type=int | float | None, help="Batch count, or a fraction like 0.5.")
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})


@cache
def _create_parser() -> LightningArgumentParser:
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_argument("--seed_everything", type=int, default=42)
    parser.add_argument("--name", type=str | None)
    parser.add_argument("--trust", type=list[str], default=[])
    for flag in ("--allow_leakage", "--other_study"):  # as a run's config.yaml has them
        parser.add_argument(flag, type=bool, default=False)
    add_trainer_arguments(parser)
    parser.add_lightning_class_args(Classifier, "model", subclass_mode=True)
    parser.add_lightning_class_args(ExpressionData, "data", subclass_mode=True)
    return parser
