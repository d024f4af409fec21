"""`demo`, as a newcomer runs it. Its models are trained for long enough to show that they learn."""

import pytest
from helpers import load_metrics, run_cli

from lightning_fer.experiments.scheduler import Scheduler


def test_demo_plans_every_model_on_its_data(monkeypatch):
    """All of its configs and its data are checked before the first task runs."""

    def stop_before_training(_, tasks, *__):
        raise InterruptedError([task.title for task in tasks])

    monkeypatch.setattr(Scheduler, "run", stop_before_training)
    monkeypatch.setattr("lightning_fer.cli.demo._SCALE", 0.02)
    with pytest.raises(InterruptedError) as stop:
        run_cli("demo")
    titles = [title for title in stop.value.args[0] if not title.startswith("features")]
    assert len(titles) == 25


@pytest.mark.slow
@pytest.mark.figures
def test_the_demo_trains_every_model_far_above_chance(tmp_path):
    assert "checkpoints/demo/report.html" in run_cli("demo")
    accuracy = {
        name: model["accuracy"] for name, model in load_metrics(tmp_path / "checkpoints/demo")["models"].items()
    }
    assert len(accuracy) == 25
    assert min(accuracy.values()) > 0.4  # chance is a seventh
    assert accuracy["image"] > 0.55
    assert min(accuracy["late_concat"], accuracy["intermediate_cross_attention"]) > 0.65
