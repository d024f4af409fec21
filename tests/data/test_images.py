"""Image formats and bit depths."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import read_validated_samples, run_expecting_error
from PIL import ExifTags, Image

from lightning_fer import UserError
from lightning_fer.data.images import load_image

PIXELS = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)


def test_each_image_is_read_or_named():
    Path("photos").mkdir()
    names = [f"photo.{suffix}" for suffix in ("bmp", "png", "ppm", "tga", "tiff", "webp")]
    for name in names:
        Image.fromarray(PIXELS).save(f"photos/{name}", lossless=True)
    Path("photos/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    samples = read_validated_samples("photos")
    assert samples.table["sample"].tolist() == names
    for path in samples.get_image_paths():
        np.testing.assert_array_equal(load_image(path), PIXELS)
    assert "unsupported format: phone.HEIC" in samples.notes[0]
    assert "Convert them to JPEG" in run_expecting_error("inspect", "--data.root", "photos/phone.HEIC")


@pytest.mark.parametrize("name", ["photo.tiff", "photo.webp"])
def test_orientation_is_applied_once(name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(name, exif=exif, lossless=True)
    np.testing.assert_array_equal(load_image(name), PIXELS)


@pytest.mark.parametrize("name", ["photo.png", "photo.tiff"])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., :1]], ids=["color", "gray"])
def test_16_bit_file_is_read_only_if_it_uses_its_range(name, pixels):
    cv2.imwrite(name, pixels[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(load_image(name), np.broadcast_to(pixels, PIXELS.shape))
    for bit_depth in (10, 12):
        cv2.imwrite(name, pixels.astype(np.uint16) << (bit_depth - 8))
        with pytest.raises(UserError, match=f"{name} has a bit depth of {bit_depth}"):
            read_validated_samples(name)
