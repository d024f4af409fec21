"""The `serve` command."""

import errno
import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

from lightning_fer.errors import UserError
from lightning_fer.inference.predictor import Predictor
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.utils.console import print_lines
from lightning_fer.utils.extras import require_extra


def serve(
    ckpt_path: Path,
    port: int = 8765,
    host: str = "localhost",
    crop: bool = True,
    device: str = "cpu",
    config: Path | None = None,
) -> None:
    """Serve predictions over HTTP until Ctrl-C.

    Args:
        ckpt_path: An exported .onnx file, which starts fastest, or a run directory or checkpoint.
        port: The TCP port. The default is the game's, and 0 selects a free port.
        host: The address to listen on. With 0.0.0.0, anyone in your network can send requests.
        crop: Detect and crop the face in each image. Disable it for images that are already cropped.
        device: The device to run on, such as cuda.
        config: A YAML file that names the checkpoint's custom classes, if any.
    """
    require_extra("live", "`serve`", "fastapi", "uvicorn", "python_multipart")
    import uvicorn

    from lightning_fer.live.server import create_app, describe_game_incompatibility

    predictor = Predictor.load(ckpt_path, device, config, crop)
    predictor.warm_up()
    sockets = _bind_sockets(host, port)
    only_local = all(ipaddress.ip_address(listener.getsockname()[0]).is_loopback for listener in sockets)
    server_config = uvicorn.Config(create_app(predictor, only_local), log_level="error", lifespan="off", ws="none")
    server_config.load()
    if predictor.synthetic:
        print_lines(SYNTHETIC_NOTICE)
    if problem := describe_game_incompatibility(predictor):
        print_lines(f"{problem} Other programs can use /recognize/json.")
    if not only_local:
        print_lines("Other machines can reach this server. It has no password, and no encryption.")
    url_host = f"[{host}]" if ":" in host else host
    print_lines(f"Serving on http://{url_host}:{sockets[0].getsockname()[1]}/ until Ctrl-C.")
    with suppress(KeyboardInterrupt):
        uvicorn.Server(server_config).run(sockets)


def _bind_sockets(host: str, port: int) -> list[socket.socket]:
    """Listen on all addresses of `host`. Otherwise a client that tries IPv6 first can be delayed by over 1 s."""
    sockets: list[socket.socket] = []
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        for family, address in sorted({(family, address[0]) for family, *_, address in addresses}):
            try:
                sockets.append(socket.create_server((address, port), family=family))
            except OSError as error:
                if not (sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)):  # IPv6 is disabled
                    raise
            else:
                port = sockets[0].getsockname()[1]
                sockets[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms response delay
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from error
    return sockets
