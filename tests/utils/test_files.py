"""Commands preserve the user's files, and detect corrupted ones."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    TESTS,
    assert_same_weights,
    create_log,
    get_fusion_args,
    load_metrics,
    load_predictions,
    load_weights,
    read_validated_samples,
    run_cli,
    run_expecting_error,
    write_log,
)
from matplotlib import font_manager

from lightning_fer.cli.dispatch import COMMANDS

STORED, KERAS_MLP = TESTS / "stored", TESTS / "keras_import/files/mlp.keras"
OUTPUT_FILE_NAMES = """
    predictions.csv about.json metrics.json report.html tables/summary.tex tables/classes_mlp.csv figures/accuracy.png
    timeline.png shares.csv folds.json config.yaml best.ckpt run.json model.onnx emoji-hero-vr-db-si/SYNTHETIC
""".split()  # noqa: SIM905
UNRELATED_FILE_NAMES = "notes.txt", "tables/mine.csv", ".lock", ".a.partial.txt", "timeline_1_mine.png", "mlp/notes.txt"


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def create_user_files(*names):
    for name in names:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(f"user content of {name}")


def get_command_cases(log_run):
    """Each command's arguments, and the output files to test individually for a conflict."""
    data, model, overrides = (
        ("--data.root", log_run / "log.csv"),
        ("--ckpt_path", log_run / "run"),
        ("--overrides.mlp.trainer.max_epochs", 1),
    )
    Path("grid.yaml").write_text("svm: {}")
    write_log(pd.DataFrame({"sample": ["a", "b"], "label": "x", "predicted": ["x", "y"]}), "mlp.csv")
    return {
        "synth": (("--scale", 0.01), ["emoji-hero-vr-db-si/SYNTHETIC"]),
        "fit": (("--config", "mlp", "--trainer.max_epochs", 1, *data), ["config.yaml", "best.ckpt", "run.json"]),
        "import": ((KERAS_MLP,), ["config.yaml", "best.ckpt"]),
        "ensemble": ((STORED / "format_1/mlp", STORED / "format_1/svm"), ["best.ckpt", "run.json"]),
        "validate": ((*model, *data), ["about.json"]),
        "test": ((*model, *data), ["predictions.csv", "metrics.json", "figures/accuracy.png"]),
        "predict": (
            (*model, "--data.root", write_log(create_log(1), "one.csv")),
            ["predictions.csv", "timeline.png", "shares.csv"],
        ),
        "report": (("mlp.csv",), ["report.html", "tables/summary.tex", "tables/classes_mlp.csv"]),
        "baselines": ((*data, "--config", "grid.yaml", "--jobs", 1), ["metrics.json"]),
        "reproduce": ((*data, "--stages", "mlp", *overrides), ["tables/summary.tex"]),
        "crossval": ((*data, "--config", "mlp", "--folds", 2, *overrides), ["folds.json", "report.html"]),
    }


@pytest.mark.parametrize(
    "command",
    sorted(
        COMMANDS.keys() - {"inspect", "export", "demo", "calibrate", "serve", "listen", "tune", "explain", "rescore"}
    ),
)
def test_user_files_in_the_output_directory_are_preserved(log_run, command):
    arguments, output_names = get_command_cases(log_run)[command]
    for names in (*([name] for name in output_names), OUTPUT_FILE_NAMES):
        create_user_files(*names)
        before = read_files("out")
        assert re.search("[Cc]hoose (another|a new) --out", run_expecting_error(command, *arguments, "--out", "out"))
        assert before.items() <= read_files("out").items()
        shutil.rmtree("out")
    create_user_files(*UNRELATED_FILE_NAMES)
    before = read_files("out")
    for _ in range(2):
        run_cli(command, *arguments, "--out", "out")
        assert before.items() <= read_files("out").items()


def test_export_and_demo_replace_only_files_they_wrote(log_run):
    create_user_files("model.onnx", "data/emoji-hero-vr-db-si/face.jpg")
    before = read_files("out")
    assert "not from lightning-fer" in run_expecting_error(
        "export", "--ckpt_path", log_run / "run", "--out", "out/model.onnx"
    )
    assert "did not write" in run_expecting_error("demo", "--out", "out")
    assert read_files("out") == before
    for _ in range(2):
        run_cli("export", "--ckpt_path", log_run / "run")


def test_synth_replaces_its_files_and_preserves_user_files():
    run_cli("synth", "--out", "out", "--scale", 0.02)
    create_user_files(user_file := "emoji-hero-vr-db-si/test_set/Anger/notes.txt")
    for directory in ("out", "fresh"):
        run_cli("synth", "--out", directory, "--scale", 0.01, "--seed", 1)
    names = [
        {path.relative_to(directory).as_posix() for path in read_files(directory)} for directory in ("out", "fresh")
    ]
    assert names[0] == names[1] | {user_file}


def test_inputs_and_edited_outputs_are_not_replaced(log_run):
    predict = "predict", "--ckpt_path", log_run / "run", "--data.root"
    assert "is an input" in run_expecting_error(
        *predict, write_log(create_log(1), "out/predictions.csv"), "--out", "out"
    )
    test = "test", "--ckpt_path", log_run / "run", "--data.root", log_run / "log.csv", "--out", "tested"
    run_cli(*test)
    Path("tested/tables/summary.tex").write_text("polished for the paper")
    assert "has changed since" in run_expecting_error(*test)


def test_output_directory_holds_one_consistent_result(log_run, tmp_path):
    model = "--ckpt_path", log_run / "run"
    run_cli("test", *model, "--data.root", log_run / "log.csv", "--out", "out")
    assert "other predictions" in run_expecting_error(
        "report", shutil.copy("out/predictions.csv", "copy.csv"), "--out", "out"
    )
    predict = "predict", *model, "--data.root", log_run / "log.csv", "--out", "out"
    assert "another command's result" in run_expecting_error(*predict)
    shutil.rmtree("out")
    run_cli(*predict)
    run_cli("report", "out", "--out", "out", "--allow_leakage")
    run_cli(
        "predict", *model, "--data.root", write_log(create_log(1).drop(columns="Label"), "out/log.csv"), "--out", "out"
    )
    expected = {"log.csv", "predictions.csv", "about.json", "shares.csv", "timeline.png", "timeline.pdf"}
    assert {path.name for path in tmp_path.glob("out/[!.]*")} == expected
    samples = read_validated_samples("out")
    assert len(samples) == 48
    assert "Skipped files" not in " ".join(samples.notes)


def test_command_replaces_only_its_own_kind_of_result(log_run):
    commands = {name: (name, *arguments) for name, (arguments, _) in get_command_cases(log_run).items()}
    write_log(pd.DataFrame({"onset": [0], "duration": 1}), "events.csv")
    Path("space.yaml").write_text("model.lr: [0.01]")
    commands["predict"] += "--data.events", "events.csv"
    commands["crossval"] += "--jobs", 1
    commands["tune"] = ("tune", "--config", "mlp", "--data.root", log_run / "log.csv", "--space", "space.yaml")
    commands["tune"] += "--trials", 1, "--trainer.max_epochs", 1, "--jobs", 1
    for first, others in {
        "crossval": ("predict", "test", "reproduce", "baselines"),
        "predict": ("crossval", "test", "tune"),
        "report": ("predict", "test"),
        "tune": ("predict",),
    }.items():
        run_cli(*commands[first], "--out", first)
        before = read_files(first)
        for other in others:
            assert "another command's result" in run_expecting_error(*commands[other], "--out", first)
        assert read_files(first) == before


def test_partial_result_never_replaces_or_counts_as_a_complete_one(trained, data, tmp_path):
    shutil.copytree(trained / "image/version_0", "run")
    test, limit = ("test", "--ckpt_path", "run", "--data.root", data), ("--trainer.limit_test_batches", 1)
    before = read_files("run/test")
    assert "Partial result" in run_cli(*test, *limit, "--trainer.accelerator", "cpu")
    assert "complete result" in run_expecting_error(*test, *limit, "--trainer.accelerator", "cpu", "--out", "run/test")
    assert read_files("run/test") == before
    run_cli(*test, "--out", "run/partial-test", "--skip_finished", "--report", "false")
    assert len(load_predictions(tmp_path / "run/partial-test")) == 42


def corrupt_file(path):
    with Path(path).open("r+b") as file:
        file.seek(Path(path).stat().st_size // 2)
        file.write(bytes(4096))


def test_corrupted_run_is_detected_and_repaired_by_fit(log_run, tmp_path):
    shutil.copytree(log_run / "run", "run")
    fit = "fit", "--config", "mlp", "--data.root", log_run / "log.csv", "--model.lr", 0.01, "--out", "run"
    corrupt_file("run/best.ckpt")
    assert "delete it and repeat the command" in run_expecting_error(
        "test", "--ckpt_path", "run", "--data.root", log_run / "log.csv"
    )
    for corruption in ("best.ckpt", "", '{"format": 1}', "*.ckpt"):
        if corruption.endswith("ckpt"):
            for path in tmp_path.glob(f"run/{corruption}"):
                path.unlink()
        else:
            Path("run/run.json").write_text(corruption)
        run_cli(*fit)
        assert_same_weights(load_weights(tmp_path / "run"), load_weights(log_run / "run"))
        assert "already finished" in run_cli(*fit)


def test_corrupted_cache_is_recomputed(trained, data, tmp_path):
    for file in shutil.copytree(trained / "cache", tmp_path / "cache").glob("*.safetensors"):
        corrupt_file(file)
    fit = "fit", "--config", "late_concat", "--data.root", data, *get_fusion_args(trained), "--trainer.max_epochs", 2
    run_cli(*fit, "--model.cache", "cache", "--out", "run")
    assert_same_weights(load_weights(tmp_path / "run"), load_weights(trained / "late_concat/version_0"))


@pytest.mark.figures
def test_tilde_is_expanded_and_a_missing_font_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    write_log(pd.DataFrame({"sample": ["a", "b"], "label": "笑顔", "predicted": ["笑顔", "怒り"]}), "rows.csv")
    assert "Noto Sans CJK" in run_cli("report", "rows.csv", "--out=~/report")
    assert load_metrics(tmp_path / "home/report")["models"]["rows"]["accuracy"] == 0.5


def test_repeated_problems_are_grouped_by_kind():
    write_log(create_log().assign(central=[f"{number}.png" for number in range(240)]), "log.csv")
    message = run_expecting_error("inspect", "--data.root", "log.csv")
    assert len(message.splitlines()) == 5
    assert "232 more of this kind" in message
