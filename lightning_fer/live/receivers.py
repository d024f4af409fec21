"""Receivers for the UDP streams in which ALVR and Steam Link forward a Quest Pro's face weights."""

import socket
import struct
import time
from collections.abc import Iterator

import numpy as np

from lightning_fer.data.sequences import MAX_GAP_S, SEQUENCE_RATE_HZ
from lightning_fer.data.tracking import find_lost_frames, is_out_of_range
from lightning_fer.errors import UserError
from lightning_fer.schema import FEA_NAMES

Frame = np.ndarray | None  # 63 weights, or None for lost tracking
_POLL_INTERVAL_S = 0.1  # socket timeout until the first frame arrives
_GAZE_INDICES = [index for index, name in enumerate(FEA_NAMES) if name.startswith("EyesLook")]
_MIN_FRAMES_WITHOUT_GAZE = 30


class Alvr:
    """A datagram is a sequence of blocks, each an 8-byte tag followed by little-endian floats."""

    title, port = "ALVR", 41463
    _FACE_TAGS = {b"Face2Fb\0": 70, b"FaceFb\0\0": 63}  # noqa: RUF012
    _FLOAT_COUNTS = _FACE_TAGS | {b"EyesQuat": 8, b"CombQuat": 4, b"FacePico": 72, b"EyesHtc\0": 14, b"LipHtc\0\0": 37}

    def parse_frames(self, datagram: bytes) -> list[Frame]:
        """Parse `datagram`. Raises ValueError if it is malformed."""
        while datagram:
            tag = datagram[:8]
            if tag not in self._FLOAT_COUNTS:
                raise ValueError(f"unknown block tag {tag!r}")
            values = np.frombuffer(datagram, "<f4", self._FLOAT_COUNTS[tag], offset=8)
            if tag in self._FACE_TAGS:
                return [_validate_weights(values[: len(FEA_NAMES)])]
            datagram = datagram[8 + values.nbytes :]
        return [None]


class SteamLink:
    """OSC, with a message for each weight. One frame spans several datagrams."""

    title, port = "Steam Link", 9015
    _INDICES = {f"/sl/xrfb/facew/{name}": index for index, name in enumerate(FEA_NAMES)}  # noqa: RUF012

    def __init__(self) -> None:
        self._partial_frame: dict[int, float] = {}

    def parse_frames(self, datagram: bytes) -> list[Frame]:
        """Parse `datagram`. Raises ValueError if it is malformed."""
        messages = _parse_osc_messages(datagram)
        weights = [(self._INDICES[address], values) for address, values in messages if address in self._INDICES]
        if not all(len(values) == 1 and isinstance(values[0], int | float) for _, values in weights):
            raise ValueError("each weight message must hold one number")
        frames = []
        for index, (value,) in weights:
            if index == 0 or index in self._partial_frame:  # a new frame: never mix two after packet loss
                self._partial_frame.clear()
            self._partial_frame[index] = value
            if len(self._partial_frame) == len(FEA_NAMES):
                frame = np.array([self._partial_frame.pop(index) for index in range(len(FEA_NAMES))], np.float32)
                frames.append(_validate_weights(frame))
        return frames


PARSERS_BY_SOURCE: dict[str, type[Alvr | SteamLink]] = {"alvr": Alvr, "steamlink": SteamLink}


class HeadsetReceiver:
    """Receives frames with Unix timestamps. After the first frame, a gap in the stream yields lost frames at 30 Hz."""

    def __init__(self, source: str, port: int | None, host: str) -> None:
        self.format = PARSERS_BY_SOURCE[source]()
        self.invalid_datagram_count = 0  # datagrams
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
        port = self.format.port if port is None else port
        try:
            self._socket.bind((host, port))
        except (OSError, OverflowError) as error:
            self._socket.close()
            raise UserError(
                f"Cannot listen on {host}, UDP port {port}: {error}. Close the program that uses it, such as "
                "VRCFaceTracking, or choose another --port."
            ) from error
        self.port = self._socket.getsockname()[1]

    def iter_frames(self, seconds: float | None) -> Iterator[tuple[float, Frame]]:
        """Yield (timestamp, frame) for `seconds`, or indefinitely if it is None."""
        start_time = time.monotonic()
        unix_offset = time.time() - start_time  # keeps timestamps monotonic if the system clock is adjusted
        deadline = None  # for the next frame
        while seconds is None or time.monotonic() < start_time + seconds:
            timeout = _POLL_INTERVAL_S if deadline is None else max(deadline - time.monotonic(), 1e-4)
            frames = self._receive_frames(timeout)
            now = time.monotonic()
            if frames:
                deadline = now + MAX_GAP_S
            elif (
                deadline is not None and now >= deadline and (frames is None or now >= deadline + 1 / SEQUENCE_RATE_HZ)
            ):
                frames, deadline = [None], now + 1 / SEQUENCE_RATE_HZ
            for frame in frames or ():
                yield round(unix_offset + now, 6), frame

    def close(self) -> None:
        self._socket.close()

    def _receive_frames(self, timeout: float) -> list[Frame] | None:
        """Return None on timeout."""
        self._socket.settimeout(timeout)
        try:
            return self.format.parse_frames(self._socket.recv(65_536))
        except TimeoutError:
            return None
        except ValueError:
            self.invalid_datagram_count += 1
            return []


class GazeMonitor:
    """Without the eye-tracking permission, OpenXR sets the eight EyesLook* weights to 0, and the frame stays valid."""

    def __init__(self) -> None:
        self._zero_frame_count = 0  # consecutive
        self._has_warned = False

    def should_warn(self, frame: Frame) -> bool:
        """Return True once, when the gaze weights have been 0 in `_MIN_FRAMES_WITHOUT_GAZE` tracked frames."""
        if frame is None or self._has_warned:
            return False
        self._zero_frame_count = 0 if frame[_GAZE_INDICES].any() else self._zero_frame_count + 1
        self._has_warned = self._zero_frame_count >= _MIN_FRAMES_WITHOUT_GAZE
        return self._has_warned


def _validate_weights(weights: np.ndarray) -> Frame:
    if find_lost_frames(weights[None])[0]:
        return None
    if is_out_of_range(weights).any():
        raise ValueError("weights must be in [0, 1]")
    return weights.clip(0, 1)


def _parse_osc_messages(datagram: bytes) -> list[tuple[str, list]]:
    """Return (address, values) in order. python-osc's bundle parser loops forever on a negative element size."""
    from pythonosc.osc_message import OscMessage, ParseError

    messages, pending = [], [datagram]
    try:
        while pending:
            element = pending.pop()
            if element.startswith(b"/") and not len(element) % 4:
                message = OscMessage(element)
                messages.append((message.address, message.params))
            elif element.startswith(b"#bundle\0"):
                pending += reversed(list(_iter_bundle_elements(element)))
            else:
                raise ValueError("invalid OSC packet")
    except (ParseError, struct.error, IndexError, OverflowError) as error:
        raise ValueError("invalid OSC packet") from error
    return messages


def _iter_bundle_elements(bundle: bytes) -> Iterator[bytes]:
    offset = 16  # after "#bundle\0" and the time tag
    while offset != len(bundle):
        (size,) = struct.unpack_from(">I", bundle, offset)
        yield bundle[offset + 4 : offset + 4 + size]
        offset += 4 + size
