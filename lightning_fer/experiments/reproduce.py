"""The `reproduce` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_fer.data.config import DataConfig
from lightning_fer.data.examples import Examples, select_split_examples
from lightning_fer.data.inputs import FEA, SEQUENCE
from lightning_fer.data.labeling import assign_splits, validate_samples
from lightning_fer.data.reading import read_samples
from lightning_fer.data.samples import Samples
from lightning_fer.data.splits import group_by_split
from lightning_fer.errors import UserError
from lightning_fer.experiments.baselines import EvaluationSplit, check_training_row_count
from lightning_fer.experiments.experiment import Experiment, list_seeds
from lightning_fer.experiments.plan import Plan
from lightning_fer.experiments.resources import Resources
from lightning_fer.experiments.scheduler import Scheduler, raise_for_failures
from lightning_fer.experiments.variants import plan_variants
from lightning_fer.reporting.report import write_experiment_report
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import validate_output_path
from lightning_fer.utils.output_directory import REPORT, OutputDirectory


def reproduce(
    data: DataConfig,
    out: Path = Path("checkpoints/reproduce"),
    stages: list[str] | str | None = None,
    image: str = "image",
    fea: str = "mlp",
    grids: str = "baselines",
    overrides: dict[str, Any] | None = None,
    split: EvaluationSplit = "test",
    seeds: int = 1,
    seed: int = 42,
    thin: int = 1,
    allow_leakage: bool = False,
    other_study: bool = False,
    trainer: dict[str, Any] | None = None,
    jobs: int = -1,
    variants: str | None = None,
) -> None:
    """Train and evaluate the models, and write a report. Finished runs are skipped, and unfinished ones resumed.

    Args:
        data: The data.
        out: The output directory for the runs and the report.
        stages: Configs, YAML files, baselines such as svm, or the groups baselines, networks (the paper's
            ten), beyond and sequences. By default all four, except stages whose inputs the data lacks.
        image: The config of the image model that is fused.
        fea: The config of the FEA model that is fused.
        grids: The config of the baselines.
        overrides: Options of `fit` by stage or pattern, as in {image: {model.epochs: [1, 1, 1, 1, 1, 1]}}.
        split: The split to evaluate. With validation, the test set's files are not read.
        seeds: Train each network this many times.
        seed: The first seed.
        thin: Use every n-th training and validation row in the baselines' grid search.
        allow_leakage: Allow evaluation on participants that a fine-tuned model's initial checkpoint was trained on.
        other_study: Treat participant IDs that match training IDs as different participants.
        trainer: Trainer options for all stages, as in --trainer.devices 4.
        jobs: CPU cores to use, or -1 for all. With 1, one model trains at a time, in this process.
        variants: A YAML file that maps display names to overrides, each of which runs beside the unchanged
            configs. Or one of camera_views, face_regions, gaze, augmentation and learning_curve.
    """
    seed_range = list_seeds(seed, seeds)
    validate_output_path(out, data.root)
    for kind in (REPORT, "ablation") if variants else (REPORT,):
        OutputDirectory(out, kind, split="test").check()
    scheduler = Scheduler(Resources.from_options(trainer or {}, jobs))
    names = [stages] if isinstance(stages, str) else stages or ["baselines", "networks", "beyond", "sequences"]
    plan = Plan.from_names(names, image, fea, grids, overrides or {}, trainer or {})
    source = replace(data, seal_test=data.seal_test or split == "validation")
    all_samples = read_samples(source, plan.required_modalities) if stages else read_samples(source)
    samples = validate_samples(assign_splits(all_samples, source))
    if not stages:
        _drop_stages_without_inputs(plan, samples)
    variant_plans = plan_variants(plan, variants, source, out)
    plan.set_leakage_options(allow_leakage, other_study)
    check_training_row_count(samples.select_splits("train").table["has_fea"].sum() if plan.grids else 0, thin)
    for inputs in plan.inputs:  # detect missing data before any stage trains
        for required_split in ("train", "validation", split):
            select_split_examples(samples, required_split, inputs, samples.classes, source)
    if not source.split and (all_samples.table["split"] == "").all():  # sample one split for all stages
        split_samples = assign_splits(all_samples, replace(source, seal_test=False))
        print_lines(*split_samples.notes)
        assignment = split_samples.table.groupby("participant")["split"].first().to_dict()
        source = replace(source, split=group_by_split(assignment))
    participant_count = source.train_participants or samples.select_splits("train").table["participant"].nunique()
    del all_samples, samples

    experiment = Experiment(plan, variant_plans, [source], seed_range, out)
    tasks = experiment.run(scheduler, split, thin)
    if sources := experiment.collect_predictions(participant_count, lambda directories, _: directories[0]):
        print_lines("")
        write_experiment_report(sources, out, jobs)
    raise_for_failures(tasks)


def _drop_stages_without_inputs(plan: Plan, samples: Samples) -> None:
    def has_inputs(inputs: tuple[str, ...]) -> bool:
        splits = set(Examples.from_samples(samples, inputs).drop_incomplete().table["split"].unique())
        # Some logs may lack a time column. Skip the sequence models then, so that single-frame models still train.
        return splits == set(samples.table["split"].unique()) if SEQUENCE.name in inputs else bool(splits)

    skipped = [stage.name for stage in plan.stages if not has_inputs(stage.inputs)]
    if not has_inputs((FEA.name,)):
        skipped = [*plan.grids, *skipped]
        plan.grids = {}
    plan.stages = [stage for stage in plan.stages if stage.name not in skipped]
    if not plan.stages:
        raise UserError("The data has neither FEAs nor images. Run `inspect` to list its contents.")
    if skipped:
        print_lines(f"Skipping stages whose inputs the data lacks: {', '.join(skipped)}.")
