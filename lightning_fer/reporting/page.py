"""The layout of report.html: its sections, file names and summary."""

from pathlib import Path

from lightning_fer.evaluation.intervals import MIN_CI_PARTICIPANTS
from lightning_fer.evaluation.results import Entry, Results
from lightning_fer.reporting import ablation, figures, style, tables
from lightning_fer.reporting.captions import SPLIT_NAMES, get_sample_unit
from lightning_fer.reporting.document import Block, Document, write_page
from lightning_fer.reporting.tables import format_percent
from lightning_fer.utils.files import make_safe_file_names

_FOOTER = "This directory also has the tables as CSV, Markdown and LaTeX, the figures as PDF and PNG, and metrics.json."


class ReportPage(Document):
    def __init__(self, results: Results, directory: Path) -> None:
        super().__init__(directory, results.synthetic)
        self.results = results

    def write(self, jobs: int) -> None:
        results = self.results
        classes = [name for model in results.models.values() for name in model["classes"]]
        texts = [*results.models, *classes]
        with style.apply_figure_style(texts):
            sections = self._build_sections()
        self.save_figures(texts, jobs)
        path = self.directory / "report.html"
        write_page(
            path, format_report_summary(results), results.notes, sections, selected=results.selected, footer=_FOOTER
        )

    def _build_sections(self) -> dict[str, list[Block]]:
        results, add_table, add_figure = self.results, self.add_table, self.add_figure
        stems = make_safe_file_names(results.models)
        return {
            "Ablation": [
                add_table("ablation", ablation.build_ablation_table(results)),
                add_figure("ablation", ablation.plot_differences(results), "The table's differences and intervals."),
                add_figure(
                    "learning_curve",
                    ablation.plot_learning_curve(results),
                    "Accuracy by the number of training participants."
                    + " Bars are one standard deviation over seeds." * bool(results.seeds),
                ),
            ],
            "Results": [
                add_table("seeds", tables.build_seeds_table(results)),
                add_table("summary", tables.build_summary_table(results)),
                add_figure("accuracy", figures.plot_accuracy(results), "Accuracy of each model, with its intervals."),
                add_table("missing_inputs", tables.build_missing_inputs_table(results)),
                add_table("custom_metrics", tables.build_custom_metrics_table(results)),
            ],
            "Models": [self._build_model_block(name, stems[name]) for name in results.models],
            "Comparisons": [
                add_table("comparisons", tables.build_comparisons_table(results)),
                *(self._build_agreement_block(pair, stems) for pair in results.comparisons),
            ],
            "Participants": [
                *(add_table(f"gain_{stems[name]}", tables.build_gains_table(results, name)) for name in results.models),
                add_figure("participants", figures.plot_participants(results), "Accuracy for each participant."),
                add_table("participants", tables.build_participants_table(results)),
            ],
            "Views and confidence calibration" if results.has_views else "Confidence calibration": [
                add_table(
                    "views_and_calibration" if results.has_views else "calibration", tables.build_details_table(results)
                ),
                add_figure(
                    "reliability", figures.plot_reliability(results), "Below the diagonal, a model is overconfident."
                ),
            ],
            "Data and runs": [
                add_figure(
                    "distribution",
                    figures.plot_distribution(results),
                    f"{get_sample_unit(results).capitalize()}s by class and split.",
                ),
                add_table("provenance", tables.build_provenance_table(results)),
            ],
        }

    def _build_agreement_block(self, pair: Entry, stems: dict[str, str]) -> Block:
        groups = "class and view" if any(row["view"] for row in pair["by_class_and_view"]) else "class"
        caption = f"Correct predictions of {pair['a']} and {pair['b']}, by {groups}."
        return self.add_figure(
            f"agreement_{stems[pair['a']]}_vs_{stems[pair['b']]}", figures.plot_agreement(pair), caption
        )

    def _build_model_block(self, name: str, stem: str) -> Block:
        results = self.results
        model = results.models[name]
        self.add_table(f"confusion_{stem}", tables.build_confusion_table(results, name))
        confusion_caption, curves_caption = "Confusion matrix, shaded by row fraction.", f"Training curves of {name}."
        if name in results.seeds:
            confusion_caption += " Counts are rounded means over seeds."
            curves_caption = f"Training curves of {name}, with seed {results.seeds[name]['seeds'][0]}."
        blocks = [
            self.add_table(f"classes_{stem}", tables.build_per_class_table(results, name)),
            self.add_figure(f"confusion_{stem}", figures.plot_confusion(model), confusion_caption),
            self.add_table(f"importance_{stem}", tables.build_importance_table(name, model)),
            self.add_figure(f"curves_{stem}", figures.plot_training_curves(model), curves_caption),
        ]
        return {
            "summary": f"{name}: {format_percent(model['accuracy'])}%",
            "open": name == _select_headline_model(results),
            "blocks": list(filter(None, blocks)),
        }


def format_report_summary(results: Results) -> list[str]:
    """Summarize the results in a few sentences. The first is the headline."""
    name = _select_headline_model(results)
    model = results.models[name]
    headline = f"{name} reaches {format_percent(model['accuracy'])}% {SPLIT_NAMES[results.split].lower()} accuracy"
    if name in results.seeds:
        headline += f", as the mean of {len(results.seeds[name]['seeds'])} seeds"
    count, seed_text = len(model["by_participant"]), " and the seeds" if name in results.seeds else ""
    sample_ci, participant_ci = model["accuracy_ci"], model["accuracy_ci_participants"]
    if not model["frames"] and sample_ci:
        suffix = f", {_format_range(participant_ci)}% over {count:,} participants{seed_text}" if participant_ci else ""
        interval = f"{_format_range(sample_ci)}% over {round(model['samples']):,} samples{seed_text}{suffix}"
        lines = [f"{headline}.", f"95% interval: {interval}."]
    elif participant_ci:
        interval = f"{_format_range(participant_ci)}% over {count:,} participants{seed_text}"
        lines = [f"{headline}.", f"95% interval: {interval}."]
    elif model["frames"] and 0 < count < MIN_CI_PARTICIPANTS:
        lines = [
            f"{headline}, on {'one participant' if count == 1 else 'two participants'}: too few for an interval.",
            "`crossval` tests every participant once, and gives an interval by participant.",
        ]
    else:
        lines = [f"{headline}."]
    if not count:
        lines[-1] += " Participant IDs are unknown, so this does not measure accuracy on new participants."
    if model["clips"]:
        lines.append(
            f"By their frames' mean probabilities, {format_percent(model['clip_accuracy'])}% of "
            f"{round(model['clips']):,} clips are right."
        )
    if len(candidates := _list_headline_candidates(results)) > 1 and model["protocol"] != "calibrated":
        lines.append(
            f"Of {len(candidates)} models, it has the best validation accuracy."
            if results.selected
            else f"It scores highest of {len(candidates)} models, whose validation scores are not known."
        )
    lines += ablation.format_ablation_summary(results)
    pairs = [pair for pair in results.comparisons if name in (pair["a"], pair["b"]) and pair["difference_ci"]]
    return lines + [_format_comparison(results, pair, name) for pair in pairs[:3]]


def _list_headline_candidates(results: Results) -> list[str]:
    names = [name for name, model in results.models.items() if not model["is_ensemble"]]
    return [name for name in names if not results.models[name]["variant"]] or names


def _select_headline_model(results: Results) -> str:
    names = _list_headline_candidates(results)
    if calibrated := [name for name in names if results.models[name]["protocol"] == "calibrated"]:
        return calibrated[-1]
    return results.selected or max(names, key=lambda name: results.models[name]["accuracy"])


def _format_range(interval: list[float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def _format_comparison(results: Results, pair: Entry, name: str) -> str:
    """Give the interval by participant where there is one, because only it applies to new participants."""
    sign, other = (1, pair["b"]) if pair["a"] == name else (-1, pair["a"])
    unit = "participant" if pair["difference_ci_participants"] else get_sample_unit(results)
    interval = sorted(sign * bound + 0.0 for bound in pair["difference_ci_participants"] or pair["difference_ci"])
    caveat = ", which could be chance" if interval[0] <= 0 <= interval[1] else ""
    difference = format_percent(sign * pair["difference"] + 0.0, "+")
    return f"Against {other}: {difference} points (95% interval by {unit}: {_format_range(interval)}){caveat}."
