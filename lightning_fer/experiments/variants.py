"""The variants of an ablation: reading --variants, and finding the stages that each variant changes."""

import json
import pkgutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from lightning_fer.data.config import DataConfig
from lightning_fer.data.inputs import FEA, INPUTS, has_image_input
from lightning_fer.engine.config import describe_unknown_option, resolve_config
from lightning_fer.errors import UserError
from lightning_fer.evaluation.ablation import BASE_NAME
from lightning_fer.evaluation.predictions import Variant
from lightning_fer.experiments.plan import ExperimentConfig, Plan
from lightning_fer.runs.settings import flatten
from lightning_fer.schema import VIEWS
from lightning_fer.utils.config_files import find_config, read_config, read_config_text
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import make_safe_file_names
from lightning_fer.utils.hyperparameters import list_parameters

_SECTIONS = ("model", "data", "trainer")
_SOURCE_OPTIONS = tuple(field.name for field in fields(DataConfig))
_IMAGE_OPTIONS = ("views", "crop", "images")
# They define the scored samples and their labels, which a paired comparison needs to be equal.
_FIXED_DATA_OPTIONS = ("root", "pattern", "events", "columns", "label_map", "split", "split_seed", "seal_test")
_EXAMPLE = "Lower face: {data.features: lower_face}"


@dataclass(frozen=True)
class VariantPlan:
    """The stages and baselines that differ from the base's. `variant` is None for the base itself."""

    variant: Variant | None
    directory: Path
    stages: list[ExperimentConfig]
    baseline_options: dict[str, Any] | None  # options of DataConfig. None if the baselines do not change


def plan_variants(plan: Plan, file: str | None, source: DataConfig, out: Path) -> list[VariantPlan]:
    """Return the base and each variant in `file`. Their new stages are appended to `plan.stages`."""
    base_stages = list(plan.stages)
    variant_plans = [VariantPlan(None, out, base_stages, {})]
    variants = read_variants(file) if file is not None else []
    directory_names = make_safe_file_names(variant.name for variant in variants)
    for variant in variants:
        directory = out / "variants" / directory_names[variant.name]
        try:
            variant_plans.append(_plan_variant(plan, base_stages, variant, source, directory))
        except UserError as error:
            raise UserError(f"{file}, variant '{variant.name}': {error}") from error
    return variant_plans


def read_variants(name: str) -> list[Variant]:
    """`name` is a YAML file, or a packaged one. The variants' names are read as text, also No or 0.10."""
    path = find_config(name, "variants")
    root = yaml.compose(read_config_text(path), yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise UserError(f"{path} has no variants. Write a line for each, as in `{_EXAMPLE}`.")
    variants: dict[str, Variant] = {}
    for key, node in root.value:
        location = f"{path}, line {key.start_mark.line + 1}"
        variant_name = " ".join(key.value.split()) if isinstance(key, yaml.ScalarNode) else ""
        if not (variant_name and variant_name.isprintable()):
            raise UserError(f"{location}: expected the name of a variant, as in `{_EXAMPLE}`.")
        if variant_name in variants or variant_name.lower() == BASE_NAME.lower():
            owner = "an earlier variant" if variant_name in variants else "the unchanged config, which always runs"
            raise UserError(f"{location}: '{variant_name}' is the name of {owner}. Rename or remove it.")
        overrides = json.loads(json.dumps(yaml.SafeLoader("").construct_document(node), default=str))  # as it is stored
        if not (isinstance(overrides, dict) and (options := dict(flatten(overrides)))):
            raise UserError(f"{location}: '{variant_name}' sets no option. Give it a mapping, as in `{_EXAMPLE}`.")
        variants[variant_name] = Variant(variant_name, {key.replace(".init_args", ""): options[key] for key in options})
    return list(variants.values())


def _plan_variant(
    plan: Plan, base_stages: list[ExperimentConfig], variant: Variant, source: DataConfig, directory: Path
) -> VariantPlan:
    overrides = [_Override.parse(key, value) for key, value in variant.overrides.items()]
    applied: set[str] = set()
    stages: dict[str, ExperimentConfig] = {}  # by name. Parts come before their fusions
    for base in base_stages:
        selected = _select_overrides(base, [override for override in overrides if override.matches(base.name)])
        applied |= {override.key for override in selected}
        options = {override.option: override.value for override in selected}
        stage = _apply_options(base, options, {part: stages[value.name] for part, value in base.parts.items()})
        if stage.get_data_options(source)["views"] != "both" and set(VIEWS) & set(stage.inputs):
            print_lines(f"Skipping {base.name} ({variant.name}), which needs both views.")
            continue
        stage = replace(stage, variant_name=variant.name, output_directory=directory)
        stages[base.name] = next((other for other in plan.stages if _is_same_run(other, stage, source)), stage)
        if stages[base.name] is stage:
            plan.stages.append(stage)
    baseline_overrides = [override for override in overrides if plan.grids and override.applies_to_baselines]
    applied |= {override.key for override in baseline_overrides}
    baseline_options = _resolve_source_options({override.option: override.value for override in baseline_overrides})
    stage_names = ", ".join([*plan.grids, *(stage.name for stage in base_stages)])
    for override in (override for override in overrides if override.key not in applied):
        messages = (describe_unknown_option([stage.config, {override.option: override.value}]) for stage in base_stages)
        remedy = next(filter(None, messages), "Remove it, or add a stage that it applies to.")
        raise UserError(f"{override.key} applies to none of the stages {stage_names}. {remedy}")
    changed_stages = [stage for stage in stages.values() if stage.variant_name]
    changes_baselines = replace(source, **baseline_options) != source
    if not (changed_stages or changes_baselines):
        raise UserError(f"It changes none of the stages {stage_names}, which run unchanged anyway. Remove it.")
    return VariantPlan(variant, directory, changed_stages, baseline_options if changes_baselines else None)


@dataclass(frozen=True)
class _Override:
    key: str  # as written
    pattern: str  # of stage names
    option: str  # as in data.features
    value: Any

    @classmethod
    def parse(cls, key: str, value: Any) -> "_Override":
        first, _, rest = key.partition(".")
        pattern, option = ("*", key) if first in _SECTIONS else (first, rest)
        if option.partition(".")[0] not in _SECTIONS:
            raise UserError(f"{key} is not an option of model, data or trainer. Write it as in `{_EXAMPLE}`.")
        override = cls(key, pattern, option if "." in option else f"{option}.class_path", value)
        if override.section == "data" and override.parameter in _FIXED_DATA_OPTIONS:
            raise UserError(
                f"{key} would change the scored samples, which must be the base's. "
                "Give it on the command line, with another --out."
            )
        return override

    @property
    def section(self) -> str:
        return self.option.split(".")[0]

    @property
    def parameter(self) -> str:
        return self.option.split(".")[1]

    @property
    def applies_to_baselines(self) -> bool:
        is_source_option = self.section == "data" and self.parameter in _SOURCE_OPTIONS
        return self.pattern == "*" and is_source_option and self.parameter not in _IMAGE_OPTIONS

    def matches(self, stage_name: str) -> bool:
        return fnmatch(stage_name, self.pattern)


def _select_overrides(stage: ExperimentConfig, overrides: list[_Override]) -> list[_Override]:
    """Return the overrides that the classes of `stage` take, and that concern its inputs."""
    class_paths = {override.option: override.value for override in overrides if override.parameter == "class_path"}
    config = resolve_config(*stage.layers, class_paths) if class_paths else stage.config
    parameters = {
        "model": set(list_parameters(pkgutil.resolve_name(config["model"]["class_path"]))),
        "data": set(list_parameters(pkgutil.resolve_name(config["data"]["class_path"]), DataConfig)),
    }
    if not has_image_input(stage.inputs):
        parameters["data"] -= set(_IMAGE_OPTIONS)
    if all(INPUTS[name].part != FEA.part for name in stage.inputs):
        parameters["data"].remove("features")
    return [
        override
        for override in overrides
        if override.section == "trainer" or override.parameter in ("class_path", *parameters[override.section])
    ]


def _apply_options(
    stage: ExperimentConfig, options: dict[str, Any], parts: Mapping[str, ExperimentConfig]
) -> ExperimentConfig:
    config = resolve_config(*stage.layers, options) if options else stage.config
    return replace(stage, config=config, parts=parts, source_overrides=_select_source_options(config, options))


def _resolve_source_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validate and parse `options`, as a network's config would."""
    if not options:
        return {}
    return _select_source_options(resolve_config(read_config("mlp"), {"data.root": ""}, options), options)


def _select_source_options(config: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return {name: config["data"]["init_args"][name] for name in _SOURCE_OPTIONS if f"data.{name}" in options}


def _is_same_run(first: ExperimentConfig, second: ExperimentConfig, source: DataConfig) -> bool:
    def describe_run(stage: ExperimentConfig) -> tuple:
        options = stage.get_data_options(source)
        options |= asdict(DataConfig(**{name: options[name] for name in _SOURCE_OPTIONS}))  # in canonical form
        config = stage.config | {"data": (stage.config["data"]["class_path"], options)}
        return stage.name, config, [part.title for part in stage.parts.values()]

    return describe_run(first) == describe_run(second)
