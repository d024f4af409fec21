"""An HTTP server for a `Predictor`, with the routes that the EmojiHeroVR game expects."""

import asyncio
import base64
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import FastAPI, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from starlette.formparsers import MultiPartParser

from lightning_fer import __version__
from lightning_fer.data.images import apply_exif_orientation, open_image
from lightning_fer.data.inputs import FEA, IMAGE, INPUTS
from lightning_fer.data.sequences import SEQUENCE_LENGTH
from lightning_fer.errors import InputTooLargeError, UserError
from lightning_fer.inference.predictor import Predictor
from lightning_fer.live.middleware import MAX_BODY_BYTES, RequestLimitMiddleware, create_overload_error
from lightning_fer.schema import EMOTIONS, SYNTHETIC_NOTICE

MAX_PIXELS = 9_000_000  # 4K has 8.3 million
_QUEUE_TIMEOUT_S = 0.4  # from a request's arrival to the start of inference. The game times out after 1 s
_MAX_FEATURES = 1000
_IMAGE_FORMATS = ("JPEG", "PNG")  # requests are untrusted, so Pillow's other decoders are not exposed

Probabilities = dict[str, float]
_Frame = Annotated[list[float], Field(max_length=_MAX_FEATURES, fail_fast=True)]
_NamedFrame = Annotated[dict[str, float], Field(max_length=_MAX_FEATURES)]
_Frames = Annotated[list[_Frame], Field(max_length=SEQUENCE_LENGTH, fail_fast=True)]


class Sample(BaseModel):
    """The model's inputs. A product fusion also accepts a subset of them."""

    model_config = ConfigDict(extra="forbid")

    fea: _Frame | _NamedFrame | None = Field(
        None, description="One frame's weights, in the headset's order or by name."
    )
    sequence: _Frames | None = Field(None, description="For a model of sequences: 30 frames at 30 Hz, oldest first.")
    image: str | None = Field(None, description="A JPEG or PNG file in base64.")
    central: str | None = Field(None, description="For a model of all views, instead of `image`.")
    side: str | None = Field(None, description="For a model of all views.")


class Problem(BaseModel):
    detail: str


def describe_game_incompatibility(predictor: Predictor) -> str:
    """Return why the game cannot use this model, or "" if it can."""
    if not set(predictor.classes) <= set(EMOTIONS):  # the game reads a response with other keys as anger
        return f"The game supports seven expressions, and this model has the classes {', '.join(predictor.classes)}."
    has_image = any(INPUTS[name].is_image for name in predictor.inputs)
    if not (has_image and (len(predictor.inputs) == 1 or predictor.tolerates_missing)):
        return "The game sends only images, and this model needs FEAs."
    return ""


def create_app(predictor: Predictor, only_local: bool = True) -> FastAPI:
    description = f"The model takes {' and '.join(predictor.inputs)}, and predicts {', '.join(predictor.classes)}."
    reasons = {403: "Another origin", 413: "Too large", 422: "No face, no tracking, or bad input", 503: "Overloaded"}
    app = FastAPI(
        title="lightning-fer",
        version=__version__,
        description=f"{description} {SYNTHETIC_NOTICE}" if predictor.synthetic else description,
        responses={status: {"model": Problem, "description": reason} for status, reason in reasons.items()},
        docs_url=None,  # these two pages would load scripts from other sites
        redoc_url=None,
    )
    app.add_middleware(RequestLimitMiddleware, only_local=only_local)
    app.add_exception_handler(UserError, _handle_input_error)
    app.add_exception_handler(RequestValidationError, _handle_input_error)
    MultiPartParser.spool_max_size = MAX_BODY_BYTES  # keeps large uploads in memory, not in a temporary file
    model_lock = asyncio.Lock()
    executor = ThreadPoolExecutor(1)

    async def run_inference(request: Request, decode_inputs: Callable[[], dict[str, Any]]) -> Probabilities:
        """Requests are serialized, including `decode_inputs`, since the model uses all cores."""
        try:
            async with asyncio.timeout(request.state.arrived + _QUEUE_TIMEOUT_S - time.monotonic()):
                await model_lock.acquire()
        except TimeoutError:
            raise create_overload_error() from None
        try:
            return await asyncio.wrap_future(executor.submit(lambda: _predict(predictor, decode_inputs())))
        finally:
            model_lock.release()

    @app.get("/ping")
    async def ping() -> str:
        return "ping"

    text_body_schema = {"requestBody": {"required": True, "content": {"text/plain": {"schema": {"type": "string"}}}}}

    @app.post("/recognize/base64", openapi_extra=text_body_schema)
    async def recognize_base64(request: Request) -> Probabilities:
        """The game's route. The body is a JPEG or PNG file in base64, and the response has all seven expressions."""
        if problem := describe_game_incompatibility(predictor):
            raise UserError(f"{problem} Use /recognize/json, or serve another model.")
        body = await request.body()
        probabilities = await run_inference(request, lambda: {IMAGE.name: _load_image(_decode_base64(body))})
        return dict.fromkeys(EMOTIONS, 0.0) | probabilities

    @app.post("/recognize/file")
    async def recognize_file(request: Request, file: UploadFile) -> Probabilities:
        """A JPEG or PNG file, as the field `file` of a form."""
        content = await file.read()
        return await run_inference(request, lambda: {IMAGE.name: _load_image(content)})

    @app.post("/recognize/json")
    async def recognize_json(request: Request, sample: Sample) -> Probabilities:
        """FEAs, an image, or both."""
        fields = sample.model_dump(exclude_none=True).items()
        return await run_inference(
            request,
            lambda: {
                name: _load_image(_decode_base64(value)) if INPUTS[name].is_image else value for name, value in fields
            },
        )

    return app


def _predict(predictor: Predictor, provided: dict[str, Any]) -> Probabilities:
    if IMAGE.name in provided and "central" in predictor.inputs and "central" not in provided:
        provided["central"] = provided.pop(IMAGE.name)
    inputs = set(predictor.inputs)
    lacks_inputs = provided.keys() < inputs and not predictor.tolerates_missing
    if not provided or not provided.keys() <= inputs or lacks_inputs:
        expected, sent = (" and ".join(names) or "nothing" for names in (predictor.inputs, provided))
        raise UserError(f"The model takes {expected}, and the request has {sent}. Send its fields to /recognize/json.")
    probabilities: Any = predictor(**provided)
    if not isinstance(probabilities, dict):
        raise UserError("The request has no frame. Send one sample.")
    if any(map(math.isnan, probabilities.values())):
        parts = {INPUTS[name].part for name in provided}
        if FEA.part not in parts:
            raise UserError("No face detected")
        raise UserError("No face detected, or tracking is lost" if IMAGE.part in parts else "Tracking is lost")
    return {name: round(value, 4) for name, value in probabilities.items()}


def _decode_base64(text: str | bytes) -> bytes:
    try:
        return base64.b64decode(text[:0].join(text.split()), validate=True)  # type: ignore[arg-type]
    except ValueError:
        raise UserError("The image is not in base64. Send it without quotes, and without a data: prefix.") from None


def _load_image(content: bytes) -> Image.Image:
    with open_image("The image", content, MAX_PIXELS, _IMAGE_FORMATS) as image:
        image.load()
        return apply_exif_orientation(image)


async def _handle_input_error(_: Request, error: Exception) -> JSONResponse:
    """Respond with a short `detail`. FastAPI's default handler echoes the whole input, and fails on a NaN in it."""
    detail = str(error) if isinstance(error, UserError) else ""
    if isinstance(error, RequestValidationError) and isinstance(error.body, bytes):  # FastAPI has not parsed it as JSON
        detail = "The body is not declared as JSON. Send the header Content-Type: application/json."
    elif isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        field_name = str(first_error["loc"][:2][-1])[:50]
        detail = "Invalid JSON" if first_error["type"] == "json_invalid" else f"{field_name}: {first_error['msg']}"
    return JSONResponse({"detail": detail[:500]}, 413 if isinstance(error, InputTooLargeError) else 422)
