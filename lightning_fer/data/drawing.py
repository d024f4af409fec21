"""Renders synthetic images of a cartoon face that wears a headset."""

import numpy as np
from PIL import Image, ImageDraw

from lightning_fer.schema import IMAGE_SIZE

_CANVAS_SIZE = 2 * IMAGE_SIZE  # 2× supersampling, for anti-aliasing

# One row for each of EMOTIONS.
_EXPRESSIONS = np.array(
    [  # smile, opening, width, teeth, nose wrinkles, chin wrinkles, cheek folds
        [-0.2, 0.0, -0.7, 0.0, 0.0, 1.0, 0.0],
        [-0.5, 0.3, -0.1, 1.0, 1.0, 0.0, 0.5],
        [-0.5, 0.6, 0.9, 0.5, 0.0, 0.0, 0.0],
        [1.0, 0.4, 0.8, 1.0, 0.0, 0.0, 1.0],
        [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
        [-1.1, 0.0, 0.2, 0.0, 0.0, 0.4, 0.0],
        [0.0, 1.3, -0.5, 0.0, 0.0, 0.0, 0.0],
    ]
)


def draw_face(
    weights: np.ndarray, is_side_view: bool, participant_rng: np.random.Generator, rng: np.random.Generator
) -> Image.Image:
    """`weights` mixes the expressions, `participant_rng` samples the appearance, and `rng` the variation per image."""
    skin = np.array([235, 195, 165]) * participant_rng.uniform(0.55, 1.05) + participant_rng.normal(0, 5, 3)
    background = participant_rng.uniform(90, 200) + participant_rng.normal(0, 12, 3)
    face_radius = participant_rng.uniform(0.33, 0.39)
    shape = weights @ _EXPRESSIONS + participant_rng.normal(0, 0.06, 7) + rng.normal(0, 0.06, 7)
    smile, opening, width, teeth, nose, chin, cheeks = shape
    brightness = rng.uniform(0.85, 1.1)
    left, top = rng.normal(0, 0.012, 2)
    yaw_offset, x_scale = (0.09, 0.75) if is_side_view else (0.0, 1.0)

    def get_color(rgb: np.ndarray | tuple[int, int, int], shade: float = 1.0) -> tuple[int, ...]:
        return tuple(np.clip(np.multiply(rgb, brightness * shade), 0, 255).astype(int).tolist())

    def to_pixels(x: np.ndarray | list[float], y: np.ndarray | list[float], on_face: bool = True) -> list[float]:
        """`x` is measured from the center and `y` from the top, both in image widths."""
        x = np.multiply(x, x_scale) + yaw_offset if on_face else np.asarray(x)
        return (_CANVAS_SIZE * np.column_stack([x + 0.5 + left, np.add(y, top)])).ravel().tolist()

    image = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), get_color(background))
    draw = ImageDraw.Draw(image)

    def draw_wrinkle(x: np.ndarray | list[float], y: np.ndarray | list[float], depth: float) -> None:
        draw.line(to_pixels(x, y), get_color(skin, 1 - 0.65 * float(np.clip(depth, 0, 1))), width=6, joint="curve")

    draw.rectangle(to_pixels([-0.2, 0.2], [0.8, 1.1], on_face=False), get_color(skin, 0.8))
    draw.ellipse(to_pixels([-face_radius, face_radius], [0.0, 0.98], on_face=False), get_color(skin))
    draw_wrinkle([-0.05, 0, 0.05], [0.53, 0.555, 0.53], 0.5)
    for sign in (-1, 1):
        for y_position in (0.44, 0.475, 0.51):
            draw_wrinkle([sign * 0.05, sign * 0.13], [y_position + 0.02, y_position - 0.015], nose)
        draw_wrinkle([sign * 0.13, sign * 0.23, sign * 0.27], [0.53, 0.58, 0.68], cheeks)
    curve_x = np.linspace(-1, 1, 21)
    for y_position in (0.83, 0.87, 0.91):
        draw_wrinkle(0.08 * curve_x, y_position + 0.025 * curve_x**2, chin)

    x = (0.15 + 0.07 * width) * curve_x
    middle = 0.7 - 0.09 * smile * (curve_x**2 - 0.4)
    gap = (0.004 + 0.09 * max(opening, 0)) * np.sqrt(1 - curve_x**2)

    def get_lip_polygon(upper: np.ndarray, lower: np.ndarray) -> list[float]:
        return to_pixels(np.concatenate([x, x[::-1]]), np.concatenate([upper, lower[::-1]]))

    mouth = get_lip_polygon(middle - gap, middle + gap)
    teeth_edge = middle + gap * (1.6 * np.clip(teeth, 0, 1) - 1)
    draw.polygon(mouth, get_color((45, 15, 20)))
    draw.polygon(get_lip_polygon(middle - gap, teeth_edge), get_color((240, 238, 228)))
    draw.line(mouth, get_color((165, 65, 70)), width=9, joint="curve")

    visor = to_pixels([yaw_offset - 0.4, yaw_offset + 0.4], [0.1, 0.41], on_face=False)
    draw.rounded_rectangle(visor, 45, get_color((25, 25, 30)), get_color((70, 70, 78)), width=6)
    pixels = np.asarray(image.reduce(2)) + 5 * rng.standard_normal((IMAGE_SIZE, IMAGE_SIZE, 1), np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
