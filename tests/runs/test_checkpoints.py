"""Checkpoints are self-contained, safe to load from untrusted sources, and validated."""

import shutil
import sys
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
import torch
from helpers import (
    create_log,
    get_fusion_args,
    load_metrics,
    load_predictions,
    run_cli,
    run_expecting_error,
)


def write_modified_checkpoint(run_directory, modify):
    content = torch.load(run_directory / "version_0/best.ckpt", weights_only=True)
    modify(content, content["lightning_fer"])
    torch.save(content, "modified.ckpt")
    return "modified.ckpt"


def test_fusion_checkpoint_is_self_contained(trained, data, tmp_path, monkeypatch):
    original = trained / "intermediate_cross_attention/version_0"
    assert str(trained).encode() not in (original / "best.ckpt").read_bytes()
    content = torch.load(original / "best.ckpt", weights_only=True)
    # With pretrained=True, an attempt to download the backbone fails offline.
    content["lightning_fer"]["parts"]["image"]["config"]["model"]["init_args"]["pretrained"] = True
    torch.save(content, "standalone.ckpt")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    assert "Cannot load the weights" in run_expecting_error("fit", "--config", "image", "--data.root", data)
    run_cli("test", "--ckpt_path", "standalone.ckpt", "--data.root", data)
    pd.testing.assert_frame_equal(
        load_predictions(tmp_path / "standalone-test"), load_predictions(original / "test"), atol=1e-5
    )
    assert (tmp_path / "standalone-test/report.html").is_file()


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_evaluation_without_checkpoint_is_rejected(data, command):
    assert "needs a trained model. Pass --ckpt_path" in run_expecting_error(
        command, "--config", "mlp", "--data.root", data
    )


def test_truncated_foreign_and_newer_checkpoints_are_rejected(trained, data, tmp_path):
    test = "test", "--data.root", data, "--ckpt_path"
    Path("partial.ckpt").write_bytes((trained / "mlp/version_0/best.ckpt").read_bytes()[:5000])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    assert "truncated" in run_expecting_error(*test, "partial.ckpt")
    assert "not a lightning-fer checkpoint" in run_expecting_error(*test, "foreign.ckpt")
    assert "newer" in run_expecting_error(
        *test, write_modified_checkpoint(trained / "mlp", lambda _, card: card.update(format=99))
    )
    assert "no checkpoint" in run_expecting_error(*test, "missing")


def test_loading_checkpoint_executes_and_imports_nothing(trained, data, tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "untrusted.py").write_text("class Head: ...")
    monkeypatch.syspath_prepend(tmp_path)
    for modify, cause in (
        (lambda content, _: content.update(extra=Payload()), "more than plain values"),
        (
            lambda _, card: card["config"]["model"]["init_args"].update(head={"class_path": "untrusted.Head"}),
            "not part of lightning-fer",
        ),
        (
            lambda _, card: card["config"]["model"]["init_args"].update(head="untrusted.Head"),
            "head has an unsafe value",
        ),
        (
            lambda _, card: card["parts"]["fea"]["config"]["model"].update(class_path="untrusted.Head"),
            "not part of lightning-fer",
        ),
    ):
        path = write_modified_checkpoint(trained / "late_average", modify)
        message = run_expecting_error("test", "--data.root", data, "--ckpt_path", path)
        assert path in message and cause in message
    assert "untrusted" not in sys.modules
    assert not (tmp_path / "ran").exists()


def test_custom_head_needs_one_class_and_one_yaml(trained, data, tmp_path):
    Path("maximum.yaml").write_text(
        "model: {class_path: FusionModel, init_args: {head: {class_path: custom_classes.Maximum}}}\n"
        "data: {class_path: PairedData}\n"
    )
    run_cli("fit", "--config", "maximum.yaml", "--data.root", data, *get_fusion_args(trained))
    test = "test", "--ckpt_path", "checkpoints/maximum", "--data.root", data, "--report", "false"
    assert "trust: [custom_classes.Maximum]" in run_expecting_error(*test)
    run_cli(*test, "--config", "maximum.yaml")
    assert len(load_predictions(tmp_path / "checkpoints/maximum/version_0/test")) == 42


def test_flags_and_data_must_match_checkpoint(trained, data, log_run):
    assert "model.hidden: stored value" in run_expecting_error(
        "test", "--ckpt_path", trained / "mlp", "--data.root", data, "--model.hidden", "[8]"
    )
    assert "the model's are anger" in run_expecting_error(
        "test", "--ckpt_path", trained / "mlp", "--data.root", log_run / "log.csv"
    )
    assert "The model takes image inputs" in run_expecting_error(
        "predict", "--ckpt_path", trained / "image", "--data.root", log_run / "log.csv"
    )


@pytest.mark.parametrize("name", ["mlp", "late_average"])
def test_scoring_training_participants_requires_allow_leakage(trained, data, tmp_path, name):
    test = "test", "--ckpt_path", trained / name, "--data.root", data, "--data.split", "{test: [1, 3]}", "--out", "out"
    assert "trained on the participants 3 " in run_expecting_error(*test)
    assert "Leakage" in run_cli(*test, "--allow_leakage")
    assert load_metrics(tmp_path / "out")["models"][name]["leaked"] == ["3"]


def test_leakage_through_fusion_part_or_fitted_head_is_detected(trained, data):
    split = "--data.split", "{train: [1, 2, 5, 6, 8, 9, 10, 13, 14], validation: [3, 4]}"
    assert "Leakage" in run_expecting_error(
        "fit", "--config", "late_concat", "--data.root", data, *get_fusion_args(trained), *split
    )
    assert "Leakage" in run_expecting_error(
        "test", "--ckpt_path", trained / "late_product", "--data.root", data, "--data.split", "{test: [2]}"
    )


def test_other_study_allows_reused_participant_ids(trained, tmp_path):
    run_cli("synth", "--out", "other", "--scale", 0.05, "--seed", 1)
    run_cli(
        "test",
        "--ckpt_path",
        trained / "mlp",
        "--data.root",
        "other",
        "--data.split",
        "{test: [3]}",
        "--other_study",
        "--out",
        "out",
        "--report",
        "false",
    )
    assert set(load_predictions(tmp_path / "out")["participant"]) == {"3"}


def test_results_on_different_data_use_a_new_directory(log_run, tmp_path):
    shutil.copytree(log_run / "run", "run")
    create_log(2, seed=9).to_csv("other.csv", index=False)
    for log in (log_run / "log.csv", "other.csv", log_run / "log.csv"):
        run_cli("test", "--ckpt_path", "run", "--data.root", log, "--report", "false", "--other_study")
    assert {directory.name: len(load_predictions(directory)) for directory in tmp_path.glob("run/test*")} == {
        "test": 47,
        "test-2": 94,
    }
