"""JSON and OSC output of each frame's prediction."""

import json
import re
import socket
from contextlib import suppress

from lightning_fer.errors import UserError


def format_json_line(time: float, expression: str | None, probabilities: dict[str, float]) -> str:
    rounded = {name: round(value, 4) for name, value in probabilities.items()} if expression else None
    return json.dumps({"time": time, "expression": expression, "probabilities": rounded})


class OscSender:
    """`target` is a port on this machine, or host:port."""

    def __init__(self, target: str) -> None:
        host, _, port = target.rpartition(":")
        try:
            if not 0 < int(port) < 2**16:
                raise ValueError("the port is out of range")
            self._address = socket.gethostbyname(host or "127.0.0.1"), int(port)
        except (OSError, ValueError) as error:
            raise UserError(f"--osc must be a port or host:port, got '{target}' ({error}).") from error
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)

    def send(self, expression: str | None, probabilities: dict[str, float]) -> None:
        """Send one bundle. While tracking is lost, the expression is empty and each probability is 0."""
        from pythonosc.osc_bundle_builder import IMMEDIATELY, OscBundleBuilder
        from pythonosc.osc_message_builder import OscMessageBuilder

        bundle = OscBundleBuilder(IMMEDIATELY)
        messages: list[tuple[str, str | float]] = [("expression", expression or "")]
        for name, value in probabilities.items():  # OSC treats some characters in an address as wildcards
            messages.append(("probability/" + re.sub(r"[^\w.+-]", "_", name), value if expression else 0.0))
        for address, content in messages:
            message = OscMessageBuilder(f"/lightning_fer/{address}")
            message.add_arg(content)
            bundle.add_content(message.build())  # type: ignore[arg-type]
        with suppress(OSError):  # an unreachable receiver must not stop a recording
            self._socket.sendto(bundle.build().dgram, self._address)

    def close(self) -> None:
        self._socket.close()
