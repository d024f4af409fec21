"""Selection of the models that a report compares, by validation scores and never by test scores."""

from collections.abc import Callable
from itertools import combinations

from lightning_fer.data.inputs import FEA, IMAGE
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.evaluation.predictions import Predictions

Pair = tuple[Predictions, Predictions]
OptionalPair = tuple[Predictions | None, Predictions | None]
_MAX_MODELS_FOR_ALL_PAIRS = 4


def select_best_on_validation(
    models: list[Predictions], predicate: Callable[[PredictionMetadata], bool] = lambda _: True, fitted: bool = False
) -> Predictions | None:
    """Return the best model on validation among those with the paper's protocol and `validation_fitted == fitted`."""
    candidates = [
        model
        for model in models
        if model.metadata.validation_accuracy is not None
        and (model.metadata.validation_fitted, model.metadata.protocol) == (fitted, "paper")
        and predicate(model.metadata)
    ]
    return max(candidates, key=lambda model: model.metadata.validation_accuracy or 0, default=None)


def choose_reference(models: list[Predictions]) -> Predictions:
    """Prefer the FEA network (as in the paper), then the best single-input model, the best, the first without views."""
    return (
        _select_paper_model(models, "mlp", lambda metadata: _is_fea_network(metadata) and metadata.section == "paper")
        or select_best_on_validation(models, lambda metadata: len(metadata.inputs) == 1)
        or select_best_on_validation(models)
        or next((model for model in models if not model.has_views), models[0])
    )


def _is_fea_network(metadata: PredictionMetadata) -> bool:
    return metadata.inputs == [FEA.name] and metadata.parameters is not None


def _select_paper_model(
    models: list[Predictions], name: str, predicate: Callable[[PredictionMetadata], bool]
) -> Predictions | None:
    """Among those that satisfy `predicate`, prefer the config `name`, and then a model of the paper's kind."""
    candidates = [model for model in models if predicate(model.metadata)]
    return (
        select_best_on_validation(candidates, lambda metadata: metadata.name == name)
        or select_best_on_validation(candidates, lambda metadata: metadata.section == "paper")
        or select_best_on_validation(candidates)
    )


def choose_pairs(models: list[Predictions], reference: Predictions) -> list[Pair]:
    """The paper's Fig. 4, which compares the MLP with the image model, comes first."""
    mlp = _select_paper_model(models, "mlp", _is_fea_network)
    image = _select_paper_model(models, "image", lambda metadata: metadata.inputs == [IMAGE.name])
    if len(models) <= _MAX_MODELS_FOR_ALL_PAIRS:
        candidates: list[OptionalPair] = [(later, earlier) for earlier, later in combinations(models, 2)]
    else:
        candidates = _list_headline_pairs(models, reference, mlp, image)
    pairs: dict[frozenset[str], Pair] = {}
    for a, b in ((mlp, image), *candidates):
        if a and b and a is not b:
            pairs.setdefault(frozenset((a.name, b.name)), (a, b))
    return list(pairs.values())


def _list_headline_pairs(
    models: list[Predictions], reference: Predictions, mlp: Predictions | None, image: Predictions | None
) -> list[OptionalPair]:
    fea = select_best_on_validation(models, lambda metadata: metadata.inputs == [FEA.name])
    static = [model for model in models if model.metadata.section != "sequences"]
    fusion = select_best_on_validation(static, lambda metadata: len(metadata.inputs) > 1)
    candidates = [
        (mlp or fea, image),
        (fusion, fea),
        (fusion, image),
        (
            select_best_on_validation(
                models, lambda metadata: metadata.inputs == [IMAGE.name] and metadata.section == "beyond"
            ),
            image,
        ),
        (select_best_on_validation(static, fitted=True), fusion),
        (select_best_on_validation(models), reference),
    ]
    for model in (run for run in models if run.metadata.section == "sequences"):
        head = model.metadata.settings.get("model.head.class_path")
        same_head = [run for run in static if head and run.metadata.settings.get("model.head.class_path") == head]
        counterpart = max(same_head, key=lambda run: model.metadata.name.startswith(run.metadata.name), default=fusion)
        candidates.append((model, counterpart if len(model.metadata.inputs) > 1 else mlp or fea))
    calibrated = {model.name: model for model in models if model.metadata.protocol == "calibrated"}
    candidates += [(model, calibrated.get(model.metadata.uncalibrated_name or "")) for model in calibrated.values()]
    external = [model for model in models if not model.metadata.inputs]  # from other tools
    return candidates + [(model, reference) for model in (external if fusion else models)]
