"""Converts a fitted scikit-learn pipeline to the tensors of `networks.classical`.

Only the estimators' stored attributes are read. So a model.skops of format 1 can be converted too, from any
scikit-learn version, and without instantiating any class that the file names.
"""

import io
import json
import zipfile
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fer.errors import UserError

FILE = "model.skops"
MODEL = "lightning_fer.training.baseline.BaselineModel"


def convert_pipeline(pipeline: Any, inverse_temperature: float = 1.0) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the model's config and state dict."""
    (_, scaler), (_, model) = pipeline.steps
    options, scaling = {}, {"centre": scaler.mean_, "spread": scaler.scale_}
    if hasattr(model, "support_vectors_"):
        kind, arrays = "Svm", scaling | _convert_svm(model) | {"sharpness": inverse_temperature}
        options = {"kernel": model.kernel, "degree": int(model.degree)}
    elif hasattr(model, "learning_rate"):
        prior = np.log(model.init_.class_prior_) if hasattr(model.init_, "class_prior_") else np.zeros(model.n_classes_)
        trees = [tree.tree_ for stage in model.estimators_ for tree in stage]
        bias = np.diff(prior) if len(prior) == 2 else prior
        kind, arrays = "Boosting", _convert_trees(trees, scaler) | {"bias": bias}
        arrays["value"] = arrays["value"] * model.learning_rate
    elif hasattr(model, "n_estimators"):
        kind, arrays = "Forest", _convert_trees([tree.tree_ for tree in model.estimators_], scaler)
        arrays["value"] = arrays["value"] / arrays["value"].sum(1, keepdims=True)
    else:
        parts = getattr(model, "estimators_", [model])
        weight = np.vstack([part.coef_ for part in parts])
        bias = np.hstack([part.intercept_ for part in parts])
        kind, arrays = "OneVsRest" if len(parts) > 1 else "Linear", scaling | {"weight": weight, "bias": bias}
    tensors = {
        name: torch.from_numpy(np.array(array, np.int64 if name.endswith("_at") else np.float32))
        for name, array in arrays.items()
    }
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    config = {"class_path": MODEL, "init_args": {"kind": kind, "shapes": shapes, **options}}
    return config, {f"network.{name}": tensor for name, tensor in tensors.items()}


def read_format_1(path: Path) -> dict[str, Any]:
    """Return the classes, features, synthetic, config and weights of a model.skops of format 1."""

    def decode_node(node: dict[str, Any]) -> Any:
        loader, content = node["__loader__"], node.get("content")
        if loader == "JsonNode":
            return json.loads(content)  # type: ignore[arg-type]
        if loader == "DictNode":
            return {name: decode_node(child) for name, child in content.items()}  # type: ignore[union-attr]
        if loader == "NdArrayNode" and node["type"] == "numpy":
            return np.load(io.BytesIO(archive.read(node["file"])), allow_pickle=False)
        if loader in ("ListNode", "TupleNode", "NdArrayNode"):
            return list(map(decode_node, content))  # type: ignore[arg-type]
        state = decode_node(content) if loader in ("ObjectNode", "TreeNode") and content else None
        return SimpleNamespace(**state) if isinstance(state, dict) else None

    try:
        with zipfile.ZipFile(path) as archive:
            stored = decode_node(json.loads(archive.read("schema.json")))
        config, weights = convert_pipeline(stored["pipeline"], stored["sharpness"])
        metadata = {name: stored[name] for name in ("classes", "features", "synthetic")}
        return metadata | {"config": config, "weights": weights}
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(f"{path} is damaged, or is not a lightning-fer baseline. Copy it again.") from error


def _convert_svm(svm: Any) -> dict[str, Any]:
    """libsvm stores one dual coefficient for each support vector and each class other than the vector's."""
    stored = vars(svm)
    labels = np.repeat(np.arange(len(svm.classes_)), stored["_n_support"])
    dual = stored["_dual_coef_"]
    weight = np.array(
        [(labels == a) * dual[b - 1] + (labels == b) * dual[a] for a, b in combinations(range(len(svm.classes_)), 2)]
    ).T
    vectors = svm.support_vectors_
    if svm.kernel == "linear":  # collapse to one vector for each class pair
        vectors, weight = weight.T @ vectors, np.eye(weight.shape[1])
    return {
        "vectors": vectors,
        "weight": weight,
        "bias": stored["_intercept_"],
        "gamma": stored["_gamma"],
        "offset": svm.coef0,
    }


def _convert_trees(trees: list[Any], scaler: Any) -> dict[str, Any]:
    states = [vars(tree) if isinstance(tree, SimpleNamespace) else tree.__getstate__() for tree in trees]
    nodes = np.concatenate([state["nodes"] for state in states])
    node_counts = [len(state["nodes"]) for state in states]
    roots = np.cumsum([0, *node_counts[:-1]])
    children = np.column_stack([nodes["left_child"], nodes["right_child"]])
    children = np.where(children < 0, np.arange(len(nodes))[:, None], children + np.repeat(roots, node_counts)[:, None])
    feature = nodes["feature"].clip(0)
    return {
        "root_at": roots,
        "child_at": children.ravel(),
        "feature_at": feature,
        "threshold": _convert_thresholds(nodes["threshold"], scaler.mean_[feature], scaler.scale_[feature]),
        "value": np.concatenate([state["values"][:, 0] for state in states]),
        "levels": np.zeros(max(int(state["max_depth"]) for state in states)),
    }


def _convert_thresholds(threshold: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Bisect for the largest float32 that is <= `threshold` after scaling and rounding, so no split changes."""
    margin = 1e-5 * (np.abs(threshold) * std + np.abs(mean)) + 1e-30
    low, high = threshold * std + mean - margin, threshold * std + mean + margin
    for _ in range(40):
        middle = (low + high) / 2
        goes_left = ((middle - mean) / std).astype(np.float32) <= threshold
        low, high = np.where(goes_left, middle, low), np.where(goes_left, high, middle)
    rounded = low.astype(np.float32)
    return np.where(rounded > low, np.nextafter(rounded, -np.inf), rounded)
