"""The `import` command: its list, its download, the provenance of its runs, and the files that it rejects."""

import io
import shlex
import shutil
import struct
import zipfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import requests
import torch
from helpers import create_log, get_shared_path, load_metrics, load_predictions, run_cli, run_expecting_error
from keras_files import get_keras_path, modify_archive

from lightning_fer import FeaModel, Predictor, import_model
from lightning_fer.evaluation.metadata import PredictionMetadata
from lightning_fer.evaluation.paper import get_published_scores
from lightning_fer.keras_import.catalog import PUBLISHED_MODELS
from lightning_fer.schema import FEA_NAMES

MLP = get_keras_path("mlp")
KERNEL = "layers/dense/vars/0"


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """Answers gdown's requests without a socket. Maps a Drive ID to its file, and any other ID fails."""
    files = {}

    def send(session, request, **_):
        path = files.get(request.url.removeprefix("https://drive.google.com/uc?id="))
        if path is None:
            raise requests.ConnectionError("no route to host")
        response = requests.Response()
        response.status_code, response.url, response.raw = 200, request.url, io.BytesIO(Path(path).read_bytes())
        response.headers["Content-Type"] = "application/octet-stream"
        response.headers["Content-Disposition"] = 'attachment; filename="model.keras"'
        return response

    monkeypatch.setattr(requests.Session, "send", send)
    return files


def write_emohevrdb(test_ids=(), start_ms=1_700_500_000_000):
    """The CSV subset, with the training participants 3 and 4, and the validation participant 2."""
    directory = Path("data/emoji-hero-vr-db-sfea-as-csv")
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index, (split, participants) in enumerate({"training": (3, 4), "validation": (2,), "test": (1,)}.items()):
        ids = [
            f"{start_ms + 100 * n + label}-{index}-{n}-1-{label}-{label}" for n in participants for label in range(7)
        ]
        ids = list(test_ids) if split == "test" and len(test_ids) else ids
        table = pd.DataFrame(rng.random((len(ids), 63)), pd.Index(ids, name="file_id"), FEA_NAMES)
        table.assign(Label=[id_[-1] for id_ in ids]).to_csv(directory / f"{split}_set.csv")


def test_list_has_scores_and_licenses():
    rows = {line.split()[0]: line for line in run_cli("import").splitlines()}
    assert rows["lstm"].split()[-2:] == ["78.31%", "MIT"]
    assert rows["image_affectnet"].split()[-3:] == ["74.74%", "not", "stated"]


def test_download_and_predict_a_log(downloads):
    downloads["1Pbd3CRPjY2B_jn9ilHyEGZ10RkNgzV4L"] = MLP
    assert "Ortmann" in run_cli("import", "mlp")
    downloads.clear()
    assert "checkpoints/authors_mlp" in run_cli("import", "mlp")  # no second download
    log = create_log(participant_count=1).drop(columns=["Label", "Participant"])
    log.to_csv("log.csv", index=False)
    run_cli("predict", "--ckpt_path", "checkpoints/authors_mlp", "--data.root", "log.csv", "--out", "out")
    expected = Predictor.load(import_model(MLP, "from_file"))(log[list(FEA_NAMES)].to_numpy())
    np.testing.assert_allclose(load_predictions(Path("out"))["p_fear"], expected["fear"], atol=1e-4)


@pytest.mark.parametrize("response", [None, "<html>Quota exceeded</html>"])
def test_failed_download_gives_the_link_and_a_working_command(downloads, response):
    if response:
        Path("page.html").write_text(response)
        downloads["1Pbd3CRPjY2B_jn9ilHyEGZ10RkNgzV4L"] = "page.html"
    message = run_expecting_error("import", "mlp", "--out", "my run")
    assert "https://drive.google.com/file/d/1Pbd3CRPjY2B_jn9ilHyEGZ10RkNgzV4L/view" in message
    assert not Path("my run").exists()
    shutil.copy(MLP, "FILE.keras")
    run_cli(*shlex.split(message.partition("run: lightning-fer ")[2]))
    assert FeaModel.load_from_checkpoint("my run").card.provenance.source["file"] == "FILE.keras"


def test_rescore_imports_what_it_can_download(downloads):
    write_emohevrdb()
    assert "No model could be imported" in run_expecting_error("rescore", "--data.root", "data", "--jobs", 1)
    downloads.update({PUBLISHED_MODELS[name].drive_id: get_keras_path(name) for name in ("mlp", "lstm")})
    output = run_cli("rescore", "--data.root", "data", "--jobs", 1)
    assert "Skipping image. Cannot download" in output
    assert "Skipping authors_lstm, whose inputs" in output
    assert list(load_metrics(Path("checkpoints/rescore"))["models"]) == ["authors_mlp"]


def test_import_changes_neither_another_run_nor_the_random_state():
    random_state = torch.get_rng_state()
    content = (import_model(MLP, "run") / "best.ckpt").read_bytes()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert "Choose another --out" in run_expecting_error("import", get_keras_path("lstm"), "--out", "run")
    assert "has the architecture mlp" in run_expecting_error("import", MLP, "--name", "lstm")
    assert "one of: mlp, lstm" in run_expecting_error("import", "mpl")
    assert Path("run/best.ckpt").read_bytes() == content


def test_training_participants_are_rejected_also_after_fine_tuning():
    write_emohevrdb()
    create_log().to_csv("log.csv", index=False)
    import_model(MLP, "run")
    fit_args = "--config", "run/config.yaml", "--model.init_from", "run", "--trainer.max_epochs", 1
    run_cli("fit", *fit_args, "--data.root", "log.csv", "--out", "tuned")
    assert not FeaModel.load_from_checkpoint("tuned").card.provenance.source
    args = "--data.root", "data", "--data.split", "{train: [4], validation: [3], test: [1]}"
    assert "trained on the participants 3 of data" in run_expecting_error("validate", "--ckpt_path", "run", *args)
    tune_again = "--config", "mlp", "--model.init_from", "tuned"
    assert "trained on the participants 3 of data" in run_expecting_error("fit", *tune_again, *args)


def test_participant_3_of_another_study_is_scored():
    import_model(MLP, "run")
    write_emohevrdb(start_ms=1_750_000_000_000)  # the same layout and IDs, recorded in another year
    run_cli("test", "--ckpt_path", "run", "--data.root", "data", "--data.split", "{test: [3]}", "--out", "layout")
    assert set(load_predictions(Path("layout"))["participant"]) == {"3"}
    log = create_log().replace({"Smile": "happiness", "Frown": "anger", "Jaw open": "surprise", "Rest": "neutral"})
    log.assign(Participant=log["Participant"].str[1:]).to_csv("log.csv", index=False)
    run_cli("test", "--ckpt_path", "run", "--data.root", "log.csv", "--out", "lab")
    assert set(load_predictions(Path("lab"))["participant"]) == set("01234")


def test_list_and_report_agree_on_the_published_accuracies():
    predictions = pd.read_csv(get_shared_path("authors-predictions") / "fea.csv")
    for model in PUBLISHED_MODELS.values():
        metadata = PredictionMetadata(model.run_name, section="sequences" if model.name == "lstm" else "paper")
        scores = get_published_scores(SimpleNamespace(metadata=metadata, name=metadata.name, table=predictions))
        assert 100 * scores["accuracy"] == pytest.approx(model.accuracy)


def test_imported_run_is_reported_beside_its_published_accuracy():
    write_emohevrdb(pd.read_csv(get_shared_path("authors-predictions") / "fea.csv")["sample"])
    run_cli("test", "--ckpt_path", import_model(MLP), "--data.root", "data", "--out", "out")
    assert load_metrics(Path("out"))["models"]["authors_mlp"]["paper"]["accuracy"] == 0.7169
    assert "71.69" in Path("out/report.html").read_text(encoding="utf-8")


def assert_rejected(expected_text, path="modified.keras"):
    message = run_expecting_error("import", path, "--out", "run")
    assert path in message
    assert expected_text in message
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "index", "options", "expected_text"),
    [
        ("mlp", 0, {"batch_input_shape": [None, 70]}, "its shape is (70,)"),
        ("mlp", 1, {"activation": "tanh"}, "'dense' (Dense) does not fit: its activation is tanh, expected relu"),
        ("mlp", 3, {"units": 32}, "'dense_1' (Dense) does not fit: its units is 32, expected 64"),
        ("lstm", 3, {"go_backwards": True}, "'lstm' (LSTM) does not fit: its go_backwards is True"),
        ("image", 7, {"epsilon": 1e-5}, "'stem_bn' (BatchNormalization) does not fit: its epsilon is 1e-05"),
    ],
)
def test_other_architecture_is_rejected_at_its_first_layer(name, index, options, expected_text):
    with modify_archive(name) as (layers, _):
        layers[index]["config"] |= options
        layers[-1]["config"]["units"] = 8
    assert_rejected(expected_text)


def test_lambda_layer_is_rejected():
    with modify_archive("mlp") as (layers, _):
        layers[2] |= {"class_name": "Lambda", "config": {"function": "code"}}
    assert_rejected("'dropout' (Lambda) does not fit: expected Dense")


def test_skipped_layer_is_rejected():
    with modify_archive("mlp") as (layers, _):
        layers[-1]["inbound_nodes"] = layers[2]["inbound_nodes"]
    assert_rejected("'dense_1' (Dense) does not fit")


def test_dropout_that_stays_active_is_rejected():
    with modify_archive("lstm") as (layers, _):
        layers[2]["inbound_nodes"][0]["kwargs"]["training"] = True
    assert_rejected("training=True")


def create_virtual_kernel(weights):
    layout = h5py.VirtualLayout((63, 128), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "kernel", (63, 128))
    weights.create_virtual_dataset(KERNEL, layout)


@pytest.mark.parametrize(
    ("create_kernel", "expected_text"),
    [
        (lambda weights: None, "is missing"),
        (lambda weights: weights.update({KERNEL: h5py.ExternalLink("other.h5", "kernel")}), "is an HDF5 link"),
        (lambda weights: weights.update({KERNEL: h5py.SoftLink("/layers/dense_1/vars/0")}), "is an HDF5 link"),
        (lambda weights: weights.create_dataset(KERNEL, (63, 128), "f4", external="other.h5"), "is stored in another"),
        (create_virtual_kernel, "is stored in another file"),
        (lambda weights: weights.create_dataset(KERNEL, (63, 128), "f4", compression="gzip"), "is chunked"),
        (lambda weights: weights.create_dataset(KERNEL, (10**6, 10**6), "f4"), "has the shape (1000000, 1000000)"),
        (lambda weights: weights.update({KERNEL: np.full((63, 128), np.nan)}), "has NaN"),
    ],
)
def test_invalid_tensor_is_rejected(create_kernel, expected_text):
    with h5py.File("other.h5", "w") as other:
        other["kernel"] = np.ones((63, 128), np.float32)
    with modify_archive("mlp") as (_, weights):
        del weights[KERNEL]
        create_kernel(weights)
    assert_rejected(f"{KERNEL} {expected_text}")


def test_unused_tensor_is_rejected():
    with modify_archive("mlp") as (_, weights):
        weights["layers/dense/vars/2"] = np.ones(3)
    assert_rejected("layers/dense/vars/2 belongs to no layer")


def test_damaged_or_oversized_archive_is_rejected():
    content = bytearray(MLP.read_bytes())
    Path("truncated.keras").write_bytes(content[:-100])
    assert_rejected("is truncated", "truncated.keras")
    size_offset = content.rindex(b"PK\x01\x02") + 24  # the last member's size, in the central directory
    for declared_size, expected_text in ((2**31, "unpacks to 2,147,483,648 bytes"), (1000, "Bad CRC")):
        struct.pack_into("<I", content, size_offset, declared_size)
        Path("modified.keras").write_bytes(content)
        assert_rejected(expected_text)
    with zipfile.ZipFile("other.keras", "w") as archive:
        archive.writestr("notes.txt", "")
    assert_rejected("metadata.json", "other.keras")
    with modify_archive("mlp") as (layers, _):
        del layers[1]["inbound_nodes"]
    assert_rejected("cannot read config.json")
