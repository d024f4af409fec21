"""What a subclass may rely on, and what a model leaves unchanged in the user's process."""

import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_BACKBONE, TINY_IMAGE, load_metrics, load_predictions, run_cli, run_expecting_error
from lightning import Trainer, seed_everything
from sklearn.metrics import matthews_corrcoef
from torch import nn
from torchmetrics.classification import MulticlassCalibrationError, MulticlassMatthewsCorrCoef

from lightning_fer import (
    FeaData,
    FeaModel,
    FusionModel,
    ImageData,
    ImageModel,
    PairedData,
    Predictor,
    UserError,
    export_onnx,
)
from lightning_fer.networks import late
from lightning_fer.networks.fusion import Head
from lightning_fer.networks.product import Product

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def create_trainer(**options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return Trainer(**defaults | {"enable_checkpointing": False, "max_epochs": 2} | options)


def fit_and_save(model, data, path, **options):
    trainer = create_trainer(**options)
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    return model


class ScaledModel(FeaModel):
    """Changes its input and its output, with a parameter outside the network."""

    def __init__(self, **options):
        super().__init__(**options)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, fea):
        return super().forward(1 - 3 * fea) * self.temperature


class InvertedImageModel(ImageModel):
    def forward(self, image):
        return 3 * super().forward(255 - image.float())


class InvertedFusion(FusionModel):
    def forward(self, image, fea):
        return super().forward(image, 1 - fea)


class AttentionHead(Head):
    reads = "features"
    construction_count = 0

    def __init__(self, sizes):
        super().__init__(sizes)
        AttentionHead.construction_count += 1
        self.attention, self.classifier = nn.MultiheadAttention(sizes.fea, 8), nn.Linear(sizes.fea, sizes.classes)

    def forward(self, image, fea):
        return self.classifier(self.attention(fea[None], fea[None], fea[None])[0][0])


def create_inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (3, 3, 224, 224), generator=generator).float(), torch.rand(3, 63, generator=generator)


def test_an_overridden_forward_takes_effect_in_the_predictor_and_the_export(log_run):
    model, (_, fea) = fit_and_save(ScaledModel(), FeaData(root=log_run / "log.csv"), "model.ckpt"), create_inputs()
    expected = (model.network(1 - 3 * fea) * model.temperature).softmax(1).detach()
    assert model.temperature != 2
    export_onnx(model, "model.onnx")
    for path in ("model.ckpt", "model.onnx"):
        np.testing.assert_allclose(Predictor.load(path)(fea), expected, atol=1e-5)


def test_a_fusion_calls_the_overridden_forward_of_its_parts(data):
    image_model = InvertedImageModel(**TINY_BACKBONE, epochs=[2, 0, 0, 0, 0, 0])
    fit_and_save(image_model, ImageData(root=data), "image.ckpt")
    fea_model, (images, fea) = fit_and_save(ScaledModel(), FeaData(root=data), "fea.ckpt"), create_inputs()
    (image_scores,) = create_trainer().validate(image_model, ImageData(root=data), verbose=False)
    assert image_scores["val_loss"] == pytest.approx(image_model.card.history.final_row["val_loss"])

    average = fit_and_save(FusionModel(late.Average, "image.ckpt", "fea.ckpt"), PairedData(root=data), "average.ckpt")
    expected = ((image_model(images).softmax(1) + fea_model(fea).softmax(1)) / 2).detach()
    export_onnx(average, "average.onnx")
    for path in ("average.ckpt", "average.onnx"):
        pixels = images.permute(0, 2, 3, 1).byte().numpy()
        np.testing.assert_allclose(Predictor.load(path)(pixels, fea), expected, atol=1e-4)
    (scores,) = create_trainer().validate(average, PairedData(root=data), verbose=False)
    assert scores["val_loss"] == pytest.approx(average.card.history.final_row["val_loss"], rel=1e-4)

    AttentionHead.construction_count = 0
    attention = FusionModel(AttentionHead, "image.ckpt", "fea.ckpt", draws=1)
    fit_and_save(attention, PairedData(root=data), "attention.ckpt")
    assert AttentionHead.construction_count == 1
    expected = attention.network.head(None, fea_model.network.forward_features(1 - 3 * fea))
    torch.testing.assert_close(FusionModel.load_from_checkpoint("attention.ckpt")(images, fea), expected)


def test_a_fusions_own_forward_takes_effect_in_its_fit_and_its_scores(trained, data):
    parts = trained / "image", trained / "mlp"
    model, pairs = InvertedFusion(Product, *parts), PairedData(root=data)
    create_trainer().fit(model, pairs)
    assert not torch.equal(
        model.network.head.exponents, FusionModel.load_from_checkpoint(trained / "late_product").network.head.exponents
    )
    batches = list(pairs.val_dataloader())
    logits = torch.cat([model.network(batch["image"], 1 - batch["fea"]) for batch in batches])
    expected = nn.functional.cross_entropy(logits, torch.cat([batch["label"] for batch in batches]))
    assert model.card.history.final_row["val_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_trainable_parts_of_a_fusion_are_rejected(trained, data):
    model = FusionModel(late.Concatenation, trained / "image", trained / "mlp", live=True)
    model.configure_model()
    model.network.image.requires_grad_(True)
    with pytest.raises(UserError, match="parts_lr_scale"):
        create_trainer().fit(model, PairedData(root=data))


class FocalModel(FeaModel):
    def create_metrics(self, classes):
        metrics = super().create_metrics(classes)
        metrics.add_metrics({"mcc": MulticlassMatthewsCorrCoef(len(classes))})
        metrics.add_metrics({"ece": MulticlassCalibrationError(len(classes))})
        return metrics

    def training_step(self, batch, batch_idx):
        losses = nn.functional.cross_entropy(self(batch["fea"]), batch["label"], reduction="none")
        self.log("epoch_index", float(self.current_epoch), on_step=False, on_epoch=True, batch_size=len(losses))
        return ((1 - (-losses).exp()) ** 2 * losses).mean()


@pytest.mark.figures
def test_an_own_training_step_and_own_metrics_reach_the_history_and_the_report(log_run, tmp_path):
    model_class, data = f"{__name__}.FocalModel", ("--data.root", log_run / "log.csv")
    run_cli("fit", "-c", "mlp", "--model", model_class, *data, "--trainer.max_epochs", 3, "--out", "run")
    history = pd.read_csv("run/metrics.csv")
    assert history["epoch_index"].tolist() == [0, 1, 2] and history["val_mcc"].notna().all()
    run_cli("test", "--ckpt_path", "run", *data, "--trust", f"[{model_class}]", "--out", "scores")
    rows, custom_metrics = (
        load_predictions(tmp_path / "scores"),
        load_metrics(tmp_path / "scores")["models"]["mlp"]["custom_metrics"],
    )
    assert custom_metrics.keys() == {"mcc", "ece"}
    assert custom_metrics["mcc"] == pytest.approx(matthews_corrcoef(rows["label"], rows["predicted"]), abs=1e-5)
    assert "mcc" in Path("scores/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "expected_mode"),
    [
        ({"monitor": "val_ece"}, "min"),
        ({"monitor": "val_mcc"}, "max"),
        ({"monitor": "epoch_index", "mode": "min"}, "min"),
    ],
)
def test_the_monitors_direction_is_that_of_its_metric(log_run, options, expected_mode):
    model, trainer = FocalModel(patience=2, **options), create_trainer(max_epochs=60)
    trainer.fit(model, FeaData(root=log_run / "log.csv"))
    values = [row[options["monitor"]] for row in model.card.history.rows]
    assert trainer.lr_scheduler_configs[0].scheduler.mode == expected_mode
    assert values.index(min(values) if expected_mode == "min" else max(values)) == len(values) - 3


def test_a_monitor_of_unknown_direction_needs_a_mode(log_run):
    with pytest.raises(UserError, match=r"set --model\.mode"):
        create_trainer().fit(FocalModel(monitor="epoch_index"), FeaData(root=log_run / "log.csv"))


class WeightedModel(FeaModel):
    def __init__(self, weights: tuple[float, ...] = (1.0,), cache: int = 0, compile: bool = False, **options):
        super().__init__(**options)
        self.arguments = list(weights), cache, compile
        if cache < 0:
            len(cache)


def test_constructor_arguments_of_any_name_are_stored_also_when_overridden(log_run):
    data = FeaData(root=log_run / "log.csv")
    fit_and_save(WeightedModel(weights=[2.0], cache=3, compile=True), data, "first.ckpt")
    fit_and_save(WeightedModel.load_from_checkpoint("first.ckpt", dropout=0.5, lr=0.05), data, "second.ckpt")
    loaded = WeightedModel.load_from_checkpoint("second.ckpt")
    assert (loaded.arguments, loaded.dropout, loaded.lr) == (([2.0], 3, True), 0.5, 0.05)
    with pytest.raises(TypeError, match="has no len"):
        WeightedModel.load_from_checkpoint("second.ckpt", cache=-1)


def test_a_subclass_with_further_tensors_loads_without_strict(log_run):
    with pytest.raises(UserError, match="temperature"):
        ScaledModel.load_from_checkpoint(log_run / "run")
    expected = FeaModel.load_from_checkpoint(log_run / "run").network.state_dict()
    torch.testing.assert_close(
        ScaledModel.load_from_checkpoint(log_run / "run", strict=False).network.state_dict(), expected
    )


def test_max_steps_gives_a_run_that_is_validated_at_its_end(log_run):
    run_cli("fit", "-c", "mlp", "--data.root", log_run / "log.csv", "--trainer.max_steps", 2, "--out", "run")
    assert len(pd.read_csv("run/metrics.csv")) == 1
    assert torch.load("run/last.ckpt")["global_step"] == 2


def test_with_several_validations_an_epoch_the_stored_score_is_that_of_the_kept_weights(data):
    seed_everything(0)
    model, samples = FeaModel(lr=0.05, patience=3), FeaData(root=data, batch_size=4)
    create_trainer(max_epochs=50, val_check_interval=0.25).fit(model, samples)
    history = model.card.history
    (scores,) = create_trainer().validate(model, samples, verbose=False)
    assert scores["val_accuracy"] == pytest.approx(history.validation_accuracy)
    assert scores["val_loss"] == pytest.approx(history.final_row["val_loss"])
    assert [row["epoch"] for row in history.rows] == [*range(history.weights_epoch + 4)]


def test_models_draw_their_own_weights_and_leave_the_users_seed(log_run):
    seed_everything(7)
    first, second = FeaModel(), FeaModel()
    fea = torch.ones(1, 63)
    assert not torch.equal(first.eval()(fea), second.eval()(fea))
    create_trainer().fit(FeaModel(), FeaData(root=log_run / "log.csv"))
    assert torch.initial_seed() == 7


def test_a_loader_without_a_trainer_ignores_an_open_process_group(log_run):
    data = FeaData(root=log_run / "log.csv")
    data.setup("fit")
    with mock.patch.multiple(
        torch.distributed, is_initialized=lambda: True, get_rank=lambda: 0, get_world_size=lambda: 2
    ):
        assert sum(len(batch["label"]) for batch in data.train_dataloader()) == 3 * 47


def test_a_profiler_prints_its_table(log_run, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    run_cli(
        "fit",
        "-c",
        "mlp",
        "--data.root",
        log_run / "log.csv",
        "--trainer.max_epochs",
        1,
        "--trainer.profiler",
        "simple",
    )
    assert "FIT Profiler Report" in caplog.text


@pytest.mark.parametrize(
    ("command", "nearest"),
    [
        (("fit", "-c", "mlp", "--model.dropuot", 0.1), "--model.dropout."),
        (("fit", "-c", "image", "--model.lr=0.1"), "--model.rates."),
        (("fit", "-c", "mlp", "--data.batchsize", 8), "--data.batch_size."),
        (("reproduce", "--stages", "mlp", "--overrides.mlp.model.patiense", 3), "--model.patience."),
    ],
)
def test_a_mistyped_option_gets_one_line_with_the_nearest(data, command, nearest):
    message = run_expecting_error(*command, "--data.root", data)
    assert "\n" not in message and message.endswith(f"The nearest is {nearest}")


def test_switches_take_a_value_and_yaml_keeps_column_names_as_text(log_run, tmp_path):
    test = "test", "--ckpt_path", log_run / "run", "--data.root", log_run / "log.csv", "--report", "false"
    test += "--data.split", "{test: [P0, P1, P2]}", "--out", "scores"
    assert "--allow_leakage" in run_expecting_error(*test, "--allow_leakage", "false")
    run_cli(*test, "--allow_leakage", "true")
    pd.read_csv(log_run / "log.csv").assign(**{"010": 1, "no": 2}).to_csv("log.csv", index=False)
    Path("keep.yaml").write_text("keep: [010, no]")
    run_cli("predict", "-c", "keep.yaml", "--ckpt_path", log_run / "run", "--data.root", "log.csv", "--out", "out")
    assert load_predictions(tmp_path / "out")[["010", "no"]].mean().tolist() == [1, 2]


def test_fewer_epochs_entries_run_the_first_phases_and_the_limit_is_named(data):
    model = ImageModel(epochs=[1])
    assert (list(model.train_from), list(model.rates)) == (["classifier"], [1e-3])
    one_phase = "--model.train_from", "[all]", "--model.epochs", "[1]", "--trainer.max_epochs", 4
    assert "phases end after 1 " in run_cli("fit", *TINY_IMAGE, *one_phase, "--data.root", data)


@pytest.mark.parametrize(("command", "expected"), [("synth", "unchanged"), ("demo", "last checkpoint")])
def test_ctrl_c_says_what_is_kept(command, expected, capsys):
    with (
        mock.patch("lightning_fer.data.synthetic._write_fea", side_effect=KeyboardInterrupt),
        pytest.raises(SystemExit, match="130"),
    ):
        run_cli(command, "--out", "out")
    assert expected in capsys.readouterr().err


def test_the_help_of_fit_is_short_and_starts_with_the_models_options(capsys):
    with pytest.raises(SystemExit), mock.patch("builtins.print") as print_mock:
        run_cli("fit", "--config", "mlp", "--help")
    lines = print_mock.call_args.args[0].splitlines()
    flags = [line.split()[0] for line in lines if line.startswith("  --")]
    assert len(lines) <= 120
    assert flags[0] == "--model.hidden" and flags.index("--data.root") < flags.index("--trainer.devices")
