"""Headset datagrams, encoded from the format specifications independently of the package's parsers."""

import socket
import struct
import time

from lightning_fer.schema import FEA_NAMES

TONGUE_NAMES = ["TongueTipInterdental", "TongueTipAlveolar", "FrontDorsalPalate", "MidDorsalPalate", "BackDorsalVelar"]
NAMES = [*FEA_NAMES, *TONGUE_NAMES, "TongueOut", "TongueRetreat"]


def alvr(weights):
    """Encode one frame. `weights` has 70 values, or is None for lost tracking."""
    eyes = b"EyesQuat" + struct.pack("<8f", *[0, 0, 0, 1] * 2)
    return [b"" if weights is None else eyes + b"Face2Fb\0" + struct.pack("<70f", *weights)]


def encode_osc_message(address, *values):
    strings = (text.encode() + b"\0" * (4 - len(text) % 4) for text in (address, "," + "f" * len(values)))
    return b"".join(strings) + struct.pack(f">{len(values)}f", *values)


def encode_osc_bundle(elements):
    return (
        b"#bundle\0"
        + struct.pack(">Q", 1)
        + b"".join(struct.pack(">i", len(element)) + element for element in elements)
    )


def steamlink(weights):
    gaze = encode_osc_message("/sl/eyeTrackedGazePoint", 0, 0, -1)
    if weights is None:
        return [gaze]
    face = [encode_osc_message(f"/sl/xrfb/facew/{name}", value) for name, value in zip(NAMES, weights, strict=True)]
    first = [gaze, *(encode_osc_message(f"/sl/xrfb/facec/{half}Face", 1) for half in ("Lower", "Upper"))]
    return [
        encode_osc_bundle(first + face[:21]),
        encode_osc_bundle(face[21:41]),
        encode_osc_bundle(face[41:63]),
        encode_osc_bundle(face[63:]),
    ]


def replay(port, times, datagrams):
    """Send each frame's datagrams at its time, on the loopback interface."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        start_time = time.monotonic() - times[0]
        for send_time, parts in zip(times, datagrams, strict=True):
            time.sleep(max(start_time + send_time - time.monotonic(), 0))
            for part in parts:
                sender.sendto(part, ("127.0.0.1", port))


def frames_of(log):
    """The times and the 70 weights of a ResXR log, with None for lost tracking."""
    weights = log.iloc[:, 3:73].to_numpy("float32")
    return log["timeSinceStartup"].tolist(), [
        row if is_tracked else None for row, is_tracked in zip(weights, log["Face_Status"], strict=True)
    ]
