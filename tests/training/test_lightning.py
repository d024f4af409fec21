"""The modules under a stock Trainer and LightningCLI."""

import copy
import pickle
import sys
from pathlib import Path

import custom_classes
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TINY_BACKBONE,
    TINY_IMAGE,
    assert_same_weights,
    create_log,
    get_fusion_args,
    load_metrics,
    load_predictions,
    load_weights,
    run_cli,
    run_expecting_error,
)
from lightning import seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from sklearn import metrics as sklearn
from stock_trainer import ONE_PHASE, create_fusion, create_trainer
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from lightning_fer import (
    FeaData,
    FeaModel,
    FusionModel,
    ImageData,
    ImageModel,
    PairedData,
    PredictionWriter,
    Predictor,
    UserError,
)
from lightning_fer.networks import intermediate, late
from lightning_fer.networks.product import Product
from lightning_fer.utils.config_files import CONFIGS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", ["mlp", "image", "intermediate_cross_attention", "late_product"])
def test_stock_trainer_matches_cli_weights(trained, data, name):
    seed_everything(42)
    model, data_module, options = {
        "mlp": lambda: (FeaModel(), FeaData(root=data), {"max_epochs": 200}),
        "image": lambda: (ImageModel(**TINY_BACKBONE, epochs=[1] * 6), ImageData(root=data), {}),
        "intermediate_cross_attention": lambda: (
            create_fusion(trained),
            PairedData(root=data, batch_size=128),
            {"max_epochs": 2},
        ),
        "late_product": lambda: (create_fusion(trained, Product), PairedData(root=data), {}),
    }[name]()
    trainer = create_trainer(**options, precision="16-mixed" if name == "image" and torch.cuda.is_available() else None)
    trainer.fit(model, data_module)
    assert_same_weights(model.cpu().state_dict(), load_weights(trained / name / "version_0"))
    (scores,) = trainer.test(model, data_module, verbose=False)
    assert scores["test_accuracy"] == pytest.approx(load_metrics(trained)["models"][name]["accuracy"])
    expected = load_predictions(trained / name / "version_0/test").filter(like="p_")
    actual = torch.cat(trainer.predict(model, data_module))[
        (data_module.prepared.examples["predict"].table["split"] == "test").tolist()
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_stock_lightning_cli_runs_bundled_configs(trained, data, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    for name, options in (
        ("mlp", ()),
        ("image", (*TINY_IMAGE[2:], "--model.epochs=[1,0,0,0,0,0]")),
        ("late_concat", get_fusion_args(trained)),
    ):
        common = [f"--config={CONFIGS / name}.yaml", f"--data.root={data}", f"--trainer.default_root_dir={name}"]
        cli = LightningCLI(args=["fit", *common, *map(str, options), "--trainer.max_epochs=1"])
        pickle.dumps(cli.model)
        checkpoint_path = cli.trainer.checkpoint_callback.best_model_path
        test_scores = LightningCLI(args=["test", *common, f"--ckpt_path={checkpoint_path}"]).trainer.callback_metrics
        run_cli(
            "test", "--ckpt_path", checkpoint_path, "--data.root", data, "--out", f"{name}/test", "--report", "false"
        )
        rows = load_predictions(Path(name, "test"))
        assert (rows["label"] == rows["predicted"]).mean() == pytest.approx(test_scores["test_accuracy"].item())


def test_model_checkpoint_file_loads_in_every_entry_point(log_run, tmp_path):
    checkpoint_callback = ModelCheckpoint("saved", monitor="val_f1_smile", mode="max", save_weights_only=True)
    model = FeaModel(hidden=[9], optimizer=lambda groups: torch.optim.RMSprop(groups))
    data = FeaData(root=log_run / "log.csv")
    create_trainer(max_epochs=1, callbacks=[checkpoint_callback]).fit(model, data)
    loaded, fea = FeaModel.load_from_checkpoint(checkpoint_callback.best_model_path), torch.rand(3, 63)
    assert torch.equal(loaded(fea), model.cpu()(fea))
    np.testing.assert_allclose(
        Predictor.load(checkpoint_callback.best_model_path)(fea), loaded(fea).softmax(1).detach(), atol=1e-6
    )
    assert "model.onnx" in run_cli("export", "--ckpt_path", checkpoint_callback.best_model_path)
    assert "Leakage" in run_expecting_error(
        "test",
        "--ckpt_path",
        checkpoint_callback.best_model_path,
        "--data.root",
        log_run / "log.csv",
        "--data.split",
        "{test: [P0, P1, P2]}",
    )
    with pytest.raises(UserError, match="has no serialized optimizer"):
        create_trainer(max_epochs=1).fit(loaded, data)
    with pytest.raises(UserError, match="holds a FeaModel"):
        ImageModel.load_from_checkpoint(checkpoint_callback.best_model_path)


def test_load_from_checkpoint_imports_no_module(trained, tmp_path, monkeypatch):
    (tmp_path / "untrusted.py").write_text("def make(*_): ...")
    monkeypatch.syspath_prepend(tmp_path)
    content = torch.load(trained / "late_average/version_0/best.ckpt")
    content["hyper_parameters"]["_instantiator"] = "untrusted.make"
    torch.save(content, "altered.ckpt")
    FusionModel.load_from_checkpoint("altered.ckpt")
    content["lightning_fer"]["config"]["model"]["init_args"]["head"]["class_path"] = "untrusted.make"
    torch.save(content, "altered.ckpt")
    with pytest.raises(UserError, match=r"untrusted\.make"):
        FusionModel.load_from_checkpoint("altered.ckpt")
    assert "untrusted" not in sys.modules


def test_copied_and_unpickled_models_are_independent(trained):
    image, fea = 255 * torch.rand(2, 3, 224, 224), torch.rand(2, 63)
    first = ImageModel(**TINY_BACKBONE).eval()
    other = ImageModel.load_from_checkpoint(trained / "image")
    other.load_state_dict(
        {key: 1.01 * value if "running_var" in key else value for key, value in other.state_dict().items()}
    )
    before = first(image)
    for duplicate in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert torch.equal(duplicate(image), before)
        duplicate.load_state_dict(other.state_dict())  # with other BatchNorm statistics
        torch.testing.assert_close(duplicate(image), other(image), atol=1e-2, rtol=1e-3)
    assert torch.equal(first(image), before)
    fusion = FusionModel.load_from_checkpoint(trained / "intermediate_concat")
    assert torch.equal(pickle.loads(pickle.dumps(fusion))(fea=fea, image=image), fusion(image, fea))


def test_data_module_works_without_trainer(data):
    pairs = PairedData(root=data, batch_size=8)
    pairs.setup("fit")
    loader = pairs.train_dataloader()
    first, second = next(iter(loader)), next(iter(loader))
    assert [tuple(first[key].shape) for key in ("image", "fea", "label")] == [(8, 3, 224, 224), (8, 63), (8,)]
    assert not torch.equal(first["row"], second["row"])
    assert (len(pairs.classes), sum(len(batch["label"]) for batch in pairs.test_dataloader())) == (7, 42)


def test_custom_data_loader_matches_data_module(log_run):
    data = FeaData(root=log_run / "log.csv", batch_size=999)
    data.setup()
    validation_batch = {
        key: value[5:] for key, value in next(iter(data.val_dataloader())).items() if key in ("fea", "label")
    }
    examples = data.prepared.examples["train"]
    rows = [
        {"fea": fea, "label": label}
        for fea, label in zip(examples.fea, examples.get_targets(data.classes), strict=True)
    ]
    models = []
    for training_data in (data, DataLoader(rows, 999)):
        seed_everything(1)
        models.append(model := FeaModel(dropout=0, standardize=True, classes=data.classes))
        create_trainer(max_epochs=4, limit_val_batches=0).fit(model, training_data)
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=0)
    assert create_trainer().validate(models[1], DataLoader([validation_batch], None), verbose=False)[0]["val_loss"] > 0
    with pytest.raises(UserError, match="Name the class of each label"):
        create_trainer(max_epochs=1).fit(FeaModel(), DataLoader(rows, 32))
    with pytest.raises(UserError, match="0 to 255"):
        create_trainer().fit(
            ImageModel(**ONE_PHASE, classes=["a", "b"]),
            DataLoader([{"image": torch.rand(3, 224, 224), "label": 0}]),
        )


def test_torchvision_transforms_are_sampled_per_image(data, trained, tmp_path):
    def load_first_batch(augmentation):
        images = ImageData(root=data, augmentation=augmentation)
        images.setup()
        return next(iter(images.train_dataloader()))["image"]

    original, flipped = load_first_batch(None), load_first_batch(v2.Compose([v2.RandomHorizontalFlip()]))
    is_unchanged, is_mirrored = ((flipped == images).flatten(1).all(1) for images in (original, original.flip(3)))
    assert (is_unchanged ^ is_mirrored).all()
    assert 0 < is_unchanged.sum() < len(is_unchanged)
    with pytest.raises(UserError, match="normalizes its input"):
        load_first_batch(v2.ToDtype(torch.float32, scale=True))

    rotation = "{class_path: torchvision.transforms.v2.RandomRotation, init_args: {degrees: [-9, 9]}}"
    Path("rotation.yaml").write_text(f"data.init_args.augmentation: [{rotation}]")
    fit = (
        "fit",
        "-c",
        "late_concat",
        "-c",
        "rotation.yaml",
        "--data.root",
        data,
        *get_fusion_args(trained),
        "--model.draws",
        2,
    )
    run_cli(*fit, "--trainer.max_epochs", 2, "--out", "run")
    assert "already finished" in run_cli("fit", "--ckpt_path", "run", "--data.root", data)
    assert (
        pd.read_csv("run/metrics.csv")["train_loss"][0]
        != pd.read_csv(trained / "late_concat/version_0/metrics.csv")["train_loss"][0]
    )


def test_logged_metrics_match_scikit_learn(tmp_path):
    log = create_log(frames=40).sample(frac=0.6, random_state=0).sort_index()
    log[(log["Participant"] != "P4") | (log["Label"] != "Rest")].to_csv("log.csv", index=False)
    data = FeaData(root="log.csv", split={"train": ["P0", "P1", "P2"], "validation": ["P3"], "test": ["P4"]})
    early_stopping = EarlyStopping("val_balanced_accuracy", mode="max")
    trainer = create_trainer(
        max_epochs=2, logger=CSVLogger("logs"), callbacks=[PredictionWriter("out"), early_stopping]
    )
    model = FeaModel(monitor="val_macro_f1")
    trainer.fit(model, data)
    assert early_stopping in trainer.callbacks
    (scores,) = trainer.test(model, data, verbose=False)
    rows = load_predictions(tmp_path / "out")
    pair = rows["label"], rows["predicted"]
    assert "rest" in set(pair[1]) - set(pair[0])
    expected = {
        "accuracy": sklearn.accuracy_score(*pair),
        "macro_f1": sklearn.f1_score(*pair, average="macro"),
        "balanced_accuracy": sklearn.balanced_accuracy_score(*pair),
        "loss": sklearn.log_loss(pair[0], rows.filter(like="p_"), labels=data.classes),
    } | dict(
        zip(
            (f"f1_{name}" for name in data.classes),
            sklearn.f1_score(*pair, labels=data.classes, average=None, zero_division=0),
            strict=True,
        )
    )
    assert scores == pytest.approx({f"test_{name}": value for name, value in expected.items()}, abs=1e-5)
    assert {f"val_{name}" for name in expected} <= set(pd.read_csv(next(tmp_path.glob("logs/*/*/metrics.csv"))))


def test_stock_trainer_resumes_to_identical_weights(data):
    def run_fit(epochs, directory, **options):
        checkpoint_callback = ModelCheckpoint(directory)
        create_trainer(max_epochs=epochs, callbacks=[checkpoint_callback]).fit(
            FeaModel(plateau=1), FeaData(root=data), **options
        )
        return checkpoint_callback.best_model_path

    seed_everything(3)
    uninterrupted = run_fit(8, "whole")
    seed_everything(3)
    interrupted = run_fit(4, "half")
    seed_everything(4)
    assert_same_weights(
        *(torch.load(path)["state_dict"] for path in (run_fit(8, "half", ckpt_path=interrupted), uninterrupted))
    )


def test_custom_networks_train_or_report_missing_interface(trained, data):
    vit_args = "--model.backbone", "test_vit", "--model.pretrained", "false", "--model.train_from", "[all]"
    run_cli(
        "fit",
        *TINY_IMAGE,
        *vit_args,
        "--model.epochs",
        "[1]",
        "--model.rates",
        "[0.001]",
        "--data.root",
        data,
        "--out",
        "vit",
    )
    trainer = create_trainer(max_epochs=1)
    trainer.fit(custom_classes.Plain(), FeaData(root=data))
    trainer.save_checkpoint("plain.ckpt")
    create_trainer(max_epochs=1).fit(
        FusionModel(late.Concatenation, "vit", "plain.ckpt", draws=1), PairedData(root=data)
    )
    with pytest.raises(UserError, match="Linear must offer forward_features and width"):
        create_trainer(max_epochs=1).fit(FusionModel(intermediate.Bilinear, "vit", "plain.ckpt"), PairedData(root=data))
    assert "needs a trained model" in run_expecting_error("test", "--config", "mlp", "--data.root=helpers.csv")
