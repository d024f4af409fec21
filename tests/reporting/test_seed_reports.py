"""Reports of several seeds and settings, of trials, and tables for a paper."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_log, load_metrics, run_cli, run_expecting_error, write_log

from lightning_fer.evaluation.metadata import PredictionMetadata

LABELS = np.array(["frown", "smile"] * 20)


def write_run(directory, name, wrong_rows, **metadata):
    """Four participants with ten samples each. Wrong predictions are less confident than right ones."""
    smile = np.where(np.isin(np.arange(40), wrong_rows), 0.4, 0.9)
    smile = np.where(LABELS == "smile", smile, 1 - smile)
    rows = {"sample": [f"s{row}" for row in range(40)], "participant": np.arange(40) // 10, "label": LABELS}
    Path(directory).mkdir()
    pd.DataFrame(rows).assign(p_frown=1 - smile, p_smile=smile).to_csv(Path(directory, "predictions.csv"), index=False)
    PredictionMetadata(name, **{"inputs": ["fea"], "parameters": 1, "validation_accuracy": 0.5} | metadata).write(
        Path(directory)
    )
    return directory


@pytest.fixture
def seed_runs():
    """Two seeds at 90% and 80%, whose ensemble is always right, and a lower-face run at 50%."""
    lower_face = {"seed_everything": 1, "data": "other digest", "data.features": ["lower_face"]}
    return [
        write_run("first", "mlp", range(4), seed=1, recipe="all", settings={"seed_everything": 1, "data": "digest"}),
        write_run(
            "second", "mlp", range(4, 12), seed=2, recipe="all", settings={"seed_everything": 2, "data": "digest"}
        ),
        write_run("lower", "mlp", range(20), seed=1, recipe="lower", settings=lower_face),
    ]


def test_seeds_are_one_model_named_by_its_differing_settings(seed_runs):
    printed = run_cli("report", *seed_runs, "--out", "out")
    results = load_metrics(Path("out"))
    assert {name: model["accuracy"] for name, model in results["models"].items()} == pytest.approx(
        {"mlp (features default)": 0.85, "mlp (features lower_face)": 0.5, "mlp (features default) ensemble": 1}
    )
    assert "mlp (features default) reaches 85.00% test accuracy, as the mean of 2 seeds" in printed
    (pair,) = results["comparisons"]
    assert (pair["difference"], pair["only_b"], pair["neither"]) == pytest.approx((-0.35, 14, 6))


def test_names_are_given_for_each_model_or_for_each_file(seed_runs):
    run_cli("report", *seed_runs, "--names", "[whole_face, lower]", "--out", "models")
    assert list(load_metrics(Path("models"))["models"]) == ["whole_face", "lower", "whole_face ensemble"]
    assert r"whole\_face &" in Path("models/tables/summary.tex").read_text()
    run_cli("report", *seed_runs, "--names", "[a, b, c]", "--out", "files")
    assert [model["accuracy"] for model in load_metrics(Path("files"))["models"].values()] == [0.9, 0.8, 0.5]
    assert "needs 2 different names" in run_expecting_error("report", *seed_runs, "--names", "[a]")


def test_adjacent_trials_of_one_class_are_separate_clips(log_run):
    write_log(create_log(1, seed=4).assign(Participant="new").drop(columns="Label"), "log.csv")
    Path("events.csv").write_text("onset,duration,label\n0,0.6,Smile\n0.6,0.6,Smile\n1.2,1.2,Frown\n2.4,1.2,Rest\n")
    options = "--ckpt_path", log_run / "run", "--data.root", "log.csv", "--data.events", "events.csv"
    run_cli("test", *options, "--out", "out")
    model = load_metrics(Path("out"))["models"]["mlp"]
    assert (model["clips"], model["clip_accuracy"]) == (4, 0.75)  # the last trial shows an open jaw


def test_report_of_many_models_is_fit_for_a_paper():
    runs = [
        write_run("mlp", "mlp", range(10)),
        write_run("plus", "fea_plus", range(8), section="beyond", validation_accuracy=0.6),
        write_run("image", "image", range(2), inputs=["image"], validation_accuracy=0.7),
        write_run("svm", "svm", range(12), parameters=None),
        write_run("own", "my_wide_mlp", range(14), validation_accuracy=0.55),
    ]
    run_cli("report", *runs, "--out", "out")
    page, latex = Path("out/report.html").read_text(), Path("out/tables/summary.tex").read_text()
    assert page.index("figures/confusion_") < page.index("figures/agreement_")
    assert "figures/agreement_mlp_vs_image<" in page
    pair = load_metrics(Path("out"))["comparisons"][0]
    assert pair["difference_ci"] != pair["difference_ci_participants"]
    low, high = (0 - 100 * bound for bound in reversed(pair["difference_ci_participants"]))
    assert f"Against mlp: +20.00 points (95% interval by participant: {low:.1f} to {high:.1f})" in page
    text = re.sub(r"<[^>]*>", "", page) + "".join(path.read_text() for path in Path("out/tables").iterdir())
    assert not re.findall(r"\b(reenactment|view|frame|clip|seed)", text, re.IGNORECASE)

    rows = {line.split(" & ")[0]: line for line in latex.splitlines() if " & " in line}
    assert list(rows) == ["Model", "MLP", "Image model", "SVM", "My wide MLP", "MLP+"]
    assert [name for name in rows if r"\textbf" in rows[name]] == ["Image model"]
    assert r"\textbf{95.00}" in rows["Image model"]
    assert "on the test set (40 samples of 4 participants)" in latex
