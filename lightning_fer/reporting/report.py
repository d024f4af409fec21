"""The `report` command, which `test`, `reproduce` and other commands also run as their last step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from lightning_fer.data.directories import list_directory
from lightning_fer.data.preparation import resolve_leakage
from lightning_fer.errors import DataError, UserError
from lightning_fer.evaluation.ablation import ABLATION_FILE, read_ablation_file, write_ablation_file
from lightning_fer.evaluation.predictions import (
    PREDICTIONS_FILE,
    PredictionColumns,
    Predictions,
    PredictionSource,
    read_predictions,
)
from lightning_fer.evaluation.results import Results
from lightning_fer.reporting import tables
from lightning_fer.reporting.ablation import build_ablation_table
from lightning_fer.reporting.page import ReportPage, format_report_summary
from lightning_fer.utils.console import print_lines, print_table
from lightning_fer.utils.files import create_unique_directory, read_json, write_json
from lightning_fer.utils.output_directory import REPORT, OutputDirectory, read_manifest
from lightning_fer.utils.process_pool import check_job_count

_FORMAT_VERSION = 2
MAX_FILES = 500


def report(
    files: list[Path],
    out: Path | None = None,
    names: list[str] | None = None,
    reference: str | None = None,
    pairs: list[tuple[str, str]] | None = None,
    columns: PredictionColumns = PredictionColumns(),  # noqa: B008
    allow_leakage: bool = False,
    other_study: bool = False,
    jobs: int = -1,
) -> None:
    """Make scores, tables, figures and one HTML page from predictions.

    Args:
        files: predictions.csv files, or directories to search for them.
        out: The output directory. By default a new one, `report` or `report-2` and so on.
        names: A name for each model, as in [ours, theirs]. The seeds of one model share a name.
        reference: The reference model for F1 differences. By default the FEA network, as in the paper.
        pairs: The models to compare, as in [[a, b], [a, c]]. By default, chosen by validation scores.
        columns: The names of another tool's columns.
        allow_leakage: Score the output of `predict` even for participants on whom the model was trained.
        other_study: Treat participant IDs that match training IDs as different participants.
        jobs: CPU cores that render the figures, or -1 for all.
    """
    check_job_count(jobs)
    all_sources = [source for entry in files for source in _resolve_files(entry.expanduser())]
    sources = list(
        {(source.path.resolve(), source.variant and source.variant.name): source for source in all_sources}.values()
    )
    paths = [source.path for source in sources]
    if len(paths) > MAX_FILES:
        raise UserError(f"A report accepts at most {MAX_FILES} files, got {len(paths):,}. Pass fewer files.")
    if (
        out
        and PREDICTIONS_FILE in read_manifest(out)
        and (out / PREDICTIONS_FILE).resolve() not in map(Path.resolve, paths)
    ):
        raise UserError(f"{out} contains other predictions than those of this report. Choose another --out.")
    models = [_read_source(source, columns) for source in sources]
    for metadata, path in ((model.metadata, model.path) for model in models if model.metadata.is_leakage_unchecked):
        if metadata.duplicates:
            raise DataError(metadata.duplicates)
        metadata.leaked, metadata.matching_ids = resolve_leakage(
            metadata.leaked, metadata.matching_ids, path, allow_leakage, other_study
        )
    results = Results.from_predictions(models, reference, pairs or (), names or ())
    _write_report(results, out or create_unique_directory(Path("report")), jobs, paths)


def write_report_for_directories(directories: Sequence[Path], out: Path, jobs: int = -1) -> None:
    models = [read_predictions(directory / PREDICTIONS_FILE) for directory in directories]
    _write_report(Results.from_predictions(models), out, jobs)


def write_experiment_report(sources: Sequence[PredictionSource], out: Path, jobs: int) -> None:
    """Also record the variants of `sources` in `out`, so that `report` finds them there."""
    if any(source.variant for source in sources) or ABLATION_FILE in read_manifest(out):
        write_ablation_file(out, sources)
    _write_report(Results.from_predictions(list(map(_read_source, sources))), out, jobs)


def _read_source(source: PredictionSource, columns: PredictionColumns | None = None) -> Predictions:
    predictions = read_predictions(source.path, columns)
    return replace(predictions, variant=source.variant, experiment_directory=source.experiment_directory)


def _resolve_files(path: Path) -> list[PredictionSource]:
    if not path.is_dir():
        return [PredictionSource(path)]
    if not (sources := _find_predictions(path)):
        raise UserError(f"{path} contains no {PREDICTIONS_FILE}. Run `test` first, or name the files.")
    test_sources = [
        source
        for source in sources
        if source.path.parent.name.startswith("test") or source.path.parts[-3:-2] == ("pooled",)
    ]
    return test_sources or sources


def _find_predictions(directory: Path) -> list[PredictionSource]:
    """Search `directory` recursively. For an ablation or a cross-validation, return what its latest report scored."""
    if (directory / PREDICTIONS_FILE).is_file():
        return [PredictionSource(directory / PREDICTIONS_FILE)]
    if (directory / ABLATION_FILE).is_file():
        return read_ablation_file(directory)
    if (directory / "folds.json").is_file() and (directory / "pooled").is_dir():
        return list(map(PredictionSource, _find_pooled_predictions(directory)))
    return [source for child in list_directory(directory) if child.is_dir() for source in _find_predictions(child)]


def _find_pooled_predictions(directory: Path) -> list[Path]:
    pooled = sorted(directory.glob(f"pooled/*/{PREDICTIONS_FILE}"))
    with suppress(UserError, KeyError, TypeError):
        latest = read_json(directory / "metrics.json")
        files = [file for file in pooled if file.parent.name in latest["models"]]
        for name, statistics in latest["seeds"].items():  # the first seed has no directory of its own
            files += [directory / f"seed_{seed}/pooled" / name / PREDICTIONS_FILE for seed in statistics["seeds"][1:]]
        return list(filter(Path.is_file, files)) or pooled
    return pooled


def _write_report(results: Results, out: Path, jobs: int, inputs: Sequence[Path] = ()) -> None:
    with OutputDirectory(out, REPORT, inputs).stage_files() as directory:
        page = ReportPage(results, directory)
        page.write(jobs)
        files = [path.relative_to(directory).as_posix() for path in page.files]
        write_json(directory / "metrics.json", {"format": _FORMAT_VERSION, **asdict(results), "files": files})
    pairs = tables.build_comparisons_table(results)
    pairs.columns, *pairs.rows = (row[:-5] for row in (pairs.columns, *pairs.rows))
    score_tables = [tables.build_seeds_table(results), tables.build_summary_table(results, brief=True)]
    if results.ablation:
        score_tables = [score_tables[1], build_ablation_table(results)]
    for table in score_tables:
        if table.rows:
            print_table(table.to_rich_table())
            print_lines(*filter(None, [table.caption]))
    if pairs.rows:
        print_table(pairs.to_rich_table())
    print_lines(" ".join(format_report_summary(results)[:3]), *results.notes, f"The report is in {out / 'report.html'}")
