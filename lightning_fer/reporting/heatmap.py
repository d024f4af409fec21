"""Grad-CAM heatmap overlays for HTML pages."""

import base64
import io

import numpy as np
from matplotlib import colormaps
from PIL import Image


def encode_heatmap_jpeg(face: np.ndarray, heatmap: np.ndarray | None = None) -> str:
    """Encode `face` ([3, height, width], 0 to 255) as base64 JPEG, overlaid with `heatmap` scaled to its maximum."""
    pixels = face.transpose(1, 2, 0)
    if heatmap is not None:
        scaled = Image.fromarray((heatmap / max(heatmap.max(), 1e-12)).astype(np.float32))
        intensity = np.asarray(scaled.resize(pixels.shape[1::-1], Image.Resampling.BILINEAR))
        pixels = 0.45 * pixels.mean(2, keepdims=True) + 0.55 * 255 * colormaps["inferno"](intensity)[..., :3]
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def compute_upper_fraction(heatmap: np.ndarray) -> float:
    """Return the fraction of `heatmap` in the upper half of the image, which the headset covers."""
    return float(heatmap[: len(heatmap) // 2].sum() / heatmap.sum())
