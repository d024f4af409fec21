"""A search space: the options that `tune` varies, and their distributions."""

import json
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from lightning_fer.data.config import DataConfig
from lightning_fer.engine.config import Config, resolve_config
from lightning_fer.errors import UserError
from lightning_fer.training.fea import FeaModel
from lightning_fer.training.image import ImageModel
from lightning_fer.training.lstm import LstmModel
from lightning_fer.training.personal import PersonalModel
from lightning_fer.training.window import WindowModel
from lightning_fer.utils.config_files import CONFIGS, read_config

_BUILTIN_SPACES = CONFIGS / "spaces"
_DEFAULT_SPACES = {
    FeaModel: "mlp",
    LstmModel: "lstm",
    WindowModel: "sequence_plus",
    PersonalModel: "fea_plus",
    ImageModel: "image",
}
# Varying these options would score trials on different samples.
_FIXED_OPTIONS = {f"data.{name}" for name in asdict(DataConfig("")) if name != "features"} | {
    "trainer.limit_val_batches"
}
_FORMAT_HINT = "Give it a list of choices, or a range such as {low: 1.0e-4, high: 0.1, log: true}."


class SearchSpace:
    """Categorical choices are encoded as JSON, because Optuna accepts only primitive values."""

    def __init__(self, name: str | None, config: Config) -> None:
        name = name or _get_default_space(config)
        builtin_path = _BUILTIN_SPACES / f"{name}.yaml"
        path = builtin_path if not Path(name).expanduser().is_file() and builtin_path.is_file() else name
        self.values_by_option = dict(_iter_options(read_config(path)))
        self.distributions: dict[str, BaseDistribution] = {}
        for option, values in self.values_by_option.items():
            section = option.split(".")[:2]
            if section[0] not in ("model", "data", "trainer") or ".".join(section) in _FIXED_OPTIONS:
                raise UserError(f"{path}: {option} cannot be searched. Name options of the model or its training.")
            try:
                self.distributions[option] = _create_distribution(values)
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(f"{path}: {option} is {values}. {_FORMAT_HINT}") from error
        if not self.values_by_option:
            raise UserError(f"{path} names no option. Start from a copy of {_BUILTIN_SPACES / 'mlp.yaml'}.")
        try:
            self._check_values(config)
        except UserError as error:
            raise UserError(f"{path} is not valid for the config. {error}") from error

    def _check_values(self, config: Config) -> None:
        """Parse every choice, and each range's upper bound, before any trial runs."""
        choices = {
            option: values if isinstance(values, list) else [vars(self.distributions[option])["high"]]
            for option, values in self.values_by_option.items()
        }
        for index in range(max(map(len, choices.values()))):
            resolve_config(config, {option: values[index] for option, values in choices.items() if index < len(values)})

    def create_options(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a trial's sampled `parameters` to config options."""
        return {name: _decode_parameter(value) for name, value in parameters.items()}


def _decode_parameter(value: Any) -> Any:
    """Floats are rounded to three significant digits, which are easy to type and precise enough."""
    if isinstance(value, str):
        return json.loads(value)
    return value if isinstance(value, int) else float(f"{value:.3g}")


def _get_default_space(config: Config) -> str:
    model = pkgutil.resolve_name(config["model"]["class_path"])
    for model_class, name in _DEFAULT_SPACES.items():
        if issubclass(model, model_class):
            return name
    head = config["model"].get("init_args", {}).get("head")
    module, _, class_name = (head["class_path"] if isinstance(head, dict) else head or "").rpartition(".")
    if module.endswith("networks.product") or class_name == "Average":
        raise UserError(f"{class_name} has no settings to search. Tune its image or FEA model, or a trainable head.")
    if module in ("lightning_fer.networks.late", "lightning_fer.networks.intermediate"):
        return module.rpartition(".")[2]
    raise UserError(f"This model has no default space. Give --space a YAML file like {_BUILTIN_SPACES / 'mlp.yaml'}.")


def _iter_options(space: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each option's dotted name and values. `space` may use dotted keys, or nest them like a config."""
    for key, value in space.items():
        if isinstance(value, Mapping) and not value.keys() & {"low", "high"}:
            yield from _iter_options(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".removeprefix("--").replace(".init_args", ""), value


def _create_distribution(values: Any) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(list(dict.fromkeys(map(json.dumps, values))))
    if all(isinstance(values[bound], int) for bound in ("low", "high")):
        return IntDistribution(**values)
    bounds = {bound: float(values[bound]) for bound in ("low", "high")}  # YAML parses 1e-4 as a string
    return FloatDistribution(**values | bounds)
