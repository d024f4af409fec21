"""Grad-CAM maps and explanations of misclassifications, as blocks of an HTML page."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_fer.data.examples import Examples
from lightning_fer.data.inputs import FEA, INPUTS
from lightning_fer.engine.attribution import compute_feature_attributions, compute_grad_cam, compute_mean_feature_map
from lightning_fer.inference.backend import predict_examples
from lightning_fer.inference.torch_backend import TorchBackend
from lightning_fer.networks.fusion import FusionBranch
from lightning_fer.reporting.document import Block
from lightning_fer.reporting.heatmap import compute_upper_fraction, encode_heatmap_jpeg
from lightning_fer.reporting.table_formats import Table
from lightning_fer.reporting.tables import format_percent
from lightning_fer.training.classifier import Classifier
from lightning_fer.utils.console import create_progress_bar

_MAX_PAIRS = 100
_MAX_ACTIVATIONS = 3


def _has_locations(feature_map: torch.Tensor | None) -> bool:
    """A [channels, 1, 1] map gives a uniform heatmap, whatever the model uses."""
    return feature_map is not None and min(feature_map.shape[1:]) > 1


class Explainer:
    """Explains a model's predictions. A fusion is explained through its submodels, each on its own input."""

    def __init__(self, model: Classifier, examples: Examples, device: str) -> None:
        self.device = device
        self.examples = examples
        self.classes = model.classes
        self.features = model.card.features
        self.probabilities = predict_examples(TorchBackend(model, self.device), examples)
        self.labels = examples.get_targets(model.classes)
        self.predicted = self.probabilities.argmax(1)
        parts = getattr(model, "parts", {})
        models = {name: parts.get(INPUTS[name].part, model) for name in model.inputs}
        # Grad-CAM calls a network's two halves, which would skip an overridden `forward`. Such a model gets no map.
        self.networks = {name: part if part.has_custom_forward else part.network for name, part in models.items()}
        if any(part.card.features_only for part in parts.values()):
            means = {name: self._compute_mean_features(name) for name in model.inputs}
            self.networks = {name: FusionBranch(model.network, name, means) for name in model.inputs}
        self.image_inputs = [name for name in model.inputs if INPUTS[name].is_image]
        self.mean_fea = torch.from_numpy(examples.fea.mean(0)).to(self.device)
        self.mean_maps = {
            name: compute_mean_feature_map(self.networks[name], self._iter_batches(name)) for name in self.image_inputs
        }

    def summarize_attention(self) -> tuple[list[Block], list[str]]:
        """Average the Grad-CAM maps by the class that the image model predicts. Return blocks and summary lines."""
        sums: dict[int, list[Any]] = {}  # class index → [image count, pixel sum, heatmap sum]
        for name, baseline in self.mean_maps.items():
            if baseline is None:
                return [], ["Grad-CAM needs a last feature map, which this backbone does not have."]
            if not _has_locations(baseline):
                return [], [
                    "Grad-CAM cannot tell where the model looks: at this image size, its last feature map has one "
                    "position. Train it with a larger --model.image_size."
                ]
            for images in self._iter_batches(name):
                logits, heatmaps = compute_grad_cam(self.networks[name], images, baseline)
                arrays = (tensor.cpu().numpy() for tensor in (images, logits.argmax(1), heatmaps))
                for face, predicted, heatmap in zip(*arrays, strict=True):
                    if heatmap.any():
                        terms = (1, face.astype(float), heatmap / heatmap.sum())
                        sums[predicted] = [a + b for a, b in zip(sums.get(predicted, (0, 0, 0)), terms, strict=True)]
        if not sums:
            return [], []
        rows, cards = [], []
        for predicted, (count, faces, heatmap) in sorted(sums.items()):
            rows.append([self.classes[predicted], format_percent(compute_upper_fraction(heatmap)), str(count)])
            thumbnails = [
                (encode_heatmap_jpeg(faces / count), "The mean image"),
                (encode_heatmap_jpeg(faces / count, heatmap), "The mean map"),
            ]
            cards.append({"images": thumbnails, "lines": [f"{self.classes[predicted]}: the mean of {count:,} images"]})
        caption = "The headset covers the upper half of the image. Uniform attention would give 50%."
        table = Table("Attention on the headset's half, in %", ["Predicted class", "Share", "Images"], rows, caption)
        fraction = compute_upper_fraction(np.sum([heatmap for *_, heatmap in sums.values()], 0))
        blocks: list[Block] = [
            {"table": table},
            {"summary": "The mean map of each class", "open": True, "blocks": cards},
        ]
        return blocks, [f"{100 * fraction:.0f}% of the image model's attention lies on the headset's half of the face."]

    def explain_errors(self, count: int) -> list[Block]:
        """Explain `count` errors per (label, prediction) pair, most frequent pair first.

        Frames of the same example are similar, so only the most confident one is shown.
        """
        table = self.examples.table.assign(
            predicted=self.predicted, target=self.labels, confidence=self.probabilities.max(1)
        )
        errors = table[table["predicted"] != table["target"]].sort_values("confidence", ascending=False, kind="stable")
        pairs = sorted(errors.groupby(["target", "predicted"]), key=lambda pair: -len(pair[1]))
        legend = ""
        if any(map(_has_locations, self.mean_maps.values())):
            legend += "Bright regions support the predicted class more than they do in this split's other images. "
        if len(self.image_inputs) < len(self.networks):
            legend += (
                "Activations are sorted by their contribution to the log-odds of the prediction over the label, "
                "with their value and, in parentheses, this split's mean. "
            )
        if len(pairs) > _MAX_PAIRS:
            legend += f"These are the {_MAX_PAIRS} most frequent of {len(pairs)} pairs."
        blocks: list[Block] = [{"text": legend if pairs else "There are none."}]
        for (label, predicted), rows in create_progress_bar(pairs[:_MAX_PAIRS], "Mistakes"):
            cards = [self._build_card(*item) for item in rows.drop_duplicates("example")[:count].iterrows()]
            title = f"{self.classes[label]} misclassified as {self.classes[predicted]}: {len(rows):,}"
            blocks.append({"summary": title, "open": len(blocks) <= 5, "blocks": cards})
        return blocks

    @torch.no_grad()
    def _build_card(self, row: Any, metadata: pd.Series) -> Block:
        predicted, label = int(self.predicted[row]), int(self.labels[row])
        thumbnails = []
        lines = [self._format_prediction("The model", self.probabilities[row], label)]
        for name, network in self.networks.items():
            value = self._load_input(name, np.array([row]))
            if len(self.networks) > 1:
                probabilities = network(value).softmax(1)[0].cpu().numpy()
                lines.append(self._format_prediction(f"From the {INPUTS[name].title}, it", probabilities, label))
            if INPUTS[name].part == FEA.part:
                contributions = compute_feature_attributions(
                    network, value[0], self.mean_fea, self.features, predicted, label
                )
                for feature, activation, mean, contribution in contributions[:_MAX_ACTIVATIONS]:
                    if contribution > 0:
                        lines.append(f"{feature} {activation:.2f} ({mean:.2f}): {contribution:+.2f}")
            else:
                face = value[0].cpu().numpy()
                thumbnails.append((encode_heatmap_jpeg(face), "The image"))
                if (baseline := self.mean_maps[name]) is not None and _has_locations(baseline):
                    _, (heatmap,) = compute_grad_cam(
                        network, value, baseline, torch.tensor([predicted], device=self.device)
                    )
                    thumbnails.append((encode_heatmap_jpeg(face, heatmap.cpu().numpy()), "Grad-CAM"))
        participant = f"participant {metadata['participant']}" if metadata["participant"] else ""
        title = ", ".join(filter(None, (metadata["sample"], metadata["view"], participant)))
        return {"title": title, "images": thumbnails, "lines": lines}

    def _format_prediction(self, subject: str, probabilities: np.ndarray, label: int) -> str:
        top = int(probabilities.argmax())
        other = "" if top == label else f", and {self.classes[label]} {probabilities[label]:.0%}"
        return f"{subject} predicts {self.classes[top]} {probabilities[top]:.0%}{other}."

    @torch.no_grad()
    def _compute_mean_features(self, name: str) -> torch.Tensor:
        return torch.cat([self.networks[name].forward_features(batch) for batch in self._iter_batches(name)]).mean(0)

    def _iter_batches(self, name: str) -> Iterator[torch.Tensor]:
        rows = np.arange(len(self.examples))
        size = INPUTS[name].inference_batch_size
        for start in create_progress_bar(range(0, len(rows), size), "Grad-CAM"):
            yield self._load_input(name, rows[start : start + size])

    def _load_input(self, name: str, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(INPUTS[name].load(self.examples, rows)).to(self.device)
