"""Write the test files with real Keras: the authors' architectures with random weights, and Keras's outputs.

Run it once with Keras 2.15 for the static models, and once with Keras 3 for the LSTM. The tests do not run it.
"""

import argparse
import json
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras import layers
from keras_inputs import STEP_COUNT, create_inputs, create_training_set

STATIC_CLASSES = ("neutral", "happiness", "sadness", "surprise", "fear", "disgust", "anger")
TO_ALPHABETICAL = np.argsort(STATIC_CLASSES)
PERIOD = 509  # a prime. A large kernel repeats this many values, so that the archive compresses well

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--initial_weights", action="store_true", help="Keep Keras's initial weights. The files are large.")
arguments = parser.parse_args()
rng = np.random.RandomState(arguments.seed)
temporary_directory = tempfile.TemporaryDirectory()


@keras.saving.register_keras_serializable()
class CrossAttention(layers.Layer):
    def __init__(self, units=None, units_v1=None, units_v2=None, **options):
        super().__init__(**options)
        self.widths = {"units": units} if units else {"units_v1": units_v1, "units_v2": units_v2}
        self.weight_layer_v1 = layers.Dense(units or units_v1, "softmax" if units else "sigmoid")
        self.weight_layer_v2 = layers.Dense(units or units_v2, "softmax" if units else "sigmoid")

    def get_config(self):
        return super().get_config() | self.widths

    def call(self, inputs):
        image, fea = inputs
        image, fea = self.weight_layer_v1(fea) * image, self.weight_layer_v2(image) * fea
        return keras.activations.softmax(image + fea) if "units" in self.widths else [image, fea]


def assign_test_weights(model_layers):
    """Make large kernels compressible, and vectors differ from their initial 0 or 1, which would hide a mix-up."""
    for variable in () if arguments.initial_weights else (v for layer in model_layers for v in layer.trainable_weights):
        values = variable.numpy()
        if values.ndim == 1:
            values = values + rng.randint(-8, 9, values.shape) / 32
        else:
            values = np.resize(values.ravel()[:PERIOD], values.shape) * (4 if values.shape[-1] == 7 else 1)
        variable.assign(values.astype(np.float32))


def write_archive(name, members):
    with zipfile.ZipFile(arguments.output_directory / name, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for member_name, content in members.items():
            archive.writestr(member_name, content)


def write_expected(name, **arrays):
    content = {key: np.asarray(value).tolist() for key, value in arrays.items()}
    (arguments.output_directory / f"{name}.json").write_text(json.dumps(content) + "\n")


def save_and_reload(name, model, input_names, class_order=TO_ALPHABETICAL):
    """The authors build their fusions from reloaded models, whose configs differ from those of new ones."""
    path = Path(temporary_directory.name, f"{name}.keras")
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.optimizer.build(model.trainable_variables[-2:])  # a small optimizer state
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        write_archive(path.name, {member: archive.read(member) for member in archive.namelist()})
    inputs = [create_inputs()[input_name].astype(np.float32) for input_name in input_names]
    probabilities = np.asarray(model(inputs if len(inputs) > 1 else inputs[0], training=False))
    write_expected(name, probabilities=probabilities[:, class_order])
    return keras.models.load_model(path, compile=False)


def record_training(name, model, learning_rate, batch_size):
    """Train with the paper's recipe. Record each step's loss, and the final outputs for the first 8 samples."""
    features, labels = create_training_set([tensor.shape[1] for tensor in model.inputs], batch_size)
    labels = TO_ALPHABETICAL[labels]
    inverse_counts = 1 / np.bincount(labels)
    class_weights = dict(enumerate(inverse_counts / inverse_counts.sum()))
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy")
    losses = [
        model.train_on_batch([values[rows] for values in features], labels[rows], class_weight=class_weights)
        for rows in np.split(np.arange(len(labels)), STEP_COUNT)
    ]
    probabilities = model([values[:8] for values in features]).numpy()[:, TO_ALPHABETICAL]
    write_expected(f"{name}_training", losses=losses, probabilities=probabilities)
    if arguments.initial_weights:
        np.savez(arguments.output_directory / f"{name}_trained.npz", *model.get_weights())


def apply_layers(x, *model_layers):
    for layer in model_layers:
        x = layer(x)
    return x


def create_imagenet_backbone(path, image=None):
    """EfficientNetB0(weights="imagenet"), with the file at `path` in place of the download."""
    with mock.patch("keras.src.utils.data_utils.get_file", return_value=str(path)):
        return keras.applications.EfficientNetB0(include_top=False, input_tensor=image, weights="imagenet")


def write_imagenet_file():
    """Write random weights in the format of efficientnetb0_notop.h5, and the pooled features that Keras computes."""
    path = Path(temporary_directory.name, "efficientnetb0_notop.h5")
    with mock.patch.object(keras.Model, "load_weights"):
        backbone = create_imagenet_backbone(path, layers.Input((224, 224, 3)))
    backbone.layers[2].set_weights([np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225]), np.array(0)])
    assign_test_weights(backbone.layers)
    norms = [layer for layer in backbone.layers if isinstance(layer, layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0
    backbone(create_inputs(16)["image"].astype(np.float32), training=True)  # so that the activations keep their scale
    for variable in (variable for norm in norms for variable in norm.non_trainable_weights):
        variable.assign(variable.numpy().astype(np.float16).astype(np.float32))  # compressible
    backbone.save_weights(path)
    write_archive("imagenet.zip", {path.name: path.read_bytes()})
    features = create_imagenet_backbone(path)(create_inputs()["image"].astype(np.float32)).numpy().mean((1, 2))
    write_expected("imagenet", features=features[:, ::40])
    return path


def write_image_model():
    augmentation = [layers.RandomFlip("horizontal"), layers.RandomTranslation(0.05, 0.05), layers.RandomRotation(0.1)]
    augmentation += [layers.RandomZoom(0.1), layers.RandomContrast(0.1), layers.RandomBrightness(0.1)]
    image = layers.Input((224, 224, 3))
    backbone = create_imagenet_backbone(write_imagenet_file(), keras.Sequential(augmentation)(image))
    backbone.trainable = False
    top = [layers.GlobalAveragePooling2D(), layers.Dropout(0.2, name="top_dropout"), layers.Dense(7, "softmax")]
    model = keras.Model(image, apply_layers(backbone.output, *top))
    assign_test_weights(top)
    return save_and_reload("image_model", model, ["image"])


def write_mlp():
    fea = layers.Input((63,))
    first, second, last = layers.Dense(128, "relu"), layers.Dense(64, "relu"), layers.Dense(7, "softmax")
    model = keras.Model(fea, apply_layers(fea, first, layers.Dropout(0.2), second, layers.Dropout(0.2), last))
    assign_test_weights(model.layers)
    reloaded = save_and_reload("mlp", model, ["fea"])
    record_training("mlp", keras.Model(fea, apply_layers(fea, first, second, last)), 1e-3, 32)
    return reloaded


def write_late_fusion(name, image_model, mlp, head):
    image, fea = layers.Input((224, 224, 3)), layers.Input((63,))
    model = keras.Model([image, fea], head([image_model(image), mlp(fea)]))
    assign_test_weights([head])
    save_and_reload(name, model, ["image", "fea"])


def write_intermediate_fusion(image_model, mlp):
    branches = [[layers.Dense(512, "relu"), layers.BatchNormalization()] for _ in range(2)]
    attention, classifier = CrossAttention(units_v1=512, units_v2=512), layers.Dense(7, "softmax")

    def fuse_features(features):
        gated = attention([apply_layers(x, *branch) for x, branch in zip(features, branches, strict=True)])
        return layers.Concatenate()([layers.Flatten()(x) for x in gated])

    features = [layers.Dropout(0.2)(image_model.layers[-3].output), layers.Dropout(0.1)(mlp.layers[1].output)]
    model = keras.Model([image_model.input, mlp.input], classifier(layers.Dropout(0.4)(fuse_features(features))))
    assign_test_weights([*branches[0], *branches[1], attention, classifier])
    for variable in () if arguments.initial_weights else (v for _, norm in branches for v in norm.weights[2:]):
        variable.assign(rng.randint(8, 32, 512) / 32)
    save_and_reload("intermediate_cross_attention", model, ["image", "fea"])
    features = [layers.Input((1280,)), layers.Input((128,))]
    record_training(
        "intermediate_cross_attention", keras.Model(features, classifier(fuse_features(features))), 5e-5, 128
    )


def write_lstm():
    sequence, normalization = layers.Input((30, 63)), layers.Normalization()
    normalization.adapt(create_inputs()["sequence"].reshape(-1, 63))
    x = apply_layers(sequence, normalization, layers.SpatialDropout1D(0.25), layers.LSTM(128, dropout=0.05))
    x = apply_layers(x, layers.Dropout(0.2), layers.Dense(128, "relu"), layers.Dropout(0.2), layers.Dense(7, "softmax"))
    model = keras.Model(sequence, x)
    assign_test_weights(model.layers)
    save_and_reload("lstm", model, ["sequence"], np.arange(7))


def write_static_models():
    mlp, image_model = write_mlp(), write_image_model()
    mlp.trainable = image_model.trainable = False
    write_late_fusion("late_average", image_model, mlp, layers.Average())
    write_late_fusion("late_cross_attention", image_model, mlp, CrossAttention(7))
    write_intermediate_fusion(image_model, mlp)


arguments.output_directory.mkdir(parents=True, exist_ok=True)
keras.utils.set_random_seed(arguments.seed)
if keras.__version__.startswith("2"):
    write_static_models()
else:
    write_lstm()
