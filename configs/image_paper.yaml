# The image model at the paper's literal learning rates. Those belong to Keras's ImageNet weights, of which this
# backbone's are the nearest. For Keras's own, pass --model.weights efficientnetb0_notop.h5.
seed_everything: 42
model:
  class_path: lightning_fer.training.image.ImageModel
  init_args:
    backbone: tf_efficientnet_b0.aa_in1k
    dropout: 0.2
    stochastic_depth: 0.2
    # One column for each phase.
    train_from: [classifier, blocks.6, blocks.5, blocks.2, all, all]
    epochs: [20, 20, 20, 20, 40, 10]
    rates: [1.0e-3, 1.0e-3, 1.0e-3, 1.0e-4, 1.0e-5, 1.0e-6]
    backbone_lr_scale: 1.0
data:
  class_path: lightning_fer.data.modules.ImageData
  init_args:
    batch_size: 32
