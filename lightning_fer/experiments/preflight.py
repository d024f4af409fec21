"""Builds every stage's model before the first one trains, so that config errors are raised immediately."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_fer.data.modules import ExpressionData
from lightning_fer.engine.config import Config, instantiate
from lightning_fer.engine.trainer import build_trainer, suppress_lightning_warnings
from lightning_fer.errors import UserError
from lightning_fer.experiments.plan import ExperimentConfig
from lightning_fer.training import checks
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.fusion import FusionModel
from lightning_fer.training.image import ImageModel
from lightning_fer.training.loading import import_trusted
from lightning_fer.training.plateau import PlateauClassifier
from lightning_fer.utils.console import suppress_output


@dataclass(frozen=True)
class Workload:
    """What decides where a stage runs."""

    runs_backbone: bool  # in its own process, and not through the feature cache
    trainable_parameter_count: int


def check_stages(stage_configs: list[tuple[ExperimentConfig, Config]]) -> dict[str, Workload]:
    """A fusion must come after its parts. Building an image model also downloads its backbone's weights."""
    suppress_lightning_warnings()
    models: dict[str, Classifier] = {}
    prepared_data: dict[str, ExpressionData] = {}
    workloads = {}
    for stage, config in stage_configs:
        try:
            import_trusted(config["trust"])
            model, data, trainer_options = instantiate(config)
            parts = {name: models[part.title] for name, part in stage.parts.items()}
            _build_network(model, _prepare_data(stage, model, data, prepared_data), parts)
            _check_training(model, trainer_options)
        except UserError as error:
            raise UserError(f"{stage.title}: {error}") from error
        models[stage.title], workloads[stage.title] = model, _measure_workload(model, data)
    return workloads


def _prepare_data(
    stage: ExperimentConfig, model: Classifier, data: ExpressionData, prepared_data: dict[str, ExpressionData]
) -> ExpressionData:
    """Stages that read the same data in the same way share one check of it."""
    card = model.card
    key = repr((type(data), data.source, stage.inputs, card.classes, card.features, card.provenance.training_sets))
    if key not in prepared_data:
        with suppress_output():
            data.setup_for_model("fit", replace(card, inputs=list(stage.inputs)))
        prepared_data[key] = data
    return prepared_data[key]


def _build_network(model: Classifier, data: ExpressionData, untrained_parts: Mapping[str, Classifier]) -> None:
    if isinstance(model, FusionModel):
        model.parts = {**untrained_parts, **model.parts}
        model.update_card(classes=data.classes, features=model.parts["fea"].card.features)
        model.configure_model()  # which sets the inputs that the data is compared with
    model.configure_model(data)


def _check_training(model: Classifier, trainer_options: dict[str, Any]) -> None:
    if trainer_options["fast_dev_run"]:
        raise UserError("--trainer.fast_dev_run saves no model to score. Use it with `fit`.")
    if trainer_options["accelerator"] == "auto":
        trainer_options = trainer_options | {"accelerator": "cpu"}
    with warnings.catch_warnings(action="ignore"):  # they would be about the CPU
        model.trainer = build_trainer(trainer_options | {"devices": 1}, model, fitting=True)
    checks.check_monitor(model)
    if isinstance(model, PlateauClassifier | ImageModel) and (model.optimizer or model.lr_scheduler):
        try:
            optimizer = model.create_optimizer()
            if model.lr_scheduler:
                model.lr_scheduler(optimizer)
        except (TypeError, ValueError) as error:
            raise UserError(f"Check --model.optimizer and --model.lr_scheduler: {error}") from error


def _measure_workload(model: Classifier, data: ExpressionData) -> Workload:
    if isinstance(model, FusionModel):
        runs_backbone = not model.uses_feature_cache(data)
    else:
        runs_backbone = model.trains_backbone or "image" in model.inputs
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Workload(runs_backbone, sum(parameter.numel() for parameter in trainable))
