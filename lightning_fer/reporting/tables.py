"""The tables of a report. Scores are in percent."""

from collections.abc import Callable, Iterable

import numpy as np

from lightning_fer.data.inputs import INPUTS
from lightning_fer.evaluation.comparisons import OUTCOMES
from lightning_fer.evaluation.intervals import Interval
from lightning_fer.evaluation.metadata import SECTIONS
from lightning_fer.evaluation.paper import FOLLOW_UP_NOTE
from lightning_fer.evaluation.results import Entry, Results
from lightning_fer.evaluation.scores import ECE_BIN_COUNT
from lightning_fer.reporting import captions
from lightning_fer.reporting.captions import BOLD_NOTE, SPLIT_NAMES, join_sentences
from lightning_fer.reporting.table_formats import Table
from lightning_fer.utils.text import get_natural_sort_key

_FITTED_NOTE = "† Fitted on the validation set, so its validation score is optimistically biased."
_ALL_VIEWS_NOTE = "‡ One prediction from both images and the FEA, instead of one for each image."
_CALIBRATED_NOTE = "§ Each participant's calibration samples are not scored."
_ENSEMBLE_HEADING = "Ensembles of the seeds"
_LATEX_HEADINGS = {SECTIONS["beyond"]: "Additional models", SECTIONS["sequences"]: "Sequence models"}
_PROTOCOL_MARKS = {"all_views": "‡", "calibrated": "§"}


def format_percent(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{100 * value:{sign}.2f}"


def format_interval(interval: Interval) -> str:
    return "" if interval is None else f"[{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]"


def format_count(count: float) -> str:
    """A mean over seeds may have a fraction."""
    return f"{count:.1f}".removesuffix(".0")


def format_seed_score(results: Results, name: str, key: str) -> str:
    """Return mean ± SD, or the score alone if the model `name` has one seed."""
    mean = format_percent(results.models[name][key])
    return f"{mean} ± {format_percent(results.seeds[name][key]['sd'])}" if mean and name in results.seeds else mean


def list_mark_notes(table: Table) -> list[str]:
    notes = (_FITTED_NOTE, _ALL_VIEWS_NOTE, _CALIBRATED_NOTE)
    return [note for note in notes if any(note[0] in cell for row in table.rows for cell in row[: table.names])]


def mark_name(name: str, model: Entry) -> str:
    marks = ("†" if model["validation_fitted"] else "") + _PROTOCOL_MARKS.get(model["protocol"], "")
    return f"{name} {marks}" if marks else name


def build_summary_table(results: Results, brief: bool = False) -> Table:
    def create_paper_column(key: str) -> Callable[[Entry], str]:
        return lambda model: format_percent((model["paper"] or {}).get(key))

    columns = {
        "Validation": _create_column("validation_accuracy"),
        SPLIT_NAMES[results.split]: _create_column("accuracy"),  # overwrites "Validation" if that is the split
        "95% CI": _create_sample_ci_column("accuracy_ci"),
        "CI by participant": _create_column("accuracy_ci_participants", format_interval),
        "Clip accuracy": _create_column("clip_accuracy"),
        "Balanced": _create_column("balanced_accuracy"),
        "Macro F1": _create_column("macro_f1"),
        "Lowest F1": _create_column("min_f1"),
        "Lowest recall": _create_column("min_recall"),
        "n": _create_column("n", format_count),
        "Paper validation": create_paper_column("validation_accuracy"),
        "Paper test": create_paper_column("accuracy"),
    }
    for name in ("Balanced", "Lowest F1", "Lowest recall", "n") if brief else ():
        del columns[name]
    models = {name: model for name, model in results.models.items() if not (brief and model["variant"])}
    table = _build_model_table(models, "Accuracy and F1 in %", columns)
    scores = ("Validation", SPLIT_NAMES[results.split], "Clip accuracy", "Balanced", "Macro F1")
    _mark_best_models(table, models, (*scores, "Lowest F1", "Lowest recall"))
    has_follow_up = any(model["paper"] and model["section"] == "sequences" for model in models.values())
    explanations = (
        "The score of a model with several seeds is their mean." if results.seeds else "",
        captions.describe_intervals(results, table.columns),
        "Balanced is the mean recall of the classes, and n counts the predictions.",
        "Clip accuracy scores each clip by its frames' mean probabilities." if "Clip accuracy" in table.columns else "",
    )
    table.caption = join_sentences(*() if brief else explanations, FOLLOW_UP_NOTE * has_follow_up, table.caption)
    _set_latex_caption(table, f"Accuracy and F1 scores {captions.describe_data(results, models.values())}")
    return table


def build_seeds_table(results: Results) -> Table:
    def create_seed_column(key: str) -> Callable[[Entry], str]:
        return lambda model: format_seed_score(results, model["name"], key)

    def format_ensemble_accuracy(model: Entry) -> str:
        ensemble = results.seeds[model["name"]]["ensemble"]
        return format_percent(results.models[ensemble]["accuracy"]) if ensemble else ""

    scores = {
        "Validation": create_seed_column("validation_accuracy"),
        SPLIT_NAMES[results.split]: create_seed_column("accuracy"),
        "Macro F1": create_seed_column("macro_f1"),
        "Clip accuracy": create_seed_column("clip_accuracy"),
        "Ensemble": format_ensemble_accuracy,
    }
    models = {name: results.models[name] for name in results.seeds}
    columns = {"Seeds": lambda model: str(len(results.seeds[model["name"]]["seeds"])), **scores}
    table = _build_model_table(models, "Accuracy and F1 over seeds, in %", columns)
    _mark_best_models(table, models, scores)
    ensemble_note = "Ensemble is the accuracy of the seeds' mean probabilities." if "Ensemble" in table.columns else ""
    table.caption = join_sentences("Scores are the mean ± standard deviation over seeds.", ensemble_note, table.caption)
    _set_latex_caption(table, f"Accuracy and macro F1 {captions.describe_data(results, models.values())}")
    return table


def build_details_table(results: Results) -> Table:
    view_columns = _create_accuracy_columns(results, "by_view", "Accuracy, {}")
    columns = {
        **view_columns,
        "Macro F1, 95% CI": _create_sample_ci_column("macro_f1_ci"),
        "Macro F1, CI by participant": _create_column("macro_f1_ci_participants", format_interval),
        "Clip accuracy, CI by participant": _create_column("clip_accuracy_ci_participants", format_interval),
        "Calibration error": _create_column("calibration_error"),
        "Log loss": _create_column("log_loss", lambda loss: "" if loss is None else f"{loss:.3f}"),
    }
    title = "Views and confidence calibration" if results.has_views else "Confidence calibration"
    table = _build_model_table(results.models, f"{title}, in %", columns)
    _mark_best_models(table, results.models, view_columns)
    _mark_best_models(table, results.models, ("Calibration error", "Log loss"), min)
    if "Log loss" in table.columns:
        table.caption = join_sentences(
            f"Calibration error is the expected calibration error (ECE) over {ECE_BIN_COUNT} bins.",
            "The log loss is in nats.",
            table.caption,
        )
    subject = "Accuracy by camera view, and confidence calibration," if results.has_views else title
    _set_latex_caption(table, f"{subject} {captions.describe_data(results, results.models.values())}")
    return table


def build_participants_table(results: Results) -> Table:
    models = {name: model for name, model in results.models.items() if captions.has_participant_groups(model)}
    columns = _create_accuracy_columns(results, "by_participant", "{}") if models else {}
    table = _build_model_table(models, "Accuracy by participant, in %", columns)
    _set_latex_caption(table, f"Accuracy for each participant {captions.describe_data(results, models.values())}")
    return table


def build_gains_table(results: Results, name: str) -> Table:
    """Tabulate each participant's gain from calibration. Empty unless `name` is a calibrated variant of a model."""
    model = results.models[name]
    baseline = results.models.get(model["uncalibrated_name"])
    rows = []
    if baseline:
        for participant, scores in model["by_participant"].items():
            before, after = baseline["by_participant"][participant]["accuracy"], scores["accuracy"]
            rows.append(
                [
                    participant,
                    format_percent(before),
                    format_percent(after),
                    format_percent(after - before, "+"),
                    format_count(scores["n"]),
                ]
            )
    columns = ["Participant", "Without", "With", "Gain", "n"]
    table = Table(f"Gain by participant with {name}, in %", columns, rows, _CALIBRATED_NOTE[2:])
    _set_latex_caption(table, f"{model['display_name']}: each participant's accuracy without and with calibration")
    return table


def build_custom_metrics_table(results: Results) -> Table:
    """Tabulate the metrics from `create_metrics`, unscaled and to four significant digits."""
    models = {name: model for name, model in results.models.items() if model.get("custom_metrics")}
    metrics = list(dict.fromkeys(metric for model in models.values() for metric in model["custom_metrics"]))
    rows = [[name, *map(_format_metric, map(model["custom_metrics"].get, metrics))] for name, model in models.items()]
    display_names = {name: model["display_name"] for name, model in models.items()}
    return Table("Custom metrics", ["Model", *metrics], rows, display_names=display_names)


def build_missing_inputs_table(results: Results) -> Table:
    models = results.select_models_with("accuracy_without")
    columns = {"All inputs": _create_column("accuracy")}
    for name in dict.fromkeys(name for model in models.values() for name in model["accuracy_without"]):
        columns[f"Without {INPUTS[name].title}"] = _create_column(
            "accuracy_without", lambda entry, name=name: format_percent(entry.get(name))
        )
    table = _build_model_table(models, "Accuracy with one input removed, in %", columns)
    _mark_best_models(table, models, columns)
    _set_latex_caption(table, f"Accuracy with one input removed, {captions.describe_data(results, models.values())}")
    return table


def build_provenance_table(results: Results) -> Table:
    def format_seeds(model: Entry) -> str:
        seeds = results.seeds[model["name"]]["seeds"] if model["name"] in results.seeds else [model["seed"]]
        return ", ".join(str(seed) for seed in seeds if seed is not None)

    origins = {"emohevrdb": "EmoHeVRDB", "synthetic": "synthetic", "other": "other"}
    columns: dict[str, Callable[[Entry], str]] = {
        "Data": lambda model: f"{origins[model['origin']]} {model['data']}",
        "Weights": lambda model: model["checkpoint"] or "",
        "Seed": format_seeds,
        "Parameters": lambda model: str(model["parameters"]) if model["parameters"] else "",
        "Device": lambda model: model["device"] or "",
    }
    models = {name: model for name, model in results.select_models_with("data").items() if not model["is_ensemble"]}
    versions = dict.fromkeys(", ".join(map(" ".join, model["versions"].items())) for model in models.values())
    return _build_model_table(models, "Provenance", columns, f"Trained with {'; and with '.join(versions)}.")


def build_comparisons_table(results: Results) -> Table:
    columns = ["A", "B", "A − B", "95% CI", "CI by participant", "Both right", "Only A", "Only B", "Neither", "Oracle"]
    rows = [
        [
            *(mark_name(pair[side], results.models[pair[side]]) for side in "ab"),
            format_percent(pair["difference"], "+"),
            _create_sample_ci_column("difference_ci")(pair),
            format_interval(pair["difference_ci_participants"]),
            *(format_count(pair[outcome]) for outcome in OUTCOMES),
            format_percent(pair["oracle_accuracy"]),
        ]
        for pair in results.comparisons
    ]
    table = Table("Pairs of models", columns, rows, names=2).drop_empty_columns()
    table.display_names = _get_display_names(results.models)
    table.caption = join_sentences(
        "Differences are in points of accuracy. The oracle is correct where either model is correct.",
        "Differences and counts are means over seeds." if results.seeds else "",
        captions.describe_intervals(results, table.columns),
        *list_mark_notes(table),
    )
    data = captions.describe_data(results, results.models.values())
    table.latex_caption = f"Paired comparisons of models A and B {data}. {table.caption}"
    return table


def build_per_class_table(results: Results, name: str) -> Table:
    def add_average(model: Entry) -> dict[str, Entry]:
        average = {key: model[f"macro_{key}"] for key in ("precision", "recall", "f1")} | {"support": model["n"]}
        return model["per_class"] | {"Average": average}  # classes are lower case, so none has this name

    reference = {} if name == results.reference else add_average(results.models[results.reference])
    rows = []
    for label, scores in add_average(results.models[name]).items():
        # Subtract the rounded scores, as in the paper, so that the printed numbers are consistent.
        cells = [format_percent(scores[key]) for key in ("precision", "recall", "f1")]
        change = (
            f"{float(cells[-1]) - float(format_percent(reference[label]['f1'])):+.2f}" if label in reference else ""
        )
        rows.append([label, *cells, change, format_count(scores["support"])])
    caption = "F1 change is relative to {}." if reference else ""
    columns = ["Class", "Precision", "Recall", "F1", "F1 change", "n"]
    table = Table(f"{name} by class, in %", columns, rows, caption.format(results.reference))
    model = results.models[name]
    table.display_names = {label: label.capitalize() for label in model["classes"]}
    data = captions.describe_data(results, [model])
    table.latex_caption = join_sentences(
        f"{model['display_name']}: precision, recall and F1 of each class {data}, in %.",
        "Scores are means over seeds." if name in results.seeds else "",
        caption.format(results.models[results.reference]["display_name"]),
    )
    return table.drop_empty_columns()


def build_confusion_table(results: Results, name: str) -> Table:
    model = results.models[name]
    rows = [[label, *map(format_count, row)] for label, row in zip(model["classes"], model["confusion"], strict=True)]
    caption = join_sentences(
        "Rows are labels, and columns are predictions.", "Counts are means over seeds." if name in results.seeds else ""
    )
    table = Table(f"Confusion matrix of {name}", ["Label", *model["classes"]], rows, caption)
    data = captions.describe_data(results, [model])
    table.latex_caption = f"{model['display_name']}: confusion matrix {data}. {caption}"
    return table


def build_importance_table(name: str, model: Entry) -> Table:
    rows = []
    for label, drops in model["importance"].items():
        top = sorted((group for group in drops if drops[group] > 0), key=drops.get, reverse=True)[:3]
        rows += [[label, group, f"{100 * drops[group]:.1f}"] for group in top]
    caption = "Drop in recall, in percentage points, when a feature is shuffled among the samples."
    columns = ["Class", "Activation", "Recall lost"]
    table = Table(f"Permutation importance of {name}", columns, rows, caption, names=2)
    table.latex_caption = f"{model['display_name']}: the most important features of each class. {caption}"
    return table


def _format_metric(value: float | None) -> str:
    # Without an exponent: the CSV's formula escaping would turn -1e-07 into text.
    return "" if value is None else np.format_float_positional(value, 4, fractional=False, trim="-")


def _create_column(key: str, formatter: Callable[..., str] = format_percent) -> Callable[[Entry], str]:
    return lambda model: formatter(model[key])


def _create_sample_ci_column(key: str) -> Callable[[Entry], str]:
    return lambda entry: "" if entry["frames"] else format_interval(entry[key])


def _create_accuracy_columns(results: Results, key: str, title: str) -> dict[str, Callable[[Entry], str]]:
    groups = {group for model in results.models.values() for group in model[key]}
    return {
        title.format(group): _create_column(
            key, lambda entry, group=group: format_percent(entry.get(group, {}).get("accuracy"))
        )
        for group in sorted(groups, key=get_natural_sort_key if key == "by_participant" else None)
    }


def _build_model_table(
    models: dict[str, Entry], title: str, columns: dict[str, Callable[[Entry], str]], caption: str = ""
) -> Table:
    rows = [[mark_name(name, model), *(cell(model) for cell in columns.values())] for name, model in models.items()]
    table = Table(title, ["Model", *columns], rows, display_names=_get_display_names(models) | _LATEX_HEADINGS)
    table.caption = join_sentences(caption, *list_mark_notes(table))
    headings = [_ENSEMBLE_HEADING if model["is_ensemble"] else SECTIONS[model["section"]] for model in models.values()]
    table.sections = {headings.index(heading): heading for heading in headings if heading and heading != headings[0]}
    return table.drop_empty_columns()


def _get_display_names(models: dict[str, Entry]) -> dict[str, str]:
    return {mark_name(name, model): mark_name(model["display_name"], model) for name, model in models.items()}


def _mark_best_models(
    table: Table, models: dict[str, Entry], columns: Iterable[str], select: Callable[..., float] = max
) -> None:
    """Ensembles are ranked separately, because each consists of several runs."""
    for is_ensemble in (False, True):
        indices = [index for index, model in enumerate(models.values()) if model["is_ensemble"] == is_ensemble]
        table.mark_best(columns, indices, select)


def _set_latex_caption(table: Table, subject: str) -> None:
    bold_note = BOLD_NOTE
    if _ENSEMBLE_HEADING in table.sections.values():
        bold_note = f"{BOLD_NOTE.removesuffix('.')}, with ensembles ranked separately."
    table.latex_caption = join_sentences(f"{subject}, in %.", table.caption, bold_note if table.bold else "")
