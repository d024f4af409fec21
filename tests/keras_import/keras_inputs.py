"""Seeded inputs, for Keras in write_keras_files.py and for the tests. RandomState is stable across NumPy versions."""

import numpy as np

STEP_COUNT = 20


def create_inputs(count=3):
    """Images are count × 224 × 224 × 3, and consist of colored tiles with noise."""
    rng = np.random.RandomState(0)
    tiles = rng.randint(0, 224, (count, 7, 7, 3)).repeat(32, 1).repeat(32, 2)
    return {
        "image": (tiles + rng.randint(0, 32, tiles.shape)).astype(np.uint8),
        "fea": (rng.rand(count, 63) ** 3).astype(np.float32),
        "sequence": (rng.rand(count, 30, 63) ** 3).astype(np.float32),
    }


def create_training_set(widths, batch_size):
    """Return one array for each of `widths`, and unbalanced labels in alphabetical class order."""
    rng = np.random.RandomState(1)
    labels = rng.choice(7, STEP_COUNT * batch_size, p=np.arange(3, 10) / 42)
    features = [(rng.rand(len(labels), width) * rng.rand(7, width)[labels]) ** 2 for width in widths]
    return [values.astype(np.float32) for values in features], labels
