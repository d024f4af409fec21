"""The paper's recipe in Keras 2.15, with random weights. Images are decoded once, and batches prefetched.

usage: reference_keras.py {mlp,lstm,image,short,fusions,latency} DATA STEPS
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on some CPUs, where it is faster too

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow import keras
from timer import Timer

layers = keras.layers
timer = Timer()
FIRST_TRAINABLE_LAYERS = (
    "dense",
    "block7",
    "block6",
    "block3",
    "input",
)  # the first layer that is trainable in each phase


class TimerCallback(keras.callbacks.Callback):
    def __init__(self, train: str, validation: str, batch: int) -> None:
        super().__init__()
        self.on_train_batch_end = lambda *_, **__: timer.record(train, batch)
        self.on_test_batch_end = lambda *_, **__: timer.record(validation, batch)
        self.on_epoch_begin = self.on_test_begin = lambda *_, **__: timer.restart()


def read_fea(root: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    table = pd.read_csv(root / "emoji-hero-vr-db-sfea-as-csv" / f"{name}_set.csv")
    return table.iloc[:, 2:-1].to_numpy(np.float32), table["Label"].to_numpy()


def compute_class_weights(root: Path) -> dict[int, float]:
    inverse = 1 / np.bincount(read_fea(root, "training")[1])
    return dict(enumerate(inverse / inverse.sum()))


def load_images(root: Path, name: str, batch: int, steps: int, fused: bool = False) -> tf.data.Dataset:
    files = sorted((root / "emoji-hero-vr-db-si" / f"{name}_set").rglob("*.jpg"), key=lambda file: file.name)[
        : batch * steps
    ]
    pixels = np.stack([tf.io.decode_jpeg(file.read_bytes()) for file in files])
    labels = [int(file.stem[-3]) for file in files]
    fea = np.resize(read_fea(root, name)[0] if fused else np.float32(0), (len(files), 63))
    batches = tf.data.Dataset.from_tensor_slices((pixels, fea, labels)).shuffle(len(files)).batch(batch)
    augment = keras.Sequential(
        [
            layers.RandomFlip("horizontal"),
            layers.RandomTranslation(0.05, 0.05, fill_mode="constant"),
            layers.RandomRotation(0.1, fill_mode="constant"),
            layers.RandomZoom(0.1, fill_mode="constant"),
            layers.RandomContrast(0.1),
            layers.RandomBrightness(0.1),
        ]
    )

    def prepare(image: tf.Tensor, fea: tf.Tensor, label: tf.Tensor) -> tuple:
        image = augment(tf.cast(image, tf.float32), training=name == "training")
        return ((image, fea) if fused else image), label

    # Repeated, so that the timed steps include the cost of prefetching later batches.
    return batches.repeat().map(prepare, tf.data.AUTOTUNE).prefetch(1)


def create_mlp() -> keras.Model:
    hidden = [layer for width in (128, 64) for layer in (layers.Dense(width, "relu"), layers.Dropout(0.2))]
    return keras.Sequential([keras.Input(63), *hidden, layers.Dense(7, "softmax")])


def create_image_model() -> keras.Model:
    backbone = keras.applications.EfficientNetB0(
        include_top=False, weights=None, input_shape=(224, 224, 3), pooling="avg"
    )
    return keras.Model(backbone.input, layers.Dense(7, "softmax")(layers.Dropout(0.2)(backbone.output)))


def compile_model(model: keras.Model, rate: float) -> keras.Model:
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", ["accuracy"])
    return model


def fit(model: keras.Model, root: Path, steps: int, callback: TimerCallback, batch: int, fused: bool = False) -> None:
    train, validation = (load_images(root, name, batch, steps, fused) for name in ("training", "validation"))
    model.fit(
        train,
        validation_data=validation,
        steps_per_epoch=steps,
        validation_steps=3,
        class_weight=compute_class_weights(root),
        callbacks=[callback],
        verbose=0,
    )


def run_mlp(root: Path, _: int) -> None:
    timer.restart()
    callbacks = [
        keras.callbacks.ReduceLROnPlateau("val_accuracy", 0.2, 8, min_lr=1e-6),
        keras.callbacks.EarlyStopping("val_accuracy", patience=43, restore_best_weights=True),
    ]
    model, (fea, labels) = compile_model(create_mlp(), 1e-3), read_fea(root, "training")
    validation = read_fea(root, "validation")
    model.fit(
        fea,
        labels,
        32,
        43,
        0,
        callbacks,
        validation_data=validation,
        validation_batch_size=1024,
        class_weight=compute_class_weights(root),
    )
    timer.record("mlp")


def unfreeze_from(model: keras.Model, start: str) -> keras.Model:
    first = next(index for index, layer in enumerate(model.layers) if layer.name.startswith(start))
    for index, layer in enumerate(model.layers):
        layer.trainable = index >= first and not isinstance(layer, layers.BatchNormalization)
    return compile_model(model, 1e-4)


def run_image(root: Path, steps: int) -> None:
    model = create_image_model()
    for phase, start in enumerate(FIRST_TRAINABLE_LAYERS, 1):
        fit(unfreeze_from(model, start), root, steps, TimerCallback(f"train {phase}", "validation", 32), 32)


def run_short(root: Path, _: int) -> None:
    model, sets = create_image_model(), ("training", "validation")
    train, validation = (load_images(root, name, 32, 10**6) for name in sets)
    steps, validation_steps = (-(-len(list(root.glob(f"*-si/{name}_set/*/*.jpg"))) // 32) for name in sets)
    for start, epochs in zip((*FIRST_TRAINABLE_LAYERS, "input"), (5, 5, 5, 5, 10, 2), strict=True):
        sizes = {"epochs": epochs, "steps_per_epoch": steps, "validation_steps": validation_steps}
        unfreeze_from(model, start).fit(train, validation_data=validation, verbose=0, **sizes)


def run_fusions(root: Path, steps: int) -> None:
    image_model, fea_model = create_image_model(), create_mlp()
    image_model.trainable = fea_model.trainable = False
    p, q = image_model.output, fea_model.output
    late = layers.Softmax()(layers.Dense(7, "softmax")(q) * p + layers.Dense(7, "softmax")(p) * q)
    u, v = (
        layers.BatchNormalization()(layers.Dense(512, "relu")(layers.Dropout(rate)(features)))
        for rate, features in ((0.2, image_model.layers[-3].output), (0.1, fea_model.layers[0].output))
    )
    gated = layers.concatenate([layers.Dense(512, "sigmoid")(v) * u, layers.Dense(512, "sigmoid")(u) * v])
    intermediate = layers.Dense(7, "softmax")(layers.Dropout(0.4)(gated))
    for name, output, rate, batch in (("late", late, 1e-3, 32), ("intermediate", intermediate, 5e-5, 128)):
        model = compile_model(keras.Model([image_model.input, fea_model.input], output), rate)
        fit(model, root, steps, TimerCallback(f"train {name}", f"validation {name}", batch), batch, fused=True)


def run_lstm(root: Path, _: int) -> None:
    def read(name: str) -> tuple[np.ndarray, np.ndarray]:
        table = pd.read_csv(root / "emoji-hero-vr-db-dfea-as-csv" / f"{name}_set.csv")
        return table.iloc[:, 2:-1].to_numpy(np.float32).reshape(-1, 30, 63), table["Label"].to_numpy()[::30]

    timer.restart()
    sequences, labels = read("training")
    model = keras.Sequential(
        [
            layers.Normalization(mean=sequences.mean((0, 1)), variance=sequences.var((0, 1))),
            layers.SpatialDropout1D(0.25),
            layers.LSTM(128, dropout=0.05),
            layers.Dropout(0.2),
            layers.Dense(128, "relu"),
            layers.Dropout(0.2),
            layers.Dense(7, "softmax"),
        ]
    )
    options = {"validation_data": read("validation"), "class_weight": compute_class_weights(root), "verbose": 0}
    compile_model(model, 5e-4).fit(sequences, labels, 32, 30, **options)
    timer.record("lstm")


def run_latency(root: Path, _: int) -> None:
    image_model, fea_model = create_image_model(), create_mlp()
    pixels, fea = next(iter(load_images(root, "test", 1, 1)))[0].numpy(), read_fea(root, "test")[0][:1]
    timer.repeat("image", lambda: image_model.predict_on_batch(pixels), 100)
    timer.repeat("fea", lambda: fea_model.predict_on_batch(fea), 500)


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](Path(sys.argv[2]), int(sys.argv[3]))
    timer.report()
