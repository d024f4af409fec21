"""The `tune` command."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lightning_fer.data.config import DataConfig
from lightning_fer.data.labeling import assign_splits, validate_samples
from lightning_fer.data.reading import read_samples
from lightning_fer.engine.config import Config, instantiate, resolve_config
from lightning_fer.engine.fit import compute_run_settings
from lightning_fer.engine.trainer import suppress_lightning_warnings
from lightning_fer.errors import UserError
from lightning_fer.experiments.crossval import create_folds
from lightning_fer.experiments.plan import ExperimentConfig, Plan
from lightning_fer.experiments.resources import Resource, Resources
from lightning_fer.experiments.scheduler import Scheduler, raise_for_failures
from lightning_fer.experiments.tasks import RunVariant, TaskGraph, create_run_config, insert_part_checkpoints
from lightning_fer.runs.directories import acquire_run_directory
from lightning_fer.runs.settings import Settings, flatten
from lightning_fer.utils.console import print_lines, suppress_output
from lightning_fer.utils.extras import require_extra
from lightning_fer.utils.files import validate_output_path
from lightning_fer.utils.output_directory import OutputDirectory


def tune(
    config: str,
    data: DataConfig,
    trials: int = 40,
    space: str | None = None,
    folds: int | Literal["loo"] | None = None,
    out: Path | None = None,
    model: dict[str, Any] | None = None,
    image: str = "image",
    fea: str = "mlp",
    seed: int | None = None,
    allow_leakage: bool = False,
    other_study: bool = False,
    trainer: dict[str, Any] | None = None,
    jobs: int = -1,
) -> None:
    """Search for the settings with the best validation accuracy. The test set is not read.

    Args:
        config: The config or YAML file of a network or a fusion.
        data: The data.
        trials: The total trial count. Repeat the command to resume the search, or with a higher count to extend it.
        space: A YAML file of the options to search. By default the built-in search space of the model class.
        folds: Score each trial over this many folds of the training and validation participants.
        out: The output directory. By default checkpoints/tune/<config>.
        model: Options of the model for all trials, as in --model.image_ckpt RUN.
        image: The config of the image model that is trained for a fusion, if no --model.image_ckpt is given.
        fea: The config of the FEA model that is trained for a fusion, if no --model.fea_ckpt is given.
        seed: Seeds the search and the training. By default the config's.
        allow_leakage: Allow validation on participants that a fine-tuned or fused model was previously trained on.
        other_study: Treat participant IDs that match training IDs as different participants.
        trainer: Trainer options for all trials. With --trainer.devices 4, they use four GPUs.
        jobs: CPU cores to use, or -1 for all. With 1, one model trains at a time, in this process.
    """
    require_extra("tune", "`tune`", "optuna")
    from lightning_fer.experiments.tuning.results import create_search_tasks, write_search_results
    from lightning_fer.experiments.tuning.search import MIN_CONCURRENT_TRIALS, HyperparameterSearch, repair_journal
    from lightning_fer.experiments.tuning.spaces import SearchSpace

    if trials < 1:
        raise UserError(f"--trials must be 1 or more, got {trials}.")
    suppress_lightning_warnings()
    scheduler = Scheduler(Resources.from_options(trainer or {}, jobs))
    name = Path(config).stem
    out = out or Path("checkpoints/tune", name)
    validate_output_path(out, data.root)
    OutputDirectory(out, "tune").check()
    plan = Plan.from_names([config], image, fea, "baselines", {}, trainer or {})
    if plan.grids or name not in [stage.name for stage in plan.stages]:
        raise UserError("`tune` takes the config of one network or fusion. For scikit-learn's models, use `baselines`.")
    stage = _apply_options(plan.stages[-1], model or {}, seed)
    plan.stages = [*stage.parts.values(), stage]
    plan.set_leakage_options(allow_leakage, other_study)
    search_space = SearchSpace(space, stage.config)
    base_variant = RunVariant("", out, data, stage.config["seed_everything"])
    variants = _create_variants(plan, base_variant, folds)
    graph = TaskGraph(plan, variants[0], "validation", None, scheduler)
    graph.add_stages(list(stage.parts.values()), variants)
    scheduler.run(graph.tasks)
    raise_for_failures(graph.tasks)
    resource = graph.select_resource(stage)
    has_gpus = bool(scheduler.resources.gpus)
    if stage.is_fusion and has_gpus and resource is Resource.CORE:  # a trial may need other image features
        resource = Resource.SHARED_GPU
    configs = [_create_fold_config(graph, stage, fold, resource) for fold in variants]

    settings, synthetic = _create_search_settings(configs, search_space.values_by_option)
    with acquire_run_directory(out / "search", settings) as run:
        window = max(MIN_CONCURRENT_TRIALS, scheduler.resources.device_count)
        search = HyperparameterSearch(run.directory / "journal.log", search_space, configs, window)
        repair_journal(search.journal)
        # Without a GPU, the first task of a fusion computes the image features on all cores.
        tasks = create_search_tasks(search, trials, resource if has_gpus else Resource.DEVICE, resource)
        scheduler.run(tasks)
        if tasks[0].has_succeeded and search.load_trials():
            checkpoint_paths = {} if len(configs) > 1 else _resolve_checkpoint_paths(configs[0])
            base_config = create_run_config(plan, stage, base_variant, checkpoint_paths)
            base_config["trainer"]["accelerator"] = configs[0]["trainer"]["accelerator"]  # so `fit` reproduces a trial
            write_search_results(search, base_config, out, synthetic)
        raise_for_failures(tasks)


def _apply_options(stage: ExperimentConfig, model: dict[str, Any], seed: int | None) -> ExperimentConfig:
    """Apply --model and --seed. A fusion's part whose checkpoint is provided is dropped, so it is not trained."""
    overrides = dict(flatten({"model": model})) | ({} if seed is None else {"seed_everything": seed})
    config = resolve_config(stage.config, overrides)
    options = config["model"].get("init_args", {})
    return ExperimentConfig(
        stage.name, config, {name: part for name, part in stage.parts.items() if not options[f"{name}_ckpt"]}
    )


def _create_variants(plan: Plan, base_variant: RunVariant, folds: int | str | None) -> list[RunVariant]:
    """Each fold's held-out participants are its validation set. Test participants are in no fold."""
    source = replace(base_variant.source, seal_test=True)
    if folds is None and not source.columns.fold:
        return [replace(base_variant, source=source)]
    if folds and source.columns.fold:
        raise UserError("--data.columns.fold defines the folds. Omit --folds.")
    samples = validate_samples(assign_splits(read_samples(source, plan.required_modalities), source))
    print_lines(*samples.notes)
    if (samples.table["participant"] == "").any():
        raise UserError("Folds need participant IDs, which the data lacks. Pass --data.pattern, or omit --folds.")
    splits = create_folds(samples, plan, folds or 5, source.split_seed)
    variants = []
    for number, split in enumerate(splits, 1):
        data = replace(source, split={"train": split["train"] + split["validation"], "validation": split["test"]})
        title = f", fold {number} of {len(splits)}"
        variants.append(RunVariant(title, base_variant.directory / f"fold_{number}", data, base_variant.seed))
    return variants


def _create_fold_config(graph: TaskGraph, stage: ExperimentConfig, fold: RunVariant, resource: Resource) -> Config:
    results = [graph.stage_tasks[part.name, fold].result for part in stage.parts.values()]
    return insert_part_checkpoints(graph.create_config(stage, fold, resource), list(stage.parts), results)


def _resolve_checkpoint_paths(config: Config) -> dict[str, str]:
    options = config["model"].get("init_args", {})
    return {name: str(Path(path).resolve()) for name, path in options.items() if name.endswith("_ckpt")}


def _create_search_settings(configs: list[Config], space: dict[str, Any]) -> tuple[Settings, bool]:
    """Return the settings that identify this search, and whether its data is synthetic."""
    fold_settings: list[Settings] = []
    for config in configs:
        model, data, _ = instantiate(config)
        with suppress_output() if fold_settings else nullcontext():
            data.setup_for_model("fit", model.card)
        model.configure_model(data)
        fold_settings.append(compute_run_settings(model, data, resolve_config(config)))
    settings = fold_settings[0]
    settings.values |= {f"the space of {name}": values for name, values in space.items()}
    settings.values["folds"] = [fold.values["data"] for fold in fold_settings]
    return settings, model.card.synthetic or data.prepared.samples.origin == "synthetic"
