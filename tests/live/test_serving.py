"""Exported models without torch, and `serve` in a subprocess on the loopback interface."""

import base64
import io
import re
import signal
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import light
import numpy as np
import pandas as pd
import pytest
from helpers import (
    create_log,
    export_run,
    load_predictions,
    run_cli,
    run_expecting_error,
    start_without_torch,
    write_log,
)
from PIL import Image

from lightning_fer import Predictor
from lightning_fer.live.server import describe_game_incompatibility
from lightning_fer.schema import EMOTIONS, FEA_NAMES

FEA = np.linspace(0, 0.5, 63).tolist()


@contextmanager
def start_server(model, *options):
    process = start_without_torch(
        "serve",
        "--ckpt_path",
        model,
        "--port",
        0,
        *options,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        line = next((line for line in process.stdout if "Serving" in line), None) or pytest.fail(process.stderr.read())
        with httpx.Client(base_url=re.search(r"http\S+", line)[0], trust_env=False, timeout=30) as client:
            yield client
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)
    finally:
        process.kill()


def encode_image(image, image_format="JPEG"):
    image.save(file := io.BytesIO(), image_format)
    return base64.b64encode(file.getvalue())


def assert_rejected(response, status, cause):
    assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text


def test_light_requirements_are_a_subset_without_torch():
    assert light.LIGHT < light.DECLARED
    assert not any(re.match("torch|lightning|timm", requirement) for requirement in light.LIGHT)


def test_export_matches_its_checkpoint_without_torch(tmp_path):
    log = create_log().rename(columns={"Label": "Shown", "Timestamp": "When"})
    options = "--data.columns", "{label: Shown, time: When}", "--data.features", "[Brow*, Jaw*, LipCorner*]"
    run_cli(
        "fit",
        "--config",
        "lstm",
        "--data.root",
        write_log(log, "log.csv"),
        *options,
        "--trainer.max_epochs",
        1,
        "--out",
        "run",
    )
    predict = "predict", "--data.root", "log.csv", "--smoothing", 0.3
    run_cli(*predict, "--ckpt_path", "run", "--out", "with_torch")
    process = start_without_torch(*predict, f"--ckpt_path={export_run(tmp_path / 'run', tmp_path)}")
    assert "run-predict" in (printed := process.communicate())[0], printed
    pd.testing.assert_frame_equal(
        load_predictions(tmp_path / "run-predict"), load_predictions(tmp_path / "with_torch"), atol=1e-5
    )
    # An exported model stores no participant IDs, so `report` cannot rule out leakage.
    assert "--allow_leakage" in run_expecting_error("report", "run-predict")
    assert b"P3" not in (tmp_path / "run.onnx").read_bytes()[-2000:]
    assert "needs PyTorch" in start_without_torch(*predict, "--ckpt_path", "run").communicate()[1]
    assert "exported model" in run_expecting_error("test", "--ckpt_path", "run.onnx", "--data.root", "log.csv")
    (tmp_path / "truncated.onnx").write_bytes((tmp_path / "run.onnx").read_bytes()[:999])
    assert "Export it again" in run_expecting_error(*predict, "--ckpt_path", "truncated.onnx")


def test_game_protocol_and_invalid_requests(frames, trained, get_onnx_path):
    file, predictor = frames / "band-006-front.jpg", Predictor.load(trained / "late_product", crop=True)
    frame, default_headers = (
        base64.b64encode(file.read_bytes()),
        {"Content-Type": "text/plain", "accept": "application/json"},
    )
    with start_server(get_onnx_path("late_product")) as client:

        def post_base64(content, **headers):
            return client.post("recognize/base64", content=content, headers=default_headers | headers)

        def post_json(**fields):
            return client.post("recognize/json", json=fields)

        assert client.get("ping").json() == "ping"
        for response, expected in (
            (post_base64(frame), predictor(image=file)),
            (post_base64(base64.encodebytes(file.read_bytes())), predictor(image=file)),
            (client.post("recognize/file", files={"file": file.read_bytes()}), predictor(image=file)),
            (post_json(fea=FEA), predictor(fea=FEA)),
            (
                post_json(fea=dict(zip(FEA_NAMES, FEA, strict=True)), image=frame.decode()),
                predictor(image=file, fea=FEA),
            ),
        ):
            assert response.json() == pytest.approx(expected, abs=2e-4)
            assert tuple(response.json()) == EMOTIONS and all(
                round(value, 4) == value for value in response.json().values()
            )
        no_face_response = post_base64(encode_image(Image.new("RGB", (1280, 720), "wheat")))
        assert (no_face_response.status_code, no_face_response.json()) == (422, {"detail": "No face detected"})

        json_headers = {"Content-Type": "application/json"}
        for response, status, cause in (
            (post_base64(b"data:image/jpeg;base64," + frame), 422, "base64"),
            (post_base64(b""), 422, "unreadable"),
            (post_base64(frame[:20_000]), 422, "unreadable"),
            (post_base64(encode_image(Image.new("1", (9000, 9000)), "PNG")), 413, "megapixels"),
            (post_base64(b"A" * 9 * 2**20), 413, "8 MiB"),
            (post_base64(iter([b"A" * 2**20] * 9)), 413, "8 MiB"),
            (post_base64(frame, Origin="https://example.org"), 403, "origins"),
            (post_base64(frame, Host="example.org"), 403, "localhost"),
            (client.post("recognize/file", files={"photo": b"x"}), 422, "file: Field required"),
            (post_json(fea=FEA[:60]), 422, "63 values"),
            (post_json(fea=[50] * 63), 422, "from 0 to 1"),
            (post_json(fea=[0] * 63), 422, "Tracking is lost"),
            (post_json(fea=["x"] * 63), 422, "fea: Input should be a valid number"),
            (post_json(sequence=[FEA] * 30), 422, "takes image and fea"),
            (post_json(feas=FEA), 422, "feas: Extra inputs"),
            (post_json(), 422, "nothing"),
            (
                client.post("recognize/json", content="{}", headers=default_headers),
                422,
                "Content-Type: application/json",
            ),
            (post_base64(encode_image(Image.new("RGB", (64, 64)), "TIFF")), 422, "JPEG or PNG"),
            (client.post("recognize/json", content='{"fea": [NaN, "', headers=json_headers), 422, "JSON"),
            (
                client.post("recognize/json", content='{"image": NaN}', headers=json_headers),
                422,
                "image: Input should be a valid string",
            ),
        ):
            assert_rejected(response, status, cause)
        assert client.get("openapi.json").json()["paths"].keys() == {
            "/ping",
            *(f"/recognize/{route}" for route in ("base64", "file", "json")),
        }

        # urllib sends the whole body before it reads the response, and asks the server to close the connection.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for body in (b"A" * 9_000_000, iter([b"A" * 2**20] * 40)):
            with pytest.raises(urllib.error.HTTPError, match="413"):
                opener.open(f"{client.base_url}recognize/base64", body, timeout=30)

        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
            connection.sendall(b"POST /recognize/base64 HTTP/1.1\r\nHost: localhost\r\n")
            connection.sendall(b"Expect: 100-continue\r\nContent-Length: 9999\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
        assert "Choose another --port" in run_expecting_error(
            "serve", "--ckpt_path", get_onnx_path("mlp"), "--port", client.base_url.port
        )

        large = encode_image(Image.open(file).resize((3840, 2160)))
        with ThreadPoolExecutor(60) as pool:
            assert {response.status_code for response in pool.map(post_base64, [large] * 60)} == {200, 503}
        time.sleep(0.1)
        assert post_base64(frame).status_code == 200


def test_models_incompatible_with_the_game_are_rejected(log_run, trained):
    assert "classes frown" in describe_game_incompatibility(Predictor.load(log_run / "run"))
    assert "needs FEAs" in describe_game_incompatibility(Predictor.load(trained / "late_concat"))
    with start_server(export_run(trained / "lstm", ".")) as client:
        assert_rejected(client.post("recognize/base64", content=b"AAAA"), 422, "needs FEAs")
        expected = Predictor.load(trained / "lstm")([FEA] * 30)
        assert client.post("recognize/json", json={"sequence": [FEA] * 30}).json() == pytest.approx(expected, abs=2e-4)
