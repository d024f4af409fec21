"""Converts paths, PIL images and arrays to a network's image input."""

import os
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from lightning_fer.data.face_detection import extract_face
from lightning_fer.data.images import (
    apply_exif_orientation,
    check_bit_depth,
    is_likely_uncropped,
    open_image,
    pad_to_square,
)
from lightning_fer.data.inputs import IMAGE
from lightning_fer.data.readers.columns import DEFAULT_COLUMN_NAMES
from lightning_fer.errors import UserError
from lightning_fer.inference.fea_inputs import create_header
from lightning_fer.inference.inputs import LazyInput, convert_tensor
from lightning_fer.schema import IMAGE_SIZE, VIEWS


class ImageReader:
    """With `crop`, the face is cropped from each image. If `crop` is None, images that look uncropped are rejected."""

    def __init__(self, name: str, crop: bool | None) -> None:
        self.name, self.crop = name, crop

    def __call__(self, data: Any) -> LazyInput:
        """Images are decoded later, by the result's `load`."""
        data = convert_tensor(data)
        if isinstance(data, list) and data and isinstance(data[0], list):
            data = np.array(data)
        is_single = isinstance(data, str | os.PathLike | Image.Image) or (
            isinstance(data, np.ndarray) and data.ndim in (2, 3)
        )
        images = [data] if is_single else list(data)
        present = ~np.fromiter(map(_is_missing, images), bool)

        def load(rows: np.ndarray) -> np.ndarray:
            pixels = np.zeros((len(rows), IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
            for index, row in enumerate(rows):
                face = self._load_face(images[row]) if present[row] else None
                present[row] = face is not None
                if face is not None:
                    pixels[index] = face
            return pixels.transpose(0, 3, 1, 2)

        return LazyInput(load, present, is_single)

    def create_missing(self, count: int) -> list[None]:
        return [None] * count

    def select_columns(self, frame: pd.DataFrame) -> pd.Series | None:
        """Return the column named like the input. The input "image" falls back to the only view in `frame`."""
        header = create_header(frame)
        views = [view for view in VIEWS if self.name in (view, IMAGE.name)]
        named = header.find(self.name)
        matches = [header.find(*DEFAULT_COLUMN_NAMES[view]) for view in views] if named is None else [named]
        columns = [index for index in matches if index is not None]
        if len(columns) > 1:
            raise UserError("The data frame has both views. Choose one, as in predictor(image=frame['central'], ...).")
        return frame.iloc[:, columns[0]] if columns else None

    def _load_face(self, data: Any) -> np.ndarray | None:
        """Return [224, 224, 3] uint8 pixels, preprocessed as in training, or None if no face is detected."""
        is_path = isinstance(data, str | os.PathLike)
        with open_image(os.fspath(data)) if is_path else nullcontext(_as_image(data)) as image:
            image = apply_exif_orientation(image)
            if self.crop is None and is_likely_uncropped(*image.size):
                raise UserError(
                    f"An image of {image.width}×{image.height} px may be a whole frame, and the model takes faces. "
                    "Load it with crop=True to detect the face, or with crop=False if the images are already cropped."
                )
            return extract_face(np.asarray(image)) if self.crop else pad_to_square(image)


def _is_missing(image: Any) -> bool:
    return image is None or image is pd.NA or (isinstance(image, str | float) and (not image or image != image))


def _as_image(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        check_bit_depth(image, "The image")
        return image
    array = np.asarray(convert_tensor(image))
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    max_value = 1 if array.dtype.kind == "f" else 255
    has_valid_shape = array.size and (array.ndim == 2 or array.shape[2:] in ((1,), (3,), (4,)))
    if not has_valid_shape or array.dtype.kind not in "fiu" or not 0 <= array.min() <= array.max() <= max_value:
        raise UserError(
            f"An image is a path, or an array of grayscale or RGB values: integers of 0 to 255, or floats of 0 to 1. "
            f"Got {array.dtype} of shape {array.shape}: check its type, shape and range."
        )
    array = array if array.dtype == np.uint8 else np.rint(array * (255 / max_value)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
