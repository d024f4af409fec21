"""Multi-process tests: on the CPU with gloo, and under the gpu marker with NCCL."""

import json

import pandas as pd
import pytest
import stock_ranks
import torch
from custom_classes import Recorder
from forked import run_on_ranks, run_under_torchrun
from helpers import (
    TINY_IMAGE,
    get_fusion_args,
    load_metrics,
    load_predictions,
    load_weights,
    run_cli,
)
from lightning import Trainer
from safetensors.torch import load_file

from lightning_fer import FeaData, FeaModel


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def get_device_args(request):
    def get_args(device_count):
        if request.param == "gpu" and torch.cuda.device_count() < device_count:
            pytest.skip(f"needs {device_count} GPUs")
        return "--trainer.accelerator", request.param, "--trainer.devices", device_count

    return get_args


def test_evaluation_on_three_ranks_counts_each_sample_once(trained, data_copy, tmp_path, get_device_args):
    next(data_copy.glob("*-si/test_set/*/*.jpg")).unlink()
    test = "test", "--ckpt_path", trained / "image", "--data.root", data_copy
    run_cli(*test, *get_device_args(1), "--out", "1")
    assert len(load_predictions(tmp_path / "1")) == 41
    run_on_ranks(*test, *get_device_args(3), "--out", "3")
    pd.testing.assert_frame_equal(load_predictions(tmp_path / "3"), load_predictions(tmp_path / "1"), atol=1e-5)
    distributed_scores, expected = (load_metrics(tmp_path / out)["models"]["image"] for out in ("3", "1"))
    for score in ("accuracy", "accuracy_ci", "macro_f1", "confusion"):
        assert distributed_scores[score] == expected[score]


def test_predict_under_torchrun_with_fewer_samples_than_ranks(trained, data, tmp_path, get_device_args):
    predict = "predict", "--ckpt_path", trained / "image", "--data.root", next(data.rglob("*.jpg"))
    run_cli(*predict, *get_device_args(1), "--out", "1")
    run_under_torchrun(*predict, *get_device_args(2), "--out", "2", rank_count=2)
    pd.testing.assert_frame_equal(load_predictions(tmp_path / "2"), load_predictions(tmp_path / "1"), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "rank_count"), [(("mlp",), 3), (("lstm", "--model.channel_dropout", 0, "--model.input_dropout", 0), 2)]
)
def test_multi_rank_training_matches_single_rank(data, tmp_path, get_device_args, model, rank_count):
    # 51 rows in batches of 25, 25 and 1: uneven shards, and an empty one.
    fit = (
        "fit",
        "--config",
        *model,
        "--data.root",
        data,
        "--model.dropout",
        0,
        "--data.batch_size",
        25,
        "--trainer.max_epochs",
        2,
    )
    run_cli(*fit, *get_device_args(1), "--out", "1")
    run_on_ranks(*fit, *get_device_args(rank_count), "--out", "ddp")
    torch.testing.assert_close(
        load_weights(tmp_path / "ddp", "last.ckpt"), load_weights(tmp_path / "1", "last.ckpt"), atol=1e-5, rtol=0
    )
    pd.testing.assert_frame_equal(pd.read_csv("ddp/metrics.csv"), pd.read_csv("1/metrics.csv"), atol=1e-5)


def test_ranks_have_distinct_random_states_and_equal_weights_in_six_phases(data, tmp_path, get_device_args):
    run_on_ranks(
        "fit", *TINY_IMAGE, "--data.root", data, "--data.batch_size", 101, *get_device_args(2), Recorder.flag(tmp_path)
    )
    first, second = (pd.DataFrame(Recorder.read(tmp_path, rank)) for rank in (0, 1))
    assert first["end"].nunique() == 6
    assert first["end"].equals(second["end"])
    assert (first["random"] != second["random"]).all()


def test_fusion_ranks_share_feature_cache_and_batchnorm(trained, data, tmp_path, get_device_args):
    fit = (
        "fit",
        "--config",
        "intermediate_bilinear",
        "--data.root",
        data,
        *get_fusion_args(trained),
        "--trainer.max_epochs",
        2,
        "--model.draws",
        2,
    )
    run_cli(*fit, *get_device_args(1), "--model.cache", "cache1")
    # 102 pairs leave a last batch of one.
    run_on_ranks(
        *fit, *get_device_args(2), "--model.cache", "cache2", "--data.batch_size", 101, Recorder.flag(tmp_path)
    )
    assert [epoch["end"] for epoch in Recorder.read(tmp_path, 0)] == [
        epoch["end"] for epoch in Recorder.read(tmp_path, 1)
    ]
    one, two = (
        {file.name: load_file(file)["features"].float() for file in tmp_path.glob(f"cache{n}/*.safetensors")}
        for n in (1, 2)
    )
    assert len(one) == 2
    torch.testing.assert_close(one, two, atol=0.05, rtol=0.05)


def test_learn_batchnorm_on_two_ranks_matches_single_rank(data, tmp_path, get_device_args):
    options = ["--model.backbone=test_efficientnet", "--model.pretrained=false", "--model.image_size=64"]
    options += [
        "--model.train_from=[all]",
        "--model.epochs=[1]",
        "--model.rates=[0.01]",
        "--model.learn_batchnorm=true",
    ]
    options += ["--model.dropout=0", "--model.stochastic_depth=0"]
    # 102 images leave a last batch of one, so that one rank has none.
    options += ["--model.optimizer=SGD", "--data.augmentation=[]", "--data.batch_size=101", "--trainer.precision=32"]
    run_cli("fit", "--config", "image", "--data.root", data, *options, *get_device_args(1), "--out", "1")
    run_on_ranks("fit", "--config", "image", "--data.root", data, *options, *get_device_args(2), "--out", "2")
    torch.testing.assert_close(load_weights(tmp_path / "2"), load_weights(tmp_path / "1"), atol=1e-3, rtol=1e-3)
    assert load_weights(tmp_path / "2")["network.backbone.bn1.num_batches_tracked"] == 2


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_stock_trainer_on_two_ranks_matches_single_rank(trained, data, tmp_path, strategy):
    """stock_ranks.py asserts the state inside each rank."""
    if strategy == "ddp":
        run_on_ranks(data, trained, function=stock_ranks.run_as_rank, rank_count=2)
    else:
        stock_ranks.run_with_spawned_ranks(data)
    model = FeaModel.load_from_checkpoint("mlp.ckpt")
    (expected,) = Trainer(logger=False, accelerator="cpu").test(model, FeaData(root=data), verbose=False)
    assert json.loads((tmp_path / "scores.json").read_text()) == pytest.approx(expected, abs=1e-6)


def test_end_to_end_fusion_trains_on_two_ranks(trained, data, tmp_path, get_device_args):
    """An intermediate head skips its parts' last layers, and the last batch leaves one rank without an example."""
    options = "--model.parts_lr_scale", 0.1, "--data.batch_size", 101, "--trainer.max_epochs", 1, "--out", "run"
    fit = "fit", "--config", "intermediate_concat", "--data.root", data, *get_fusion_args(trained), *options
    run_on_ranks(*fit, *get_device_args(2))
    tuned, initial = load_weights(tmp_path / "run"), load_weights(trained / "mlp/version_0")
    assert not torch.equal(tuned["network.fea.first.weight"], initial["network.first.weight"])
    assert torch.equal(tuned["network.fea.classifier.weight"], initial["network.classifier.weight"])
