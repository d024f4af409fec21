"""Training from CUDA graphs, against eager training."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import distributed

from lightning_fer import ImageData, ImageModel
from lightning_fer.data.augmentation import Augmentation
from lightning_fer.networks.image import ImageClassifier

pytestmark = pytest.mark.gpu

# Without dropout. Each epoch ends in a validation, and the trainable layers change after the second.
MODEL_OPTIONS = {
    "backbone": "efficientnet_b0.ra_in1k",
    "train_from": ["classifier", "all"],
    "epochs": [2, 2],
    "rates": [1e-3, 1e-3],
    "dropout": 0,
    "stochastic_depth": 0,
    "image_size": 64,
    "optimizer": partial(torch.optim.SGD, momentum=0.9),  # Adam would amplify the rounding of tiny gradients
}
STEP_COUNT = 16  # 102 images in batches of 32, 32, 32 and 6


class WeightRecorder(Callback):
    """The weights at the start and the end of training, before the best epoch's are restored."""

    def on_train_start(self, trainer, model):
        self.initial = torch.cat([value.flatten().double() for value in model.state_dict().values()])

    def on_train_end(self, trainer, model):
        self.update = torch.cat([value.flatten().double() for value in model.state_dict().values()]) - self.initial


def run_training(data, cuda_graphs, model_options=(), trainer_options=(), model_class=ImageModel, augmentation=None):
    """Returns the change of the weights, the losses by epoch, and the number of graph replays."""
    seed_everything(0)
    model = model_class(**MODEL_OPTIONS | dict(model_options), cuda_graphs=cuda_graphs)
    recorder, trainer_options = WeightRecorder(), copy.deepcopy(dict(trainer_options))
    callbacks = [*trainer_options.pop("callbacks", []), recorder]
    trainer = Trainer(
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=callbacks,
        **trainer_options,
    )
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replay_mock:
        trainer.fit(model, ImageData(root=data, augmentation=augmentation))
    if distributed.is_initialized():
        distributed.destroy_process_group()
    losses = [row[name] for row in model.card.history.rows for name in ("train_loss", "val_loss")]
    return recorder.update, losses, replay_mock.call_count


def assert_matches_eager(data, tolerance=1e-3, **options):
    """Returns the number of graph replays."""
    expected_update, expected_losses, eager_replay_count = run_training(data, False, **options)
    update, losses, replay_count = run_training(data, True, **options)
    assert eager_replay_count == 0
    assert (update - expected_update).norm() < tolerance * expected_update.norm()
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    return replay_count


@pytest.fixture(autouse=True)
def _use_exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="fp32"),
        pytest.param({"trainer_options": {"precision": "16-mixed"}, "tolerance": 0.03}, id="fp16"),
        pytest.param({"model_options": {"optimizer": None, "rates": [1e-3, 1e-5]}, "tolerance": 0.02}, id="adamw"),
        pytest.param({"trainer_options": {"accumulate_grad_batches": 3}}, id="accumulation"),
        pytest.param({"trainer_options": {"gradient_clip_val": 0.05}}, id="clipping"),
        pytest.param({"trainer_options": {"strategy": "ddp", "accumulate_grad_batches": 2}}, id="ddp"),
        pytest.param({"trainer_options": {"callbacks": [EMAWeightAveraging(decay=0.5)]}}, id="ema"),
        pytest.param({"model_options": {"learn_batchnorm": True}}, id="batchnorm"),
        pytest.param({"model_options": {"backbone": "convnext_atto.d2_in1k"}}, id="convnext"),
        pytest.param({"model_options": {"backbone": "test_resnet", "pretrained": False}}, id="resnet"),
        pytest.param({"model_options": {"backbone": "test_vit", "pretrained": False}}, id="vit"),
    ],
)
def test_graphed_training_matches_eager_training(data, options, capsys):
    replay_count = assert_matches_eager(data, **options)
    assert replay_count >= 2 * (STEP_COUNT - 2)  # a forward and a backward graph, but for one step of each phase
    assert "without CUDA graphs" not in capsys.readouterr().out


def test_graph_replay_matches_eager_augmentation_and_dropout(data):
    # With learn_batchnorm the last batch has its own graph, and so random tensors of the eager shapes.
    model_options = {"dropout": 0.2, "stochastic_depth": 0.2, "learn_batchnorm": True}
    assert assert_matches_eager(data, model_options=model_options, augmentation=Augmentation()) > 2 * STEP_COUNT


class TwoViewModel(ImageModel):
    def training_step(self, batch, batch_idx):
        mirrored_logits = self(batch["image"].flip(3))
        return super().training_step(batch, batch_idx) + self.compute_loss(mirrored_logits, batch)


def test_two_forward_passes_before_backward_match_eager(data):
    assert assert_matches_eager(data, model_class=TwoViewModel) > 0


class DropoutSchedule(Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        model.network.dropout.p = 1.0 if batch_idx >= 2 else 0.0


def test_attribute_change_within_epoch_takes_effect(data):
    assert assert_matches_eager(data, trainer_options={"callbacks": [DropoutSchedule()]}) > 0


class StepDependentModel(ImageModel):
    def forward(self, image):
        return super().forward(image) * (1 + self.global_step % 2)


class StepDependentHook(Callback):
    def on_train_start(self, trainer, model):
        model.network.classifier.register_forward_hook(lambda _, __, output: output * (1 + trainer.global_step % 2))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model_class": StepDependentModel}, "StepDependentModel has a user-defined forward"),
        ({"trainer_options": {"callbacks": [StepDependentHook()]}}, "the network has module hooks"),
    ],
)
def test_user_code_in_the_forward_pass_runs_eagerly(data, options, reason, capsys):
    assert assert_matches_eager(data, **options) == 0
    assert capsys.readouterr().out.count(f"Training without CUDA graphs: {reason}.") == 1


@pytest.mark.parametrize("synchronize", [lambda logits: logits.sum().item(), lambda _: torch.cuda.synchronize()])
def test_uncapturable_network_runs_eagerly(data, synchronize, capsys):
    def forward_head(network, features):
        logits = network.classifier(network.dropout(features))
        synchronize(logits)
        return logits

    with mock.patch.object(ImageClassifier, "forward_head", forward_head):
        assert assert_matches_eager(data, model_options={"dropout": 0.2}) == 0
    assert capsys.readouterr().out.count("Training without CUDA graphs: the network cannot be captured") == 1
    assert assert_matches_eager(data) > 0  # the failure has left the process intact
