"""ASGI middleware that rejects cross-origin, oversized, slow and excess requests before routing."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 8 * 2**20  # a 1280×720 frame is 0.2 MiB as the game sends it, and 3 MiB as a PNG
_MAX_CONCURRENT_REQUESTS = 32  # bounds the memory for buffered bodies
_BODY_TIMEOUT_S = 5
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def create_overload_error() -> HTTPException:
    return HTTPException(503, "The server is overloaded. Send fewer requests.", {"Retry-After": "1"})


class RequestLimitMiddleware:
    """With `only_local`, the server listens on the loopback, so any other Host header indicates DNS rebinding."""

    def __init__(self, app: ASGIApp, only_local: bool) -> None:
        self.app, self.only_local = app, only_local
        self.active_request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        scope.setdefault("state", {})["arrived"] = time.monotonic()
        self.active_request_count += 1
        headers, chunks = Headers(scope=scope), _iter_body_chunks(receive)
        try:
            self._validate_request(headers)
            body = await _read_body(chunks)
        except HTTPException as error:
            # Closing a socket with unread data resets it, and a client that is still sending never sees the response.
            if "expect" not in headers:  # with Expect: 100-continue, the client waits for the response
                with suppress(HTTPException):
                    async for _ in chunks:
                        pass
            await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(scope, receive, send)
        else:
            pending_messages = [body]

            async def replay_body() -> Message:
                return pending_messages.pop() if pending_messages else await receive()

            await self.app(scope, replay_body, send)
        finally:
            self.active_request_count -= 1

    def _validate_request(self, headers: Headers) -> None:
        host = headers.get("host", "localhost").lower()
        # Without CORS headers, a page cannot read the response, but can still make a browser POST plain text.
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            raise HTTPException(403, "Requests from other origins are not allowed.")
        if self.only_local and _parse_hostname(host) not in _LOOPBACK_HOSTS:
            raise HTTPException(403, "The Host header must be localhost. For other names, set --host.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _create_too_large_error()
        if self.active_request_count > _MAX_CONCURRENT_REQUESTS:
            raise create_overload_error()


async def _iter_body_chunks(receive: Receive) -> AsyncIterator[bytes]:
    deadline = time.monotonic() + _BODY_TIMEOUT_S
    message: Message = {"more_body": True}
    while message.get("more_body"):
        try:
            message = await asyncio.wait_for(receive(), max(deadline - time.monotonic(), 0))
        except TimeoutError:
            raise HTTPException(408, f"The request body was not received within {_BODY_TIMEOUT_S} s.") from None
        if message["type"] != "http.request":
            raise HTTPException(400, "The client disconnected before sending the whole body.")
        yield message.get("body", b"")


async def _read_body(chunks: AsyncIterator[bytes]) -> Message:
    """Starlette's RequestBodyLimitMiddleware is no substitute: its 413 is plain text, without the JSON `detail`."""
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise _create_too_large_error()
    return {"type": "http.request", "body": bytes(body)}


def _create_too_large_error() -> HTTPException:
    return HTTPException(413, f"The request is over {MAX_BODY_BYTES >> 20} MiB. Send a JPEG of about 1280×720.")


def _parse_hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
