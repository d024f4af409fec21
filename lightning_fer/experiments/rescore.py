"""The `rescore` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_fer.data.config import DataConfig
from lightning_fer.data.examples import Examples
from lightning_fer.data.labeling import assign_splits, validate_samples
from lightning_fer.data.reading import read_samples
from lightning_fer.engine.config import Config, instantiate, resolve_config
from lightning_fer.engine.evaluate import evaluate
from lightning_fer.engine.import_model import import_model
from lightning_fer.engine.trainer import create_trainer, suppress_lightning_warnings
from lightning_fer.errors import UserError
from lightning_fer.experiments.baselines import EvaluationSplit
from lightning_fer.experiments.plan import ExperimentConfig, Plan
from lightning_fer.experiments.resources import Resource, Resources
from lightning_fer.experiments.scheduler import Scheduler, Task, raise_for_failures
from lightning_fer.experiments.tasks import RunVariant, StageResult, TaskGraph
from lightning_fer.keras_import.catalog import PUBLISHED_MODELS
from lightning_fer.reporting.report import write_report_for_directories
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.training.loading import sanitize_config
from lightning_fer.utils.config_files import read_config
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import validate_output_path
from lightning_fer.utils.output_directory import REPORT, OutputDirectory

_FUSION_CONFIGS = ("late_product", "late_all_views")
_SEED = 42  # no result depends on it: the models are frozen, and the fit of a product is deterministic


def rescore(
    data: DataConfig,
    out: Path = Path("checkpoints/rescore"),
    runs: list[str] | str | None = None,
    split: EvaluationSplit = "test",
    trainer: dict[str, Any] | None = None,
    jobs: int = -1,
) -> None:
    """Score the authors' models, fit the product fusions on their best image model and LSTM, and write a report.

    Args:
        data: The data.
        out: The output directory for the predictions, the fusions and the report.
        runs: Runs that `import` has written. By default checkpoints/authors_*, with missing ones downloaded.
        split: The split to evaluate. With validation, the test set's files are not read.
        trainer: Trainer options for all models, as in --trainer.devices 4.
        jobs: CPU cores to use, or -1 for all. With 1, one model runs at a time, in this process.
    """
    validate_output_path(out, data.root)
    OutputDirectory(out, REPORT).check()
    trainer = trainer or {}
    scheduler = Scheduler(Resources.from_options(trainer, jobs))
    source = replace(data, seal_test=data.seal_test or split == "validation")
    samples = validate_samples(assign_splits(read_samples(source), source)).select_splits(split)
    checkpoints = _read_checkpoints([runs] if isinstance(runs, str) else runs or _import_published_models())
    options = {"data.root": ""} | {f"trainer.{name}": value for name, value in trainer.items()}
    stages = []
    for name, checkpoint in checkpoints.items():
        stage = ExperimentConfig(name, resolve_config(sanitize_config(checkpoint, (), training=False), options))
        if len(Examples.from_samples(samples, stage.inputs).drop_incomplete()):
            stages.append(stage)
        else:
            print_lines(f"Skipping {name}, whose inputs the {split} set lacks.")
    if not stages:
        raise UserError(f"{source.root} has no {split} samples for these models. Run `inspect` to list its contents.")
    del samples

    parts = _select_fusion_parts(stages, checkpoints)
    fusions = [
        ExperimentConfig(f"{config}_authors", resolve_config(read_config(config), options), parts)
        for config in (_FUSION_CONFIGS if parts else ())
    ]
    variant = RunVariant("", out, source, _SEED)
    graph = TaskGraph(Plan({}, [*parts.values(), *fusions], trainer), variant, split, out / "cache", scheduler)
    for stage in stages:  # each replaces the task that would train the stage, and the fusions depend on it
        resource = Resource.DEVICE if "image" in stage.inputs else Resource.CORE
        config = graph.create_config(stage, variant, resource)
        task = Task(stage.name, partial(_score_run, config, checkpoints[stage.name].path, split, out), resource)
        graph.tasks.append(task)
        graph.stage_tasks[stage.name, variant] = task
    graph.add_stages(fusions, [variant])
    scheduler.run(graph.tasks)

    tasks = graph.stage_tasks.values()
    if directories := [task.result.prediction_directories[0] for task in tasks if task.has_succeeded]:
        print_lines("")
        write_report_for_directories(directories, out, jobs)
    raise_for_failures(graph.tasks)


def _import_published_models() -> list[str]:
    """A model that cannot be downloaded is reported, and does not prevent scoring the others."""
    runs = []
    for name in PUBLISHED_MODELS:
        try:
            runs.append(str(import_model(name)))
        except UserError as error:
            print_lines(f"Skipping {name}. {error}")
    if not runs:
        raise UserError("No model could be imported. Import the files with the commands above, or pass --runs.")
    return runs


def _read_checkpoints(runs: list[str]) -> dict[str, Checkpoint]:
    checkpoints: dict[str, Checkpoint] = {}
    for run in runs:
        checkpoint = Checkpoint.read(run)
        name = checkpoint.card.name
        if not checkpoint.card.provenance.source:
            raise UserError(f"--runs: {run} was not written by `import`. Score it with `test`.")
        if name in checkpoints:
            raise UserError(f"--runs: {checkpoints[name].path} and {checkpoint.path} are both {name}. Give one.")
        checkpoints[name] = checkpoint
    return checkpoints


def _select_fusion_parts(
    stages: list[ExperimentConfig], checkpoints: dict[str, Checkpoint]
) -> dict[str, ExperimentConfig]:
    """The LSTM, and the image model with the highest published accuracy. Empty if either is missing."""

    def get_published_accuracy(stage: ExperimentConfig) -> float:
        published = PUBLISHED_MODELS.get(checkpoints[stage.name].card.provenance.source.get("model", ""))
        return published.accuracy if published else 0

    image = max((stage for stage in stages if stage.inputs == ("image",)), key=get_published_accuracy, default=None)
    lstm = next((stage for stage in stages if stage.inputs == ("sequence",)), None)
    if not (image and lstm):
        print_lines("Skipping the product fusions, which need an image model and the LSTM.")
        return {}
    print_lines(f"The product fusions combine {image.name} and {lstm.name}.")
    return {"fea": lstm, "image": image}


def _score_run(config: Config, checkpoint_path: Path, split: str, out: Path) -> StageResult:
    suppress_lightning_warnings()
    model, data, options = instantiate(config)
    trainer = create_trainer(options, model, fitting=False)
    name, stage = config["name"], "test" if split == "test" else "validate"
    checkpoint = Checkpoint.read(checkpoint_path)
    directory = evaluate(model, data, trainer, checkpoint, stage, name, out / name / split, skip_finished=True)
    return StageResult(checkpoint_path, [directory])
