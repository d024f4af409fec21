"""Image loading and preprocessing, shared by training and prediction."""

import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lightning_fer.data.directories import IMAGE_FORMATS
from lightning_fer.data.face_detection import Box, crop_face, find_face
from lightning_fer.errors import InputTooLargeError, UserError
from lightning_fer.schema import IMAGE_SIZE
from lightning_fer.utils.console import create_progress_bar
from lightning_fer.utils.text import format_truncated_list

MAX_PIXELS = 120_000_000
MAX_BYTES = 200 * 2**20
_MAX_UNSCALED_BITS = 14  # cameras store 10, 12 or 14 bits in the low bits of a 16-bit file
DECODE_THREAD_COUNT = 8  # Pillow decodes outside the GIL


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation and convert to RGB."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def pad_to_square(image: Image.Image) -> np.ndarray:
    """Resize to [224, 224, 3] uint8, preserving the aspect ratio with black padding."""
    if image.size != (IMAGE_SIZE, IMAGE_SIZE):
        image = ImageOps.pad(image, (IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    return np.asarray(image)


def is_likely_uncropped(width: int, height: int) -> bool:
    """Whether the size or aspect ratio suggests a full camera frame."""
    return max(width, height) > 600 or width >= max(320, 1.25 * height)


def load_image(path: str, crop: bool = False) -> np.ndarray:
    """With `crop`, return a black image if no face is detected."""
    face = _find_cached_face(*_get_cache_key(path)) if crop else None
    if crop and not face:
        return np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    with open_image(path) as image:
        return (
            crop_face(np.asarray(apply_exif_orientation(image)), face)
            if face
            else pad_to_square(apply_exif_orientation(image))
        )


def load_images(paths: Sequence[str], threads: int = DECODE_THREAD_COUNT, crop: bool = False) -> np.ndarray:
    """Return [images, 224, 224, 3] uint8. An empty path denotes a missing image, which is black."""
    pixels = np.zeros((len(paths), IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)

    def load_row(row: int) -> None:
        if paths[row]:
            pixels[row] = load_image(paths[row], crop)

    with ThreadPoolExecutor(max(threads, 1)) as pool:
        list(pool.map(load_row, range(len(paths))))
    return pixels


def have_faces(paths: Sequence[str]) -> np.ndarray:
    with ThreadPoolExecutor(DECODE_THREAD_COUNT) as pool:
        has_face = pool.map(lambda path: bool(path and _find_cached_face(*_get_cache_key(path))), paths)
        return np.fromiter(create_progress_bar(has_face, "Finding faces", total=len(paths)), bool)


def compute_image_digest(path: str) -> bytes:
    """Return the file's SHA-256. Raise UserError if it cannot be decoded."""
    return _read_image_info(*_get_cache_key(path))[0]


def find_image_problems(paths: Sequence[str], crop: bool | None) -> list[str]:
    """Report unreadable images and, if `crop` is None, images that look uncropped."""
    problems, uncropped = [], []
    for path in paths:
        try:
            width, height = _read_image_info(*_get_cache_key(path))[1]
            if crop is None and is_likely_uncropped(width, height):
                uncropped.append(f"{path} ({width}×{height} px)")
        except UserError as error:
            problems.append(str(error))
    if uncropped:
        problems.append(
            f"The models take faces, and this may be a whole frame: {format_truncated_list(uncropped, 1)}. "
            "Pass --data.crop true to detect and crop the faces, "
            "or --data.crop false if the photos are cropped already."
        )
    return problems


def check_bit_depth(image: Image.Image, name: str) -> None:
    """Reject values that are not scaled to 8 or 16 bits, because the file does not declare their range."""
    # Pillow keeps only the high byte of 16-bit color. Until the image is loaded, its raw mode shows that.
    is_16_bit_color = re.search(r";16[BLN]", str(getattr(image, "tile", "")))
    if image.mode.startswith("I"):
        bit_count = int(np.asarray(image).max()).bit_length()
    elif image.mode == "F":
        raise UserError(f"{name} has 32-bit floating-point values of an unknown range. Convert it to 8 bits.")
    elif is_16_bit_color:
        bit_count = 8 + int(np.asarray(image.convert("RGB")).max()).bit_length()
    else:
        return
    if 0 < bit_count <= _MAX_UNSCALED_BITS or bit_count > 16:
        raise UserError(
            f"{name} has a bit depth of {bit_count} by its values, and would be read as 16 bits. "
            "Scale it to the full range of 8 or 16 bits."
        )


@contextmanager
def open_image(
    path: str, content: bytes | None = None, max_pixels: int = MAX_PIXELS, formats: tuple[str, ...] = IMAGE_FORMATS
) -> Iterator[Image.Image]:
    """Open the file at `path`, or `content` if provided, in which case `path` is only used in error messages."""
    size_message = f"{path} is over {max_pixels // 10**6} megapixels. Make it smaller."
    try:
        with Image.open(io.BytesIO(_read_bytes(path) if content is None else content), formats=formats) as image:
            if image.width * image.height > max_pixels:
                raise InputTooLargeError(size_message)
            check_bit_depth(image, path)
            yield image
    except Image.DecompressionBombError as error:
        raise InputTooLargeError(size_message) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is unreadable as an image. Replace it with a JPEG or PNG file.") from error


def _get_cache_key(path: str) -> tuple[str, int, int, int]:
    """Return the path, inode, size and ctime, so that a modified file invalidates its cached results."""
    try:
        status = Path(path).stat()
    except OSError as error:
        raise UserError(
            f"{path}: {error.strerror}. Correct the path, or set --data.images to the image directory."
        ) from error
    return path, status.st_ino, status.st_size, status.st_ctime_ns


def _read_bytes(path: str) -> bytes:
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise InputTooLargeError(f"{path} is over {MAX_BYTES >> 20} MiB. Make it smaller.")
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"{path} is unreadable: {error.strerror}. Check the path.") from error


@cache
def _read_image_info(path: str, *_: int) -> tuple[bytes, tuple[int, int]]:
    """Return the file's SHA-256, and its width and height after EXIF orientation."""
    content = _read_bytes(path)
    with open_image(path, content) as image:
        width, height = image.size
        image.draft("L", (1, 1))  # a JPEG is still read to its end, in a fraction of the time
        image.load()
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return hashlib.sha256(content).digest(), (height, width) if is_transposed else (width, height)


@cache
def _find_cached_face(path: str, *_: int) -> Box | None:
    with open_image(path) as image:
        return find_face(np.asarray(apply_exif_orientation(image)))
