"""The plan of an experiment: the configs to train, each with its overrides applied."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lightning_fer.data.config import DataConfig
from lightning_fer.data.inputs import FEA, IMAGE, INPUTS, get_modalities, resolve_input_names
from lightning_fer.engine.config import Config, resolve_config
from lightning_fer.errors import UserError
from lightning_fer.experiments.baselines import Grids, read_grids
from lightning_fer.experiments.grid_search import ESTIMATORS
from lightning_fer.runs.settings import flatten
from lightning_fer.training.loading import find_class_paths
from lightning_fer.training.personal import PersonalModel
from lightning_fer.utils.config_files import merge_layers, read_config

_PAPER_FUSIONS = (
    *(f"late_{head}" for head in ("average", "weighted", "concat", "bilinear", "cross_attention")),
    *(f"intermediate_{head}" for head in ("concat", "bilinear", "cross_attention")),
)

_LSTM = "lstm"
# The name of a stage that fuses a sequence model → its config, and that model's.
_SEQUENCE_FUSIONS = {
    "late_product_lstm": ("late_product", _LSTM),
    "late_all_views_lstm": ("late_all_views", _LSTM),
    "fusion_plus_sequence": ("fusion_plus", "sequence_plus"),
}
_PLUS_PARTS = {"image": "image_large", "mlp": "fea_plus"}  # what fusion_plus takes in place of the paper's models


@dataclass(frozen=True)
class ExperimentConfig:
    name: str
    config: Config  # fully resolved, except for the data root and the seed
    parts: Mapping[str, "ExperimentConfig"] = field(default_factory=dict)  # of a fusion: "image" and "fea" → stage
    layers: Sequence[Mapping[str, Any]] = ()  # what `config` was resolved from
    # These are set for a stage that a variant of an ablation changes.
    variant_name: str = ""
    output_directory: Path | None = None  # replaces the experiment's
    source_overrides: Mapping[str, Any] = field(default_factory=dict)  # options of DataConfig

    @property
    def title(self) -> str:
        """Unique in a plan."""
        return f"{self.name} ({self.variant_name})" if self.variant_name else self.name

    def get_data_options(self, source: DataConfig) -> dict[str, Any]:
        """The stage's data options take precedence over the command's `source`, except root and split."""
        options, defaults = self.config["data"]["init_args"], asdict(DataConfig(""))
        inherited = {name: value for name, value in asdict(source).items() if options[name] == defaults[name]}
        fixed = {"root": source.root} | ({"split": source.split} if source.split else {})
        return options | inherited | dict(self.source_overrides) | fixed

    @property
    def inputs(self) -> tuple[str, ...]:
        model, data = (pkgutil.resolve_name(self.config[key]["class_path"]) for key in ("model", "data"))
        return resolve_input_names(
            data.inputs, [name for member in (model, *self.parts.values()) for name in member.inputs]
        )

    @property
    def can_calibrate(self) -> bool:
        return issubclass(pkgutil.resolve_name(self.config["model"]["class_path"]), PersonalModel)

    @property
    def is_fusion(self) -> bool:
        return len(self.inputs) > 1


@dataclass
class Plan:
    grids: Grids
    stages: list[ExperimentConfig]
    trainer: dict[str, Any]  # Trainer options for all stages

    @property
    def inputs(self) -> list[tuple[str, ...]]:
        """Each combination of inputs that a model takes."""
        return sorted({stage.inputs for stage in self.stages} | ({(FEA.name,)} if self.grids else set()))

    @property
    def required_modalities(self) -> set[str]:
        return get_modalities([name for inputs in self.inputs for name in inputs])

    @property
    def trusted_classes(self) -> list[str]:
        """The class paths in the configs, which their checkpoints are therefore allowed to import."""
        return sorted({name for stage in self.stages for name in find_class_paths(stage.config)})

    def set_leakage_options(self, allow_leakage: bool, other_study: bool) -> None:
        for options in (stage.config["data"]["init_args"] for stage in self.stages):
            options["allow_leakage"] |= allow_leakage
            options["other_study"] |= other_study

    @classmethod
    def from_names(
        cls,
        names: Sequence[str],
        image: str,
        fea: str,
        grids: str,
        overrides: Mapping[str, Any],
        trainer: dict[str, Any],
    ) -> "Plan":
        """Resolve every config, so that an invalid option raises before any stage trains."""
        groups = {
            "baselines": list(read_grids(grids)) if "baselines" in names else [],
            "networks": [fea, image, *_PAPER_FUSIONS],
            "beyond": ["fea_plus", "image_plus", "image_large", "late_product", "late_all_views", "fusion_plus"],
            "sequences": [_LSTM, "sequence_plus", *_SEQUENCE_FUSIONS],
        }
        configs = list(dict.fromkeys(config for name in names for config in groups.get(name, [name])))
        baseline_names = [name for name in configs if name in ESTIMATORS]
        options = dict(flatten(overrides))
        # An overlay without a `base` applies to the config that its flag replaces, or else to the one listed before it.
        default_bases = _find_preceding_configs(names, [*groups, *ESTIMATORS]) | {image: "image", fea: "mlp"}

        def create_stage(config: str) -> ExperimentConfig:
            return _create_stage(config, default_bases.get(config), trainer, options)

        stages = {config: create_stage(config) for config in configs if config not in baseline_names}
        plan = cls(read_grids(grids, baseline_names) if baseline_names else {}, [], trainer)
        for config in [config for config in stages if stages[config].is_fusion]:
            fusion, fea_part = _SEQUENCE_FUSIONS.get(config, (config, fea))
            replacements = _PLUS_PARTS if Path(fusion).stem == "fusion_plus" else {}
            part_configs = {FEA.part: replacements.get(fea_part, fea_part), IMAGE.part: replacements.get(image, image)}
            built = {name: stages.get(name) or create_stage(name) for name in part_configs.values()}
            parts = {part: built[name] for part, name in part_configs.items()}
            if any([INPUTS[name].part for name in stage.inputs] != [part] for part, stage in parts.items()):
                raise UserError("--image must be the config of an image model, and --fea that of an FEA model.")
            stages |= built | {config: replace(stages[config], parts=parts)}
        plan.stages = sorted(stages.values(), key=lambda stage: stage.is_fusion)
        stage_names = [stage.name for stage in plan.stages]
        if not configs:
            raise UserError("No stage is selected. Name at least one config.")
        if len(set(stage_names)) < len(stage_names):
            raise UserError(f"The stages need different file names, got {', '.join(stages)}.")
        for pattern in {key.partition(".")[0] for key in options}:
            if not any(fnmatch(name, pattern) for name in stage_names):
                raise UserError(f"--overrides '{pattern}' matches none of these stages: {', '.join(stage_names)}.")
        return plan


def _read_stage_config(config: str) -> dict[str, Any]:
    return read_config(_SEQUENCE_FUSIONS[config][0] if config in _SEQUENCE_FUSIONS else config)


def _is_complete(config: Mapping[str, Any]) -> bool:
    """Whether it names the classes of the model and of the data."""
    sections = map(merge_layers([config]).get, ("model", "data"))
    return all(
        isinstance(section, str) or (isinstance(section, dict) and "class_path" in section) for section in sections
    )


def _find_preceding_configs(names: Sequence[str], non_configs: Sequence[str]) -> dict[str, str | None]:
    """Map each overlay in `names` to the last complete config before it, or to None after a group or baseline."""
    preceding: dict[str, str | None] = {}
    latest = None
    for name in names:
        if name in non_configs:
            latest = None
        elif _is_complete(_read_stage_config(name)):
            latest = name
        else:
            preceding[name] = latest
    return preceding


def _create_stage(
    config: str, default_base: str | None, trainer: dict[str, Any], options: Mapping[str, Any]
) -> ExperimentConfig:
    name = Path(config).stem
    layers = [_read_stage_config(config)]
    if not _is_complete(layers[0]):
        if default_base is None:
            raise UserError(
                f"{config} does not name the classes of both the model and the data. "
                "If it overlays another config, add a line such as `base: mlp`."
            )
        layers.insert(0, _read_stage_config(default_base))
    matching = {key.partition(".")[2]: options[key] for key in options if fnmatch(name, key.partition(".")[0])}
    trainer_options = {f"trainer.{key}": value for key, value in trainer.items()}
    layers += [{"data.root": ""} | trainer_options, matching]
    try:
        return ExperimentConfig(name, resolve_config(*layers), layers=layers)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
