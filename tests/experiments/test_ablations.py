"""`--variants` and `--seeds`, overlay configs, and the manual's page about them."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import (
    TESTS,
    TINY_BACKBONE,
    assert_same_weights,
    create_log,
    load_metrics,
    load_predictions,
    load_weights,
    run_cli,
    run_expecting_error,
    write_log,
)

from lightning_fer.data.config import DataConfig
from lightning_fer.errors import UserError
from lightning_fer.experiments.plan import Plan
from lightning_fer.experiments.variants import plan_variants
from lightning_fer.reporting import figures
from lightning_fer.utils.config_files import CONFIGS

ONE_EPOCH = "--trainer.max_epochs", 1


@pytest.fixture(autouse=True)
def _skip_model_figures(monkeypatch):
    """Other tests cover them, and here they would be built for each variant and ensemble."""
    for name in ("plot_confusion", "plot_training_curves", "plot_reliability", "plot_agreement"):
        monkeypatch.setattr(figures, name, lambda _: None)


def compute_accuracy(directory):
    rows = load_predictions(directory)
    return (rows["label"] == rows["predicted"]).mean()


def list_runs(out):
    return sorted(path.parent.relative_to(out).as_posix() for path in Path(out).rglob("version_*"))


def test_manual_goes_from_data_to_a_latex_table(data):
    page = (TESTS.parent / "docs/ablations.md").read_text(encoding="utf-8")
    Path("DATA").symlink_to(data)
    for name, content in re.findall(r"ave this as `(.*?)`.*?```\w+\n(.*?)```", page, re.S):
        Path(name).write_text(content, encoding="utf-8")
    (command,) = re.findall(r"```sh\nlightning-fer (.*)\n```", page)
    run_cli(*shlex.split(command))

    out = Path("runs/ablation")
    table = pd.read_csv(out / "tables/ablation.csv", index_col="Variant")
    latex = (out / "tables/ablation.tex").read_text(encoding="utf-8")
    directories = {"Base": out, "Lower face": out / "variants/lower_face", "No dropout": out / "variants/no_dropout"}
    assert list(table.index) == list(directories)
    means = {}
    for name, directory in directories.items():
        scores = [
            100 * compute_accuracy(directory / seed / "mlp/version_0/test") for seed in ("", "seed_43", "seed_44")
        ]
        means[name] = np.mean(scores)
        assert re.search(rf"& {name} & 3 & .*{means[name]:.2f} \$\\pm\$ {np.std(scores, ddof=1):.2f}", latex)
        if name != "Base":
            assert table["Difference"][name] == pytest.approx(means[name] - means["Base"], abs=0.006)
            assert table["95% CI low"][name] <= table["Difference"][name] <= table["95% CI high"][name]
    assert rf"\textbf{{{max(means.values()):.2f} " in latex
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, capture_output=True)


def test_variant_trains_only_the_parts_that_it_changes(data):
    Path("tiny.yaml").write_text(json.dumps({"model": TINY_BACKBONE | {"epochs": [1, 0, 0, 0, 0, 0]}}))
    Path("variants.yaml").write_text("Side: {data.views: side}")
    options = "--stages", "late_average", "--image", "tiny.yaml", "--variants", "variants.yaml", *ONE_EPOCH
    run_cli("reproduce", "--data.root", data, *options, "--out", "out")
    assert list_runs("out") == ["late_average", "mlp", "tiny", "variants/side/late_average", "variants/side/tiny"]
    fusion, fea, image = (
        load_predictions(Path("out", directory, "version_0/test")).set_index("sample").filter(like="p_")
        for directory in ("variants/side/late_average", "mlp", "variants/side/tiny")
    )
    np.testing.assert_allclose(fusion, (image.to_numpy() + fea.loc[image.index].to_numpy()) / 2, atol=1e-3)
    side, base = (
        compute_accuracy(Path("out", directory, "tiny/version_0/test")) for directory in ("variants/side", "")
    )
    rows = {row["model"]: row for row in load_metrics(Path("out"))["ablation"]}
    assert rows["tiny (Side)"]["difference"] == pytest.approx(side - base)


def test_crossval_repeats_each_variant_over_seeds():
    write_log(create_log(6, frames=16), "log.csv")
    name = "../=1 & <b>50%"
    Path("variants.yaml").write_text(json.dumps({name: {"data.train_participants": 1}}))
    options = "--config", "mlp", "--folds", 2, "--seeds", 2, *ONE_EPOCH, "--out", "out"
    run_cli("crossval", "--data.root", "log.csv", *options, "--variants", "variants.yaml")
    results = load_metrics(Path("out"))
    for model, directory in {"mlp": Path("out"), f"mlp ({name})": Path("out/variants/1_b_50")}.items():
        seeds = [
            pd.concat(load_predictions(directory / seed / f"fold_{fold}/mlp/version_0/test") for fold in (1, 2))
            for seed in ("", "seed_43")
        ]
        accuracies = [(rows["label"] == rows["predicted"]).mean() for rows in seeds]
        assert results["seeds"][model]["accuracy"]["values"] == pytest.approx(accuracies)
        clips = pd.concat(rows.filter(like="p_").groupby([rows["participant"], rows["label"]]).mean() for rows in seeds)
        clip_accuracy = np.mean(clips.idxmax(axis=1).str[2:] == clips.index.get_level_values("label"))
        assert results["models"][model]["clip_accuracy"] == pytest.approx(clip_accuracy)
    assert [row["train_participants"] for row in results["ablation"]] == [2, 1]
    assert "figures/learning_curve.pdf" in results["files"]
    assert "<b>" not in Path("out/report.html").read_text(encoding="utf-8")
    assert r"../=1 \& \textless{}b\textgreater{}50\% &" in Path("out/tables/ablation.tex").read_text(encoding="utf-8")

    run_cli("report", "out", "--out", "again")
    assert load_metrics(Path("again")) == results
    assert run_cli("crossval", "--data.root", "log.csv", *options).count("already finished") == 4
    run_cli("report", "out", "--out", "base")
    assert load_metrics(Path("base"))["seeds"] == {"mlp": results["seeds"]["mlp"]}


def test_variant_overrides_the_data_flags_of_networks_and_baselines(log_run):
    Path("grid.yaml").write_text("logistic_regression: {C: [1]}")
    Path("variants.yaml").write_text("No: {data.features: null, data.train_participants: 2}")
    data = "--data.root", log_run / "log.csv"
    options = "--stages", "[mlp, logistic_regression]", "--grids", "grid.yaml", "--variants", "variants.yaml"
    run_cli("reproduce", *data, "--data.features", "gaze", *options, *ONE_EPOCH, "--jobs", 1, "--out", "out")
    assert load_metrics(Path("out"))["models"]["logistic_regression (No)"]["importance"]["jaw open"]["JawDrop"] > 0
    run_cli("fit", "--config", "mlp", *data, *ONE_EPOCH, "--data.train_participants", 2, "--out", "separate")
    assert_same_weights(load_weights(Path("separate")), load_weights(Path("out/variants/no/mlp/version_0")))
    all_participants = "baselines", *data, "--config", "grid.yaml", "--jobs", 1, "--out", "out/variants/no"
    assert "already finished" not in run_cli(*all_participants)


def test_invalid_variants_fail_before_training(log_run):
    plan = Plan.from_names(["mlp"], "image", "mlp", "", {}, {})
    for content, message in {
        "[a, b]": "has no variants",
        "A: {model.lr: 1}\nA: {model.lr: 2}": "line 2: 'A' is the name of an earlier variant",
        "base: {model.lr: 1}": "the unchanged config",
        "A:": "line 1: 'A' sets no option",
        "A: {lr: 1}": "variant 'A': lr is not an option",
        "A: {model.dropuot: 0}": "The nearest is --model.dropout",
        "A: {data.views: side}": "data.views applies to none of the stages mlp",
        "A: {model.dropout: 0.2}": "changes none of the stages",
        "A: {data.split_seed: 1}": "would change the scored samples",
    }.items():
        Path("bad.yaml").write_text(content)
        with pytest.raises(UserError, match=f"bad.yaml.*{re.escape(message)}"):
            plan_variants(plan, "bad.yaml", DataConfig(""), Path())
    Path("bad.yaml").write_text("A: {data.train_participants: 9}")
    options = "--data.root", log_run / "log.csv", "--stages", "mlp", "--variants", "bad.yaml", "--out", "out"
    assert "mlp (A): --data.train_participants must be" in run_expecting_error("reproduce", *options)
    assert not Path("out").exists()


def test_packaged_variants_change_the_stages_that_they_concern():
    expected = {"augmentation": ["image"], "camera_views": ["image"], "face_regions": ["mlp"], "gaze": ["mlp"]}
    changed = {}
    plan = Plan.from_names(["mlp", "image"], "image", "mlp", "", {}, {})
    for path in (CONFIGS / "variants").iterdir():
        _, *variants = plan_variants(Plan({}, list(plan.stages), {}), path.stem, DataConfig(""), Path())
        changed[path.stem] = sorted({stage.name for variant in variants for stage in variant.stages})
    assert changed == expected | {"learning_curve": ["image", "mlp"]}


def test_overlay_equals_its_base_with_flags(log_run):
    data = "--data.root", log_run / "log.csv", *ONE_EPOCH
    Path("configs").mkdir()
    Path("configs/narrow.yaml").write_text("base: mlp\nmodel: {hidden: [9]}")
    Path("configs/fast.yaml").write_text("base: narrow.yaml\nmodel.lr: 0.1")
    Path("plain.yaml").write_text("model: {init_args: {hidden: [9], lr: 0.1}}")
    run_cli("fit", "--config", "mlp", *data, "--model.hidden", "[9]", "--model.lr", 0.1, "--out", "flags")
    run_cli("reproduce", *data, "--stages", "configs/fast.yaml", "--out", "out")
    assert_same_weights(load_weights(Path("flags")), load_weights(Path("out/fast/version_0")))
    assert "already finished" in run_cli("fit", "--config", "configs/fast.yaml", *data, "--out", "flags")

    expected = yaml.safe_load(Path("flags/config.yaml").read_text())["model"]
    for names, fea in ((["mlp", "plain.yaml"], "mlp"), (["late_average"], "plain.yaml")):
        stages = {stage.name: stage for stage in Plan.from_names(names, "image", fea, "", {}, {}).stages}
        assert stages["plain"].config["model"] == expected
    assert "add a line such as `base: mlp`" in run_expecting_error("crossval", *data, "--config", "plain.yaml")
    Path("loop.yaml").write_text("base: loop.yaml")
    assert "leads back to this file" in run_expecting_error("fit", "--config", "loop.yaml", *data)
