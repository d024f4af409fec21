"""Imported models, against the outputs and the training steps that real Keras has computed."""

import math
import zipfile
from functools import cache
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from helpers import export_run, load_metrics, load_predictions, run_cli, run_expecting_error
from keras_files import FILES, get_keras_path, read_expected
from keras_inputs import STEP_COUNT, create_inputs, create_training_set
from timm.layers import Conv2dSame

from lightning_fer import FeaModel, FusionModel, ImageModel, Predictor, UserError, import_model
from lightning_fer.networks import intermediate, late
from lightning_fer.networks.conv_bn_folding import FoldableConv2dSame
from lightning_fer.schema import EMOTIONS
from lightning_fer.utils.config_files import read_config

INTERMEDIATE = "intermediate_cross_attention"


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    return cache(lambda name: import_model(get_keras_path(name), directory / name))


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    """One reenactment of each class in the validation set, and in the test set."""
    directory = tmp_path_factory.mktemp("small") / "data"
    run_cli("synth", "--scale", 0.01, "--sequences", "true", "--out", directory)
    return directory


@pytest.mark.parametrize("name", ["mlp", "lstm", "image", "late_average", "late_cross_attention", INTERMEDIATE])
def test_predictor_and_onnx_give_the_probabilities_of_keras(get_run, name, tmp_path):
    expected = read_expected(get_keras_path(name).stem)["probabilities"]
    for path in (get_run(name), export_run(get_run(name), tmp_path)):
        predictor = Predictor.load(path)
        actual = predictor(**{key: create_inputs()[key] for key in predictor.inputs})
        assert tuple(actual.columns) == EMOTIONS
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(("size", "kernel_size"), [((8, 7), 3), ((5, 6), 5), ((1, 2), 5), ((7, 8), 1)])
def test_same_padding_equals_that_of_timm(size, kernel_size, groups):
    convolution, x = Conv2dSame(4, 4, kernel_size, stride=2, groups=groups), torch.randn(2, 4, *size)
    torch.testing.assert_close(FoldableConv2dSame(convolution)(x), convolution(x))


def test_image_paper_loads_the_imagenet_file_of_keras_and_folds_every_batchnorm():
    with zipfile.ZipFile(FILES / "imagenet.zip") as archive:
        path = archive.extract("efficientnetb0_notop.h5")
    model = ImageModel(**read_config("image_paper")["model"]["init_args"], weights=path).eval()
    model.configure_model()
    with torch.no_grad():
        features = model.network.forward_features(torch.from_numpy(create_inputs()["image"]).permute(0, 3, 1, 2))
    np.testing.assert_allclose(features[:, ::40], read_expected("imagenet")["features"], rtol=0, atol=1e-4)
    assert len(model.network.backbone.folded_pairs) == 49
    with pytest.raises(UserError, match=r"Set --model\.backbone tf_efficientnet_b0"):
        ImageModel(weights=path)


def test_init_from_rejects_a_backbone_with_other_padding(get_run):
    with pytest.raises(UserError, match=r"Set --model\.backbone tf_efficientnet_b0\.aa_in1k"):
        ImageModel(init_from=str(get_run("image")))


def test_intermediate_fusion_has_no_untrained_layer_and_is_explained(get_run, small_data):
    run = get_run(INTERMEDIATE)
    model = FusionModel.load_from_checkpoint(run)
    # EfficientNet-B0 without its classifier, the MLP's first layer, and the head.
    assert sum(parameter.numel() for parameter in model.parameters()) == 4_007_548 + 8_192 + 1_256_455
    with pytest.raises(UserError, match="has no classification layer"):
        FusionModel(late.Average, init_from=str(run)).configure_model()
    output = run_cli("explain", "--ckpt_path", run, "--data.root", small_data, "--examples", 1, "--out", "explain")
    assert "attention lies on the headset's half" in output
    assert "Grad-CAM" in Path("explain/explain.html").read_text(encoding="utf-8")


def test_rescore_scores_the_imports_and_fuses_the_best_image_model(get_run, small_data):
    best_image = import_model(get_keras_path("image"), "affectnet", name="image_affectnet")
    runs = [str(run) for run in (get_run("image"), best_image, get_run("lstm"))]
    options = "--split", "validation", "--out", "out", "--jobs", 1
    output = run_cli("rescore", "--data.root", small_data, "--runs", runs, *options)
    assert "combine authors_image_affectnet and authors_lstm" in output
    models = load_metrics(Path("out"))["models"]
    fusions = {"late_product_authors", "late_all_views_authors"}
    assert models.keys() == {"authors_image", "authors_image_affectnet", "authors_lstm", *fusions}
    assert all(model["paper"] is None for model in models.values())  # this is not EmoHeVRDB
    predictions = load_predictions(Path("out/authors_lstm/validation"))
    assert models["authors_lstm"]["accuracy"] == pytest.approx((predictions.label == predictions.predicted).mean())
    message = run_expecting_error("rescore", "--data.root", small_data, "--runs", "out/late_product_authors")
    assert "was not written by `import`" in message


class StepRecorder(lightning.Callback):
    """Records the losses. With `keras_epsilon`, Adam adds eps before its bias correction, as in Keras."""

    def __init__(self, keras_epsilon):
        self.keras_epsilon, self.losses = keras_epsilon, []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if self.keras_epsilon:
            optimizer.param_groups[0]["eps"] = 1e-7 / math.sqrt(1 - 0.999 ** (trainer.global_step + 1))

    def on_train_batch_end(self, trainer, model, outputs, *_):
        self.losses.append(outputs["loss"].item())


def train_without_dropout(name, run, keras_epsilon):
    """Return the trained network, the loss of each step, and the final probabilities of the first 8 samples."""
    features, labels = create_training_set(*(([63], 32) if name == "mlp" else ([1280, 128], 128)))
    features, labels = list(map(torch.from_numpy, features)), torch.from_numpy(labels)
    batches = [{"label": labels[rows], "encoded": [x[rows] for x in features]} for rows in split_rows(len(labels))]
    if name == "mlp":
        model = FeaModel(dropout=0, init_from=str(run))
        batches = [{"label": batch["label"], "fea": batch["encoded"][0]} for batch in batches]
    else:  # the head reads `encoded`, so the backbone does not run
        model = FusionModel(intermediate.CrossAttention, init_from=str(run))
        batches[0] |= {"image": torch.full((1, 3, 224, 224), 255), "fea": torch.ones(1, 63)}
    model.configure_model()
    network = getattr(model.network, "head", model.network)
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    recorder = StepRecorder(keras_epsilon)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[recorder], enable_model_summary=False, **options)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    return network, recorder.losses, network.eval()(*(x[:8] for x in features)).softmax(1).detach()


def split_rows(row_count):
    return torch.arange(row_count).chunk(STEP_COUNT)


@pytest.mark.parametrize("name", ["mlp", INTERMEDIATE])
def test_training_steps_equal_those_of_keras_apart_from_the_documented_deviations(get_run, name):
    expected = read_expected(f"{name}_training")
    _, losses, probabilities = train_without_dropout(name, get_run(name), keras_epsilon=True)
    np.testing.assert_allclose(losses, expected["losses"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(probabilities, expected["probabilities"], rtol=0, atol=1e-4)
