"""`fit` follows the recipe."""

import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import yaml
from custom_classes import Recorder
from helpers import (
    assert_same_weights,
    create_log,
    get_fusion_args,
    load_metrics,
    load_predictions,
    load_weights,
    run_cli,
    run_expecting_error,
)
from lightning import Trainer
from PIL import Image
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_fer import FeaModel
from lightning_fer.runs.history import TrainingHistory
from lightning_fer.schema import FEA_NAMES
from lightning_fer.utils.config_files import CONFIGS


def load_history(run_directory):
    return pd.read_csv(run_directory / "metrics.csv")


def test_mlp_training_matches_reference_torch_loop(data, tmp_path):
    fit = "fit", "--config", "mlp", "--data.root", data, "--model.dropout", 0, "--data.batch_size", 999
    run_cli(*fit, "--trainer.max_epochs", 1, "--out", "start")
    run_cli(*fit, "--trainer.max_epochs", 5, "--model.init_from", "start", "--out", "run")

    table = pd.read_csv(data / "emoji-hero-vr-db-sfea-as-csv/training_set.csv")
    fea, labels = torch.tensor(table[list(FEA_NAMES)].to_numpy(np.float32)), torch.tensor(table["Label"])
    reference = nn.Sequential(nn.Linear(63, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 7))
    reference.load_state_dict(dict(zip(reference.state_dict(), load_weights(tmp_path / "start").values(), strict=True)))
    inverse_counts, adam, losses = 1 / labels.bincount(), torch.optim.Adam(reference.parameters(), 1e-3, eps=1e-7), []
    for _ in range(5):
        sample_losses = nn.functional.cross_entropy(reference(fea), labels, reduction="none")
        loss = ((inverse_counts / inverse_counts.sum())[labels] * sample_losses).mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        losses.append(sample_losses.mean().item())
    np.testing.assert_allclose(load_history(tmp_path / "run")["train_loss"], losses, rtol=1e-5)
    torch.testing.assert_close(
        list(load_weights(tmp_path / "run", "last.ckpt").values()),
        list(reference.state_dict().values()),
        atol=2e-5,
        rtol=0,
    )


def test_best_epoch_is_kept_and_early_stopping_ends_run(trained, data, tmp_path):
    accuracy = load_history(trained / "mlp/version_0")["val_accuracy"]
    assert len(accuracy) == accuracy.idxmax() + 21
    for name in ("mlp", "image"):
        run_cli("validate", "--ckpt_path", trained / name, "--data.root", data, "--out", name, "--report", "false")
        rows = load_predictions(tmp_path / name)
        assert (rows["label"] == rows["predicted"]).mean() == pytest.approx(
            load_history(trained / name / "version_0")["val_accuracy"].max()
        )


def test_plateau_schedule_matches_keras():
    def get_lr_after(*losses):
        model = FeaModel(monitor="val_loss", plateau=2)
        model.trainer = Trainer(logger=False)
        model.configure_model()
        scheduler = model.configure_optimizers()["lr_scheduler"]["scheduler"]
        for loss in losses:
            scheduler.step(loss)
        return scheduler.get_last_lr()[0]

    assert get_lr_after(1, 1) == get_lr_after(1, 1, 0.9998) == 1e-3
    assert get_lr_after(1, 1, 1) == get_lr_after(0.1, 0.1, 0.09995) == pytest.approx(2e-4)
    assert get_lr_after(*[1] * 40) == 1e-6


def test_next_phase_does_not_start_from_collapsed_phase():
    def create_history(*accuracies):
        rows = ({"epoch": n, "phase": n // 2 + 1, "val_accuracy": accuracy} for n, accuracy in enumerate(accuracies))
        return TrainingHistory(tuple(rows))

    assert create_history(0.6, 0.8, 0.78, 0.7).find_phase_start_row()["epoch"] == 2
    assert create_history(0.6, 0.8, 0.5, 0.55).find_phase_start_row()["epoch"] == 1
    assert create_history(0.6, 0.8, 0.78, 0.7).find_best_row()["epoch"] == 1


def test_b0_trains_in_six_unfreezing_phases(data, tmp_path):
    output = run_cli(
        "fit",
        *("--config", "image", "--model.image_size", 32),
        "--model.epochs",
        "[2, 1, 1, 1, 1, 1]",
        "--model.backbone_lr_scale",
        0.5,
        "--data.root",
        data,
        "--out",
        "run",
        Recorder.flag(tmp_path),
    )
    epochs, scores = Recorder.read(tmp_path), load_history(tmp_path / "run")["val_accuracy"]
    assert [epoch["trainable"] for epoch in epochs[1:]] == [
        8_967,
        1_130_551,
        3_138_851,
        3_956_625,
        3_974_499,
        3_974_499,
    ]
    rates = [[rate / 2, rate] for rate in (1e-3, 1e-3, 1e-3, 1e-4, 1e-5, 1e-6)]
    np.testing.assert_allclose([epoch["rates"] for epoch in epochs[1:]], rates)
    assert [epoch["adam_steps"] for epoch in epochs] == [0, 4, 0, 0, 0, 0, 0]
    assert epochs[2]["start"] == epochs[scores[:2].idxmax()]["end"]
    assert output.count("best validation accuracy") == 6

    pretrained = timm.create_model("efficientnet_b0.ra_in1k", pretrained=True).state_dict()
    last = load_weights(tmp_path / "run", "last.ckpt")
    unchanged = {
        name
        for name, value in pretrained.items()
        if torch.equal(last.get(f"network.backbone.{name}", torch.empty(0)), value)
    }
    assert {name for name in pretrained if "bn" in name} <= unchanged
    assert "conv_stem.weight" not in unchanged


def test_custom_backbone_trains_from_yaml_and_local_weights(data, tmp_path):
    initial_weights = timm.create_model("resnet18", zero_init_last=False).state_dict()
    save_file(initial_weights, tmp_path / "weights.safetensors")
    options = {
        "backbone": "resnet18",
        "weights": "weights.safetensors",
        "train_from": ["fc", "layer4"],
        "epochs": [1, 1],
        "rates": [1e-3, 1e-4],
    }
    (tmp_path / "resnet.yaml").write_text(yaml.safe_dump({"model": {"init_args": options | {"image_size": 32}}}))
    fit = "fit", "--config", "image", "--config", "resnet.yaml", "--data.root", data
    assert "'blocks.6' matches no layer" in run_expecting_error(*fit, "--model.train_from", "[fc, blocks.6]")
    run_cli(*fit, "--out", "run")
    last = load_weights(tmp_path / "run", "last.ckpt")
    assert torch.equal(last["network.backbone.conv1.weight"], initial_weights["conv1.weight"])
    assert not torch.equal(last["network.backbone.layer4.0.conv1.weight"], initial_weights["layer4.0.conv1.weight"])


def test_image_configs_differ_only_in_documented_options():
    image, short, paper = (
        yaml.safe_load((CONFIGS / f"image{suffix}.yaml").read_text())["model"]["init_args"]
        for suffix in ("", "_short", "_paper")
    )
    assert short == image | {"epochs": [5, 5, 5, 5, 10, 2]}
    assert paper == image | {"backbone_lr_scale": 1.0, "backbone": "tf_efficientnet_b0.aa_in1k"}


def test_fusion_training_leaves_part_weights_identical(trained, data, tmp_path):
    fit = (
        "fit",
        "--config",
        "intermediate_concat",
        "--data.root",
        data,
        "--trainer.max_epochs",
        1,
        *get_fusion_args(trained),
    )
    run_cli(*fit, "--model.image_ckpt", trained / "image_plus", "--model.live", "true", "--out", "live")
    runs = [
        (directory, "image")
        for directory in (*trained.glob("late_*/version_0"), *trained.glob("intermediate_*/version_0"))
    ]
    assert len(runs) == 12
    for directory, image in (*runs, (tmp_path / "live", "image_plus")):
        fusion = load_weights(directory, "last.ckpt")
        for part, name in (("image", image), ("fea", "lstm" if "lstm" in directory.parent.name else "mlp")):
            for key, value in load_weights(trained / name / "version_0").items():
                if not key.startswith("fea_regression."):  # only training uses it
                    assert torch.equal(fusion[key.replace("network.", f"network.{part}.", 1)], value)


def test_late_average_is_mean_of_part_predictions(trained):
    image, mlp, average = (
        load_predictions(trained / name / "version_0/test").set_index("sample").filter(like="p_")
        for name in ("image", "mlp", "late_average")
    )
    np.testing.assert_allclose(average, (image.to_numpy() + mlp.loc[image.index].to_numpy()) / 2, atol=1e-4)


def test_cached_and_live_features_train_equally(trained, data, tmp_path):
    no_augmentation = "{flip: false, shift: 0, rotation: 0, zoom: 0, contrast: 0, brightness: 0}"
    fit = (
        "fit",
        "--config",
        "late_concat",
        "--data.root",
        data,
        *get_fusion_args(trained),
        "--model.cache",
        "cache",
        "--trainer.max_epochs",
        3,
    )
    fit += "--data.augmentation", no_augmentation, "--model.draws", 1, "--model.lr", 0.05
    run_cli(*fit, "--out", "cached")
    run_cli(*fit, "--model.live", "true", "--out", "live")
    pd.testing.assert_frame_equal(
        *(load_history(tmp_path / name)[["train_loss", "val_loss"]] for name in ("cached", "live")), rtol=0.01
    )


def test_feature_cache_is_reused_and_invalidated(trained, data_copy, tmp_path):
    cache = shutil.copytree(trained / "cache", tmp_path / "cache")
    fit = (
        "fit",
        "--config",
        "late_concat",
        "--data.root",
        data_copy,
        *get_fusion_args(trained),
        "--model.cache",
        cache,
        "--trainer.max_epochs",
        1,
    )

    def count_new_cache_files(*options):
        before = set(cache.glob("*.safetensors"))
        run_cli(*fit, *options)
        return len(set(cache.glob("*.safetensors")) - before)

    assert count_new_cache_files("--seed_everything", 1) == 0
    assert count_new_cache_files("--model.draws", 1) == 1
    Image.new("RGB", (224, 224), "red").save(next(data_copy.glob("*-si/validation_set/*/*.jpg")))
    assert count_new_cache_files() == 1
    assert count_new_cache_files("--model.draws", 1, "--model.image_ckpt", trained / "image_plus") == 2


def test_fine_tuning_keeps_weights_of_shared_classes(trained, tmp_path):
    create_log().replace({"Smile": "Happiness"}).to_csv("log.csv", index=False)
    run_cli(
        "fit",
        "--config",
        "mlp",
        "--data.root",
        "log.csv",
        "--model.init_from",
        trained / "mlp",
        "--model.lr",
        1e-12,
        "--trainer.max_epochs",
        1,
        "--out",
        "run",
    )
    old, new = load_weights(trained / "mlp/version_0"), load_weights(tmp_path / "run")
    torch.testing.assert_close(new["network.first.weight"], old["network.first.weight"])
    torch.testing.assert_close(new["network.classifier.weight"][1], old["network.classifier.weight"][3])


def test_standardize_and_mirror_train_and_are_reported_as_beyond_paper(log_run, tmp_path):
    data_args = "--data.root", log_run / "log.csv"
    run_cli(
        "fit", "--config", "mlp", *data_args, "--model.standardize", "true", "--model.mirror", "true", "--out", "run"
    )
    run_cli("test", "--ckpt_path", "run", *data_args)
    assert load_metrics(tmp_path / "run/test")["models"]["mlp"]["section"] == "beyond"
    mirror = {"BrowLowererL": "BrowLowererR", "LipCornerPullerL": "LipCornerPullerR"}
    create_log(seed=3).rename(columns=mirror | {right: left for left, right in mirror.items()}).to_csv(
        "mirrored.csv", index=False
    )
    for directory, is_mirror_invariant in ((tmp_path / "run", True), (log_run / "run", False)):
        run_cli("predict", "--ckpt_path", directory, "--data.root", "mirrored.csv", "--out", "out")
        rows = load_predictions(tmp_path / "out")
        assert ((rows["predicted"] == rows["label"]).mean() > 0.75) == is_mirror_invariant


def test_loggers_and_callbacks_do_not_change_weights(trained, data, tmp_path):
    logger = "{class_path: lightning.pytorch.loggers.TensorBoardLogger, init_args: {save_dir: boards}}"
    run_cli(
        "fit",
        "--config",
        "mlp",
        "--data.root",
        data,
        "--out",
        "run",
        "--trainer.logger",
        logger,
        "--trainer.callbacks",
        "LearningRateMonitor",
        "--trainer.callbacks+=ModelCheckpoint",
    )
    (log_directory,) = (tmp_path / "boards").glob("*/version_0")
    settings = yaml.safe_load((log_directory / "hparams.yaml").read_text())
    assert (settings["hidden"], settings["lr"], settings["batch_size"]) == ([128, 64], 1e-3, 32)
    events = EventAccumulator(str(log_directory)).Reload()
    logged = [event.value for event in events.Scalars("val_macro_f1")]
    np.testing.assert_allclose(logged, load_history(tmp_path / "run")["val_macro_f1"], rtol=1e-6)
    assert b"| anger |" in events.Tensors("val_confusion/text_summary")[-1].tensor_proto.string_val[0]
    assert [file.parent for file in tmp_path.rglob("epoch=*.ckpt")] == [tmp_path / "run/checkpoints"]
    assert_same_weights(
        load_weights(tmp_path / "run", "last.ckpt"), load_weights(trained / "mlp/version_0", "last.ckpt")
    )
