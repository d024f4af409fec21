"""`listen` in a subprocess, with datagrams on the loopback interface."""

import json
import re
import shlex
import socket
import struct
import threading
import time
from pathlib import Path

import headset
import numpy as np
import pandas as pd
import pytest
from helpers import (
    load_predictions,
    load_real_log,
    read_validated_samples,
    run_cli,
    run_expecting_error,
    start_without_torch,
)
from hypothesis import example, given
from hypothesis import strategies as st
from pythonosc.osc_bundle import OscBundle

from lightning_fer.live.receivers import PARSERS_BY_SOURCE
from lightning_fer.schema import EMOTIONS

WEIGHTS = np.linspace(0, 1, 70, dtype=np.float32)
INVALID_DATAGRAMS = b"Unknown\0" + bytes(40), b"Face2Fb\0" + bytes(100), b"#bundle\0" + bytes(8) + struct.pack(">i", -4)


def start_listener(*options):
    process = start_without_torch("listen", "--port", 0, *options)
    line = next(line for line in process.stderr if "Listening" in line or "rror" in line)
    return process, int(re.search(r"port (\d+)", line)[1])


@pytest.mark.parametrize("source", PARSERS_BY_SOURCE)
def test_replayed_log_gives_the_same_expressions_as_predict(get_onnx_path, tmp_path, source):
    times, faces = headset.frames_of(load_real_log()[600:900])  # benchmarks/live.py replays all of it
    faces[100:140] = [None] * 40
    datagrams = list(map(getattr(headset, source), faces))
    datagrams[50] = [*INVALID_DATAGRAMS, *getattr(headset, source)(WEIGHTS + 1), *datagrams[50]]
    model = "--ckpt_path", get_onnx_path("lstm"), "--smoothing", 0.2
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        output_args = "--json", "--osc", receiver.getsockname()[1]
        process, port = start_listener(*model, *output_args, "--source", source, "--out", "me.csv", "--seconds", 5)
        threading.Thread(target=headset.replay, args=(port, times, datagrams)).start()
        stdout, stderr = process.communicate(timeout=60)
        first_bundle = {message.address: message.params[0] for message in OscBundle(receiver.recv(9999))}
    assert process.returncode == 0 and "4 bad datagrams" in stderr and "eye tracking" not in stderr

    recorded, lines = read_validated_samples("me.csv"), list(map(json.loads, stdout.splitlines()))
    np.testing.assert_array_equal(
        recorded.fea[recorded.table["has_fea"]], [face[:63] for face in faces if face is not None]
    )
    assert recorded.table["lost"][[100, len(recorded) - 1]].all()  # a missing face, and the timeout at the end
    run_cli("predict", *model, "--data.root", "me.csv", "--out", "out")
    rows = load_predictions(tmp_path / "out")
    assert [line["expression"] or "" for line in lines] == rows["predicted"].fillna("").tolist()
    sent = [line["probabilities"] or dict.fromkeys(EMOTIONS) for line in lines]
    np.testing.assert_allclose(pd.DataFrame(sent, dtype=float), rows.filter(like="p_"), atol=1e-4)
    assert first_bundle["/lightning_fer/expression"] == rows["predicted"][0]
    assert first_bundle["/lightning_fer/probability/fear"] == pytest.approx(rows["p_fear"][0], abs=1e-5)


def test_received_frames_survive_sigkill(tmp_path):
    process, port = start_listener("--out", "me.csv", "--participant", "010")
    headset.replay(port, np.arange(40) / 100, [headset.alvr(WEIGHTS * (1 - index / 99)) for index in range(40)])
    time.sleep(1)
    process.kill()
    process.communicate()
    table = read_validated_samples("me.csv").table
    assert table["has_fea"].sum() == 40 and set(table["participant"]) == {"010"}
    before = Path("me.csv").read_bytes()
    assert "never replaced" in run_expecting_error("listen", "--port", 0, "--out", "me.csv")
    assert "No frame has arrived" in run_expecting_error("listen", "--port", 0, "--out", "none.csv", "--seconds", 0.1)
    assert [file.read_bytes() for file in tmp_path.glob("*.csv")] == [before]
    assert "--osc has no effect without --ckpt_path" in run_expecting_error("listen", "--osc", 9000)


def test_missing_eye_tracking_is_reported_once():
    process, port = start_listener("--seconds", 1.5)
    weights = np.where([name.startswith("EyesLook") for name in headset.NAMES], 0, WEIGHTS)
    headset.replay(port, np.arange(80) / 400, [headset.alvr(weights)] * 80)
    stderr = process.communicate(timeout=60)[1]
    assert stderr.count("eye tracking is off") == 1 and "80 tracked" in stderr


def test_prompted_recording_trains_a_personal_model(tmp_path):
    process, port = start_listener("--prompt", "--classes", "[Smile, frown]", "--hold", 0.3, "--out", "me.csv")
    prompts, rng = ["frown"], np.random.default_rng(0)

    def send_prompted_frames():
        while process.poll() is None:
            face = rng.uniform(0, 0.2, 70) + 0.7 * (np.arange(70) // 8 == (prompts[-1] == "smile"))
            headset.replay(port, [0, 0.01], [headset.alvr(face), []])

    threading.Thread(target=send_prompted_frames).start()
    for line in process.stderr:
        prompts += re.findall(r"now show (\w+)", line)
    assert process.wait() == 0 and prompts[1:] == ["smile", "frown"] * 3
    run_cli(*shlex.split(line.partition("lightning-fer ")[2]), "--trainer.max_epochs", 20, "--out", "run")
    run_cli("test", "--ckpt_path", "run", "--data.root", "me.csv", "--report", "false")
    rows = load_predictions(tmp_path / "run/test")
    assert set(rows["label"]) == {"smile", "frown"} and (rows["label"] == rows["predicted"]).mean() > 0.9
    assert "Calibrated on frown" in run_cli("calibrate", "--ckpt_path", "run", "--data.root", "me.csv")


def test_dropped_datagram_does_not_mix_two_frames():
    parser, (first, second) = PARSERS_BY_SOURCE["steamlink"](), map(headset.steamlink, (WEIGHTS, WEIGHTS / 2))
    (frame,) = [frame for part in (first[0], *first[2:], *second) for frame in parser.parse_frames(part)]
    np.testing.assert_array_equal(frame, WEIGHTS[:63] / 2)
    np.testing.assert_array_equal(
        PARSERS_BY_SOURCE["alvr"]().parse_frames(b"FaceFb\0\0" + WEIGHTS[:63].tobytes()), [WEIGHTS[:63]]
    )
    assert PARSERS_BY_SOURCE["alvr"]().parse_frames(b"FacePico" + bytes(288)) == [None]


@given(
    st.sampled_from(list(PARSERS_BY_SOURCE)),
    st.lists(st.tuples(st.integers(0, 300), st.binary(max_size=8)), max_size=4),
)
@example("alvr", [])
@example("steamlink", [])
def test_corrupted_datagram_gives_valid_weights_or_value_error(source, corruptions):
    parser, parts = PARSERS_BY_SOURCE[source](), list(map(bytearray, getattr(headset, source)(WEIGHTS)))
    for offset, content in corruptions:
        parts[0][offset : offset + 4] = content
    is_corrupted = parts != getattr(headset, source)(WEIGHTS)
    try:
        frames = [frame for part in parts for frame in parser.parse_frames(bytes(part))]
    except ValueError:
        assert is_corrupted
        return
    if not is_corrupted:
        np.testing.assert_array_equal(frames, [WEIGHTS[:63]])
    assert len(frames) <= 1
    assert all(frame is None or (frame.shape == (63,) and 0 <= frame.min() <= frame.max() <= 1) for frame in frames)
