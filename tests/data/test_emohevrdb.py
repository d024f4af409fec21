"""EmoHeVRDB's layout: reading, validation, and synthetic data."""

import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_same_weights,
    get_shared_path,
    load_metrics,
    load_predictions,
    load_weights,
    run_cli,
    run_expecting_error,
)

from lightning_fer.data.config import DataConfig
from lightning_fer.data.examples import Examples
from lightning_fer.data.reading import read_samples
from lightning_fer.data.synthetic import _generate_reenactments
from lightning_fer.schema import FEA_NAMES, is_emohevrdb

IMAGES, JSON, CSV = (f"emoji-hero-vr-db-{name}" for name in ("si", "sfea", "sfea-as-csv"))
FIT_MLP = ("fit", "--config", "mlp", "--trainer.max_epochs", 2)


def test_json_tree_and_both_csv_versions_train_the_same_model(data_copy, tmp_path):
    run_cli(*FIT_MLP, "--data.root", data_copy / JSON, "--out", "json")
    run_cli(*FIT_MLP, "--data.root", data_copy / CSV, "--out", "csv")
    for file in (data_copy / CSV).glob("*.csv"):
        numbered = pd.read_csv(file).rename(columns={name: f"FEA_{n}" for n, name in enumerate(FEA_NAMES)})
        numbered.sample(frac=1, random_state=0).to_csv(file, index=False)
    shutil.rmtree(data_copy / JSON)
    run_cli(*FIT_MLP, "--data.root", data_copy, "--out", "numbered")
    assert_same_weights(load_weights(tmp_path / "json"), load_weights(tmp_path / "csv"))
    assert_same_weights(load_weights(tmp_path / "json"), load_weights(tmp_path / "numbered"))


def test_images_and_feas_are_paired_by_id_when_files_are_missing(data_copy):
    next((data_copy / IMAGES).glob("training_set/Fear/*-0.jpg")).unlink()
    next((data_copy / JSON).glob("training_set/Anger/*.json")).unlink()
    pairs = Examples.from_samples(
        read_samples(DataConfig(str(data_copy)), {"image", "fea"}), ("image", "fea")
    ).drop_incomplete()
    vectors = {file.stem: json.loads(file.read_text()) for file in (data_copy / JSON).rglob("*.json")}
    images = [file for file in (data_copy / IMAGES).rglob("*.jpg") if file.stem[:-2] in vectors]
    assert sorted(pairs.table["image"]) == sorted(map(str, images))
    for image, vector in zip(pairs.table["image"], pairs.fea, strict=True):
        np.testing.assert_array_equal(vector, np.float32(vectors[image.rpartition("/")[2][:-6]]))


def test_unrelated_files_and_image_sequences_are_skipped(data_copy):
    before = run_cli("inspect", "--data.root", data_copy)
    image = next((data_copy / IMAGES).rglob("*.jpg"))
    for name in (".DS_Store", f"._{image.name}", "Thumbs.db"):
        image.with_name(name).write_text("stray")
    shutil.copytree(image.parent, image.parents[1] / "__MACOSX")
    shutil.copytree(data_copy / IMAGES, data_copy / "emoji-hero-vr-db-di")
    assert run_cli("inspect", "--data.root", data_copy) == before
    assert "No problems found" in before
    assert "not EmoHeVRDB" in before
    assert "only sequences of images" in run_expecting_error(
        "inspect", "--data.root", data_copy / "emoji-hero-vr-db-di"
    )


@pytest.mark.parametrize("command", [("inspect",), ("reproduce", "--stages", "[mlp, image]", "--out", "runs")])
def test_one_error_lists_all_problems_with_their_files(data_copy, tmp_path, command):
    short, nan, large, misfiled, copied = sorted((data_copy / JSON).glob("training_set/Neutral/*.json"))[:5]
    short.write_text(json.dumps([0.5] * 62))
    nan.write_text(json.dumps([float("nan")] * 63))
    large.write_text(json.dumps([1.5] * 63))
    misfiled = misfiled.rename(misfiled.parents[1] / "Anger" / misfiled.name)
    shutil.copy(copied, copied.parents[1] / "Sadness")
    truncated = next((data_copy / IMAGES).glob("validation_set/*/*.jpg"))
    truncated.write_bytes(truncated.read_bytes()[:3000])
    wrong_split = shutil.copy(large, data_copy / JSON / "training_set/Anger/1700000000000-0-2-1-1-0.json")

    lines = run_expecting_error(*command, "--data.root", data_copy).splitlines()
    for file, cause in (
        (short, "62 values"),
        (nan, "NaN"),
        (large, "outside [0, 1]"),
        (misfiled, "its id says neutral"),
        (copied, "duplicate"),
        (truncated, "unreadable"),
        (wrong_split, "Participant 2 is in two splits"),
    ):
        assert any(file.name in line and cause in line for line in lines), cause
    assert not (tmp_path / "runs").exists()


def test_views_option_selects_one_view(trained, data, tmp_path):
    run_cli(
        "test",
        "--ckpt_path",
        trained / "image",
        "--data.root",
        data,
        "--data.views",
        "side",
        "--out",
        "side",
        "--report",
        "false",
    )
    all_views = load_predictions(trained / "image/version_0/test")
    expected = all_views[all_views["view"] == "side"].reset_index(drop=True)
    pd.testing.assert_frame_equal(load_predictions(tmp_path / "side"), expected, atol=1e-4)


def test_output_inside_the_data_directory_is_rejected(data_copy):
    assert "inside the data directory" in run_expecting_error(
        *FIT_MLP, "--data.root", data_copy, "--out", data_copy / "run"
    )
    (data_copy / IMAGES / "SYNTHETIC").unlink()
    assert "did not write" in run_expecting_error("synth", "--out", data_copy)


def test_full_scale_synthetic_data_has_the_real_sample_counts():
    reenactments = list(_generate_reenactments(1, 0))
    training = [reenactment for reenactment in reenactments if reenactment.directory.parts[0] == "training_set"]
    assert list(Counter(reenactment.emotion for reenactment in training if reenactment.has_fea).values()) == [
        66,
        102,
        105,
        191,
        197,
        131,
        172,
    ]
    assert Counter(reenactment.directory.parts[0] for reenactment in reenactments) == {
        "training_set": 1015,
        "validation_set": 385,
        "test_set": 378,
    }


def test_synth_is_deterministic_for_a_seed(data, tmp_path):
    def read_static_files(root):
        """Only the static subsets, which do not depend on --sequences."""
        return {file.relative_to(root): file.read_bytes() for file in root.glob("*-db-s*/**/*.*")}

    run_cli("synth", "--out", "same", "--scale", 0.05)
    run_cli("synth", "--out", "other", "--scale", 0.05, "--seed", 1)
    assert read_static_files(tmp_path / "same") == read_static_files(data)
    assert not set(read_static_files(tmp_path / "other").values()) & set(read_static_files(data).values())


def test_synthetic_results_are_flagged_and_omit_the_papers_scores(trained):
    assert load_metrics(trained)["synthetic"]
    assert all(model["paper"] is None for model in load_metrics(trained)["models"].values())
    for file in (trained / "report.html", *trained.glob("tables/*")):
        assert "Synthetic data" in file.read_text(encoding="utf-8"), file


def test_real_test_set_is_recognized():
    ids = pd.read_csv(get_shared_path("authors-predictions") / "fea.csv")["sample"]
    assert is_emohevrdb(ids)
    assert not is_emohevrdb(ids[1:])
