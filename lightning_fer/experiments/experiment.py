"""Runs a plan for each variant, seed and fold. `reproduce` and `crossval` differ in their folds."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lightning_fer.data.config import DataConfig
from lightning_fer.data.modules import FeaData
from lightning_fer.errors import UserError
from lightning_fer.evaluation.predictions import PREDICTIONS_FILE, PredictionSource
from lightning_fer.experiments.plan import Plan
from lightning_fer.experiments.scheduler import Scheduler, Task
from lightning_fer.experiments.tasks import RunVariant, TaskGraph
from lightning_fer.experiments.variants import VariantPlan
from lightning_fer.utils.console import suppress_output

# Takes one model's prediction directory of each fold, and the directory of its variant and seed. Returns the
# directory to report.
FoldMerger = Callable[[list[Path], Path], Path]


def list_seeds(seed: int, seed_count: int) -> range:
    if seed_count < 1:
        raise UserError(f"--seeds must be 1 or more, got {seed_count}.")
    if seed < 0:
        raise UserError(f"--seed must be 0 or more, got {seed}.")
    return range(seed, seed + seed_count)


@dataclass
class Experiment:
    plan: Plan  # with the stages of all variants
    variant_plans: list[VariantPlan]
    folds: Sequence[DataConfig]  # a single one has no directory of its own
    seeds: range
    out: Path

    def __post_init__(self) -> None:
        self._runs = {seed: self._create_runs(seed) for seed in self.seeds}
        self._scored: list[tuple[VariantPlan, int, list[Task]]] = []  # a model's variant, seed and task in each fold

    def run(self, scheduler: Scheduler, split: str, thin: int, calibrate: int | None = None) -> list[Task]:
        """Check every stage and baseline, and then train and score them."""
        runs = [run for seed_runs in self._runs.values() for run in seed_runs]
        graph = TaskGraph(self.plan, runs[0], split, self.out / "cache", scheduler)
        graph.add_stages(self.plan.stages, runs, calibrate)
        for variant_plan in self.variant_plans:
            baseline_runs = self._create_baseline_runs(variant_plan)
            graph.add_baselines(baseline_runs, thin)
            for name in self.plan.grids if baseline_runs else ():
                tasks = [graph.stage_tasks[name, run] for run in baseline_runs]
                self._scored.append((variant_plan, self.seeds[0], tasks))
            for stage in variant_plan.stages:
                for seed, seed_runs in self._runs.items():
                    self._scored.append(
                        (variant_plan, seed, [graph.stage_tasks[stage.title, run] for run in seed_runs])
                    )
        scheduler.run(graph.tasks)
        return graph.tasks

    def collect_predictions(self, participant_count: float, merge_folds: FoldMerger) -> list[PredictionSource]:
        """`participant_count` is that of the base's training set. A run with a failed fold is left out."""
        sources = []
        for variant_plan, seed, tasks in self._scored:
            variant = variant_plan.variant and replace(variant_plan.variant, base_participants=participant_count)
            if all(task.has_succeeded for task in tasks):
                for directories in zip(*(task.result.prediction_directories for task in tasks), strict=True):
                    merged = merge_folds(list(directories), variant_plan.directory / self._get_seed_directory(seed))
                    sources.append(PredictionSource(merged / PREDICTIONS_FILE, variant, self.out))
        return sources

    def _get_seed_directory(self, seed: int) -> Path:
        return Path() if seed == self.seeds[0] else Path(f"seed_{seed}")

    def _create_runs(self, seed: int) -> list[RunVariant]:
        runs = []
        for number, source in enumerate(self.folds, 1):
            title = f", seed {seed}" * (len(self.seeds) > 1)
            subdirectory = self._get_seed_directory(seed)
            if len(self.folds) > 1:
                title += f", fold {number} of {len(self.folds)}"
                subdirectory /= f"fold_{number}"
            runs.append(RunVariant(title, self.out / subdirectory, source, seed, subdirectory))
        return runs

    def _create_baseline_runs(self, variant_plan: VariantPlan) -> list[RunVariant]:
        """The baselines run once in each fold, and not for each seed."""
        if variant_plan.baseline_options is None or not self.plan.grids:
            return []
        variant_title = f" ({variant_plan.variant.name})" if variant_plan.variant else ""
        runs = [
            replace(
                run,
                title=variant_title + run.title.removeprefix(f", seed {run.seed}"),
                directory=variant_plan.directory / run.subdirectory,
                source=replace(run.source, **variant_plan.baseline_options),
            )
            for run in self._runs[self.seeds[0]]
        ]
        if variant_plan.variant:
            try:
                with suppress_output():
                    FeaData(**asdict(runs[0].source)).setup("fit")
            except UserError as error:
                raise UserError(f"baselines{variant_title}: {error}") from error
        return runs
