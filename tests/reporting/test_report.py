"""The `report` command."""

import csv
import re
from pathlib import Path

import pandas as pd
import pytest
from helpers import get_shared_path, load_metrics, run_cli, run_expecting_error

from lightning_fer.reporting.style import save_figure

HEADER = "sample,participant,view,label,predicted"
TABLE_III = [
    ["anger", "75.28", "62.04", "68.02", "+10.88"],
    ["disgust", "66.38", "71.30", "68.75", "+11.36"],
    ["fear", "76.52", "81.48", "78.92", "+18.14"],
    ["happiness", "80.92", "98.15", "88.70", "+1.10"],
    ["neutral", "84.75", "92.59", "88.50", "+12.87"],
    ["sadness", "91.11", "75.93", "82.83", "+5.41"],
    ["surprise", "90.72", "81.48", "85.85", "+4.11"],
    ["Average", "80.81", "80.42", "80.22", "+9.12"],
]


def write_lines(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return name


def read_cells(path):
    return list(csv.reader(path.read_text(encoding="utf-8").splitlines()))


def test_authors_predictions_reproduce_the_papers_scores(tmp_path):
    run_cli(
        "report", *(get_shared_path("authors-predictions") / f"{name}.csv" for name in ("image", "fea", "intermediate"))
    )
    results = load_metrics(tmp_path / "report")
    scores = {
        name: [round(100 * model[key], 2) for key in ("accuracy", "macro_f1")]
        for name, model in results["models"].items()
    }
    assert scores == {"image": [69.84, 70.06], "fea": [71.69, 71.10], "intermediate": [80.42, 80.22]}
    assert [round(100 * view["accuracy"], 2) for view in results["models"]["image"]["by_view"].values()] == [
        72.75,
        66.93,
    ]
    assert results["models"]["image"]["paper"]["accuracy"] == 0.6984
    pairs = {(pair["a"], pair["b"]): pair for pair in results["comparisons"]}
    assert [pairs["fea", "image"][key] for key in ("both", "only_a", "only_b", "neither")] == [414, 128, 114, 100]
    assert round(100 * pairs["fea", "image"]["oracle_accuracy"], 2) == 86.77
    for pair, interval in {
        ("fea", "image"): [-3.31, 6.88],
        ("intermediate", "fea"): [4.63, 12.83],
        ("intermediate", "image"): [7.54, 13.76],
    }.items():
        assert [100 * bound for bound in pairs[pair]["difference_ci"]] == pytest.approx(interval, abs=0.5)
    assert [row[:5] for row in read_cells(tmp_path / "report/tables/classes_intermediate.csv")[1:]] == TABLE_III


def test_html_report_is_self_contained_and_each_item_has_files(trained):
    page = (trained / "report.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    items = re.findall(r"<code>(.*?)</code>", page)
    assert {
        "figures/distribution",
        "figures/curves_image",
        "figures/agreement_mlp_vs_image",
        "tables/importance_svm",
        "tables/missing_inputs",
    } <= set(items)
    for item in items:
        for suffix in (".csv", ".md", ".tex") if item.startswith("tables") else (".pdf", ".png"):
            assert (trained / f"{item}{suffix}").stat().st_size


def test_models_are_selected_by_validation_accuracy(trained):
    results = load_metrics(trained)
    models = pd.DataFrame(results["models"]).T
    validation = models["validation_accuracy"].astype(float)
    assert (
        results["selected"] == validation[~validation.index.str.match("late_(product|all_views)|fusion_plus")].idxmax()
    )
    assert results["reference"] == "mlp"  # as in the paper's Tables II and III
    assert 3 <= len(results["comparisons"]) <= 12
    summary = (trained / "tables/summary.md").read_text(encoding="utf-8")
    assert re.search(r"Beyond the paper.*image\\_plus.*late\\_product †.*late\\_all\\_views †‡", summary, re.S)
    assert re.search(r"\*Sequences\*.*\n\| lstm .*\n\| sequence\\_plus .*\n\| late\\_product\\_lstm †", summary)
    pairs = {(pair["a"], pair["b"]): pair["n"] for pair in results["comparisons"]}
    assert pairs["lstm", "mlp"] == pairs["late_all_views_lstm", "late_all_views"] == 21
    assert pairs["late_product_lstm", "late_product"] == pairs["fusion_plus_sequence", "fusion_plus"] == 42


def test_predictions_in_another_csv_dialect_give_the_same_scores(tmp_path):
    clean = write_lines("clean.csv", f"{HEADER},p_a,p_b", "1,x,,a,a,0.75,0.25", "2,y,,b,a,0.6,0.4", "3,y,,b,b,0.1,0.9")
    saved = write_lines(
        "saved.csv",
        "\ufeffMy results",
        "P_B;P_A;Label;Sample",
        "0,9;0,1; B;3",
        "",
        "0,25;0,75;A;1",
        "0,4;0,6;B;2",
        ";;;",
    )
    run_cli("report", clean, saved, "--out", "out")
    first, second = load_metrics(tmp_path / "out")["models"].values()
    assert (first["confusion"], first["log_loss"]) == (second["confusion"], pytest.approx(second["log_loss"]))


def test_mismatched_files_report_their_differences():
    first = write_lines("first.csv", HEADER, "1,x,,a,a", "2,x,,b,b")
    assert "2 is b in first.csv and a in other.csv" in run_expecting_error(
        "report", first, write_lines("other.csv", HEADER, "1,x,,a,a", "2,x,,a,b")
    )
    printed = run_cli("report", first, write_lines("more.csv", HEADER, "2,x,,b,b", "3,x,,c,a", "4,x,,a,a"))
    assert "2 samples only in more (such as 3), and 1 samples only in first (such as 1)" in printed


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (("sample,predicted", "1,a"), "no column label"),
        ((HEADER,), "no rows"),
        ((HEADER, "1,x,,a,a", "1,x,,a,b"), "line 3: sample 1 is duplicated"),
        ((HEADER, "1,x,,0,anger"), "Use the same class names"),
        ((f"{HEADER},p_a,p_b", "1,x,,a,a,0.5,0.5", "2,x,,a,a,3.2,-1"), "line 3: the p_ columns"),
    ],
)
def test_invalid_predictions_file_is_rejected(tmp_path, lines, message):
    assert message in run_expecting_error("report", write_lines("bad.csv", *lines))
    assert not (tmp_path / "report").exists()


@pytest.mark.figures
def test_names_are_escaped_in_html_latex_and_csv(tmp_path):
    formula, markup = "=1+cmd|x", r"<script>$\frac{&_%"
    rows = write_lines("rows.csv", HEADER, f"1,{formula},,{formula},{formula}", f"2,{markup},,{markup},{formula}")
    run_cli("report", rows, "--names", '["../<b>$x^"]', "--out", "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "<b>" not in page
    assert r"&lt;script&gt;$\frac{&amp;_%" in page
    assert (
        r"\textless{}script\textgreater{}\$\textbackslash{}frac\{\&\_\%"
        in (tmp_path / "out/tables/classes_b_x.tex").read_text()
    )
    written = [cell for table in tmp_path.glob("out/tables/*.csv") for row in read_cells(table) for cell in row]
    assert f"'{formula}" in written
    assert formula not in written


def test_figures_from_worker_processes_equal_serial_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_fer.reporting.style.save_figure", save_figure)
    monkeypatch.setattr("lightning_fer.reporting.document.MIN_FIGURES_PER_PROCESS", 1)
    rows = write_lines("rows.csv", HEADER, "1,x,,$a$,$a$", "2,y,,b,$a$")
    contents = []
    for jobs in (1, 2):
        run_cli("report", rows, "--jobs", jobs, "--out", f"out{jobs}")
        paths = [tmp_path / f"out{jobs}/report.html", *tmp_path.glob(f"out{jobs}/figures/*.png")]
        contents.append({path.name: path.read_bytes() for path in paths})
        assert b"/Type3" not in (tmp_path / f"out{jobs}/figures/accuracy.pdf").read_bytes()
    assert len(contents[0]) > 2
    assert contents[0] == contents[1]
    assert "--jobs must be 1 or more" in run_expecting_error("report", rows, "--jobs", 0)


@pytest.mark.figures
def test_new_report_deletes_stale_outputs(tmp_path):
    run_cli("report", write_lines("old.csv", HEADER, "1,x,,a,a"), "--out", "out")
    (tmp_path / "out/tables/mine.csv").touch()
    run_cli("report", write_lines("new.csv", HEADER, "1,x,,a,a"), "--out", "out")
    assert not list(tmp_path.glob("out/*/*old*"))
    assert (tmp_path / "out/tables/mine.csv").exists()
