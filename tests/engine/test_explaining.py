"""`explain`."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import create_log, load_predictions, run_cli, run_expecting_error, write_log
from PIL import Image

from lightning_fer.engine.attribution import compute_grad_cam, compute_mean_feature_map
from lightning_fer.networks.image import ImageClassifier


def read_page(directory="out"):
    return Path(directory, "explain.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["image_plus", "late_all_views_lstm", "random_forest"])
def test_page_shows_most_confident_error_of_each_class_pair(trained, data, name):
    run_cli(
        "explain",
        "--ckpt_path",
        trained / name,
        "--data.root",
        data,
        "--split",
        "test",
        "--examples",
        1,
        "--out",
        "out",
    )
    rows = load_predictions(trained / name / "version_0/test")
    errors = rows.assign(confidence=rows.filter(like="p_").max(axis=1)).query("label != predicted")
    examples = re.findall(r"<summary>(\w+) misclassified as (\w+): (\d+)<.*?\"quiet\">([\d-]+)", read_page(), re.S)
    assert len(examples) and sorted(examples) == [
        (label, predicted, str(len(group)), group["sample"][group["confidence"].idxmax()])
        for (label, predicted), group in errors.groupby(["label", "predicted"])
    ]
    has_faces = name != "random_forest"
    assert ("Do not share" in read_page()) == ("image/jpeg" in read_page()) == has_faces
    # At 32 px, the last feature map has one position.
    assert ("cannot tell where the model looks" in read_page()) == has_faces and "attention lies" not in read_page()
    assert ("From the FEA sequence, it predicts" in read_page()) == ("lstm" in name)
    assert "image/jpeg" not in (trained / "report.html").read_text(encoding="utf-8")


def test_feature_causing_the_error_is_listed_first(log_run):
    log = create_log(1, seed=9).assign(Participant="<b>new", Split="validation")
    log.loc[log["Label"] == "Rest", "JawDrop"] = 0.9
    run_cli("explain", "--ckpt_path", log_run / "run", "--data.root", write_log(log, "new.csv"), "--out", "out")
    assert re.search(
        r"rest misclassified as jaw open: 12<.*?The model predicts[^<]*</div><div>JawDrop 0.90", read_page(), re.S
    )
    assert read_page().count('class="card"') == 1 and "<b>" not in read_page()  # the 12 frames form one segment
    Path("out/explain.html").write_text("user content")
    assert "has changed since" in run_expecting_error(
        "explain", "--ckpt_path", log_run / "run", "--data.root", "new.csv", "--out", "out"
    )


def test_grad_cam_highlights_discriminative_region():
    rng, rows = np.random.default_rng(0), []
    for index in range(60):
        pixels = rng.integers(90, 130, (224, 224, 3), np.uint8)
        pixels[160:200, 70:150] = (255, 0, 0) if index % 2 else (0, 0, 255)
        Image.fromarray(pixels).save(f"{index}.jpg")
        rows.append({"image": f"{index}.jpg", "label": "ab"[index % 2], "participant": index // 12})
    data = "--data.root", write_log(pd.DataFrame(rows), "photos.csv")
    short_fit_args = "--model.image_size", 128, "--model.epochs", "[2, 0, 0, 0, 0, 0]", "--data.batch_size", 6
    run_cli("fit", "--config", "image", *data, *short_fit_args, "--data.augmentation", "[]", "--out", "run")
    percentage = re.search(r"(\d+)% of the image model's attention", run_cli("explain", "--ckpt_path", "run", *data))
    assert int(percentage[1]) < 35
    heatmap = np.asarray(
        Image.open(io.BytesIO(base64.b64decode(re.findall(r"base64,(.*?)\"", read_page("run/explain"))[1])))
    )
    assert heatmap[112:].mean() > heatmap[:112].mean()


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_convnext", "test_vit"])
def test_grad_cam_is_relative_to_mean_feature_map(backbone):
    torch.manual_seed(0)
    network = ImageClassifier(timm.create_model(backbone, num_classes=0), 3, 0, 160).eval()
    images = 255 * torch.rand(4, 3, 224, 224)
    mean_map = compute_mean_feature_map(network, images.split(3))
    assert (mean_map is None) == (backbone == "test_vit")
    if mean_map is not None:
        logits, maps = compute_grad_cam(network, images, mean_map)
        torch.testing.assert_close(logits, network(images))
        assert maps.shape == (4, 56, 56) and maps.min() >= 0 and maps.flatten(1).any(1).all()
        assert not compute_grad_cam(network, images[:1], compute_mean_feature_map(network, [images[:1]]))[1].any()
