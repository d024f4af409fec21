"""The tasks that train and score a plan's stages for each seed or fold."""

import copy
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_fer.data.config import DataConfig
from lightning_fer.data.inputs import has_image_input
from lightning_fer.engine.calibrate import evaluate_calibrated
from lightning_fer.engine.config import Config, instantiate
from lightning_fer.engine.evaluate import evaluate
from lightning_fer.engine.fit import compute_run_settings, train
from lightning_fer.engine.trainer import TRAINER_DEFAULTS, create_trainer, suppress_lightning_warnings
from lightning_fer.errors import UserError
from lightning_fer.experiments.baselines import run_baselines
from lightning_fer.experiments.plan import ExperimentConfig, Plan
from lightning_fer.experiments.preflight import check_stages
from lightning_fer.experiments.resources import Resource
from lightning_fer.experiments.scheduler import Scheduler, Task
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.directories import find_finished_run
from lightning_fer.training.loading import import_trusted
from lightning_fer.utils.console import suppress_output

# Below this, a step on one CPU core takes less time than launching its kernels on a GPU.
_MAX_PARAMETERS_ON_CPU = 100_000
# A full garbage collection is a large part of a small run's time, so such a run is left to the automatic one.
_MAX_UNCOLLECTED_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class RunVariant:
    """The seed and data split of one repetition of a plan: one seed, or one fold."""

    title: str
    directory: Path
    source: DataConfig
    seed: int
    subdirectory: Path = Path()  # `directory`, relative to the experiment's

    def get_directory(self, stage: ExperimentConfig) -> Path:
        return stage.output_directory / self.subdirectory if stage.output_directory else self.directory


class StageResult(NamedTuple):
    run_directory: Path
    prediction_directories: list[Path]  # two for a stage that is calibrated


class TaskGraph:
    """Checks a plan's stages, and collects their tasks in `tasks`, in the order of their priority."""

    def __init__(
        self, plan: Plan, first_variant: RunVariant, split: str, cache: Path | None, scheduler: Scheduler
    ) -> None:
        self.plan, self.split, self.cache, self.scheduler = plan, split, cache, scheduler
        self.workloads = check_stages([(stage, create_run_config(plan, stage, first_variant)) for stage in plan.stages])
        self.tasks: list[Task] = []
        self.stage_tasks: dict[tuple[str, RunVariant], Task] = {}  # by a stage's title or a baseline's name
        self._feature_tasks: dict[str, tuple[Task, list[tuple[Config, Path]]]] = {}

    def add_stages(
        self, stages: Sequence[ExperimentConfig], variants: Sequence[RunVariant], calibrate: int | None = None
    ) -> None:
        """Fusions and their parts come first, because they form the longest dependency chain."""
        part_names = {part.name for stage in self.plan.stages for part in stage.parts.values()}
        chained = [stage for stage in stages if stage.is_fusion or stage.name in part_names]
        for group in (chained, [stage for stage in stages if stage not in chained]):
            for variant in variants:
                for stage in group:
                    self._add_stage(stage, variant, calibrate if stage.can_calibrate else None)

    def add_baselines(self, variants: Sequence[RunVariant], thin: int) -> None:
        job_count = self.scheduler.resources.core_count
        for variant in variants:
            for name, grid in self.plan.grids.items():
                function = partial(_search_baseline, name, grid, variant, self.split, thin, job_count)
                task = Task(f"{name}{variant.title}", function, Resource.IDLE_CORES)
                self.stage_tasks[name, variant] = self._append_task(task)

    def select_resource(self, stage: ExperimentConfig) -> Resource:
        workload = self.workloads[stage.title]
        is_small = workload.trainable_parameter_count < _MAX_PARAMETERS_ON_CPU
        if workload.runs_backbone:
            return Resource.DEVICE
        if not self.scheduler.resources.gpus:
            return Resource.CORE if is_small else Resource.DEVICE
        trainer = stage.config["trainer"]
        allows_cpu = trainer["accelerator"] == "auto" and str(trainer["precision"]) in ("None", "32", "32-true")
        return Resource.CORE if trainer["accelerator"] == "cpu" or (is_small and allows_cpu) else Resource.SHARED_GPU

    def create_config(self, stage: ExperimentConfig, variant: RunVariant, resource: Resource) -> Config:
        """Return the config for a task on `resource`. The paths of a fusion's parts are inserted later."""
        model_options = {"cache": str(self.cache)} if stage.is_fusion and self.cache else {}
        config = create_run_config(self.plan, stage, variant, model_options)
        trainer, gpus = config["trainer"], self.scheduler.resources.gpus
        trainer["devices"] = 1 if trainer["accelerator"] == "cpu" else self.scheduler.trainer_devices
        if gpus and resource is Resource.CORE and trainer["accelerator"] != "cpu":
            trainer |= {"accelerator": "cpu", "devices": 1}
            if stage.is_fusion:
                device = f"cuda:{gpus[0]}" if self.scheduler.resources.is_serial else "cuda"
                config = _merge_model_options(config, {"feature_device": device})
        return config

    def _append_task(self, task: Task) -> Task:
        self.tasks.append(task)
        return task

    def _add_stage(self, stage: ExperimentConfig, variant: RunVariant, calibrate: int | None) -> None:
        resource = self.select_resource(stage)
        config = self.create_config(stage, variant, resource)
        dependencies = [self.stage_tasks[part.title, variant] for part in stage.parts.values()]
        if stage.is_fusion and not self.workloads[stage.title].runs_backbone:
            dependencies = [*dependencies, self._get_feature_task(stage, variant, dependencies)]
        directory = variant.get_directory(stage)
        function = partial(_train_and_score, config, directory, self.split, calibrate, list(stage.parts))
        task = Task(f"{stage.title}{variant.title}", function, resource, dependencies)
        self.stage_tasks[stage.title, variant] = self._append_task(task)

    def _get_feature_task(self, stage: ExperimentConfig, variant: RunVariant, part_tasks: list[Task]) -> Task:
        """Return the task that fills the feature cache on a device. Fusions with the same features share one."""
        config = self.create_config(stage, variant, Resource.DEVICE)
        model_options = config["model"]["init_args"]
        key = repr(
            (
                [task.title for task in part_tasks],
                [model_options[name] for name in ("image_ckpt", "draws", "cache", "feature_device")],
                config["data"] | {"init_args": config["data"]["init_args"] | {"batch_size": None}},
                config["trainer"]["accelerator"],
                self.workloads[stage.title].trainable_parameter_count > 0,
            )
        )
        if key not in self._feature_tasks:
            configs: list[tuple[Config, Path]] = []
            function = partial(_cache_features, configs, self.split, list(stage.parts))
            task = Task(f"features for {stage.title}{variant.title}", function, Resource.DEVICE, part_tasks)
            self._feature_tasks[key] = self._append_task(task), configs
        task, configs = self._feature_tasks[key]
        configs.append((config, variant.get_directory(stage)))
        return task


def create_run_config(
    plan: Plan, stage: ExperimentConfig, variant: RunVariant, model_options: dict[str, str] | None = None
) -> Config:
    config = copy.deepcopy(stage.config)
    config["data"]["init_args"] = copy.deepcopy(stage.get_data_options(variant.source))
    config |= {"seed_everything": variant.seed, "name": stage.name, "trust": plan.trusted_classes}
    return _merge_model_options(config, model_options or {})


def insert_part_checkpoints(config: Config, part_names: Sequence[str], results: Sequence[StageResult]) -> Config:
    """Set the checkpoint path of each part. The first items of `results` correspond to `part_names`."""
    paths = {f"{name}_ckpt": str(result.run_directory) for name, result in zip(part_names, results, strict=False)}
    return _merge_model_options(config, paths)


def _merge_model_options(config: Config, options: dict[str, str]) -> Config:
    """Return a copy of `config` with the model `options` that it does not set already."""
    current = config["model"].get("init_args", {})
    merged = current | {name: value for name, value in options.items() if not current.get(name)}
    return config | {"model": config["model"] | {"init_args": merged}}


def _instantiate_trusted(config: Config) -> tuple[Any, Any, dict[str, Any]]:
    suppress_lightning_warnings()
    import_trusted(config["trust"])
    return instantiate(config)


def _create_scoring_trainer(model: Any, options: dict[str, Any]) -> Any:
    """Drop the batch limits of the training Trainer, so that metrics cover the whole split."""
    device_options = {name: options[name] for name in ("accelerator", "devices", "enable_progress_bar")}
    return create_trainer(TRAINER_DEFAULTS | device_options, model, fitting=False)


def _train_and_score(
    config: Config, directory: Path, split: str, calibrate: int | None, part_names: list[str], *results: StageResult
) -> StageResult:
    config = insert_part_checkpoints(config, part_names, results)
    name = config["name"]
    stage = "test" if split == "test" else "validate"
    model, data, options = _instantiate_trusted(config)
    trainer = create_trainer(options, model, fitting=True)
    run = train(model, data, trainer, config, directory / name, skip_finished=True)
    if not run:
        raise UserError("Training did not finish within --trainer.max_time.")
    trainer = _create_scoring_trainer(model, options)
    checkpoint = Checkpoint.read(run)
    directories = [evaluate(model, data, trainer, checkpoint, stage, name, skip_finished=True)]
    if calibrate is not None:
        directories = evaluate_calibrated(model, data, checkpoint, stage, name, calibrate, run / f"{stage}-calibrated")
    is_large = has_image_input(data.inputs) or len(data.prepared.samples) > _MAX_UNCOLLECTED_ROWS
    del model, data, trainer
    if is_large:
        gc.collect()  # the Trainer and its data are in a reference cycle
    return StageResult(run, directories)


def _cache_features(
    configs: list[tuple[Config, Path]], split: str, part_names: list[str], *results: StageResult
) -> None:
    """Each config comes with its runs' directory. The training set's features are needed only for an unfinished run."""
    for fusion_config, directory in configs:
        config = insert_part_checkpoints(fusion_config, part_names, results)
        model, data, options = _instantiate_trusted(config)
        trainer = _create_scoring_trainer(model, options)
        with suppress_output():
            data.setup_for_model("fit", model.card)
        model.configure_model(data)
        if not find_finished_run(directory / config["name"], compute_run_settings(model, data, config)):
            model.cache_features(trainer, data)
            break
    with suppress_output():
        data.setup_for_model("test" if split == "test" else "validate", model.card)
    model.cache_features(trainer, data)


def _search_baseline(name: str, grid: dict, variant: RunVariant, split: str, thin: int, job_count: int) -> StageResult:
    directories = run_baselines({name: grid}, variant.source, variant.directory, split, thin, job_count)
    return StageResult(directories[0].parent, directories)
