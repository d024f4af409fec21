# Beyond the paper: one AdamW cosine phase in which BatchNorm learns too. See docs/beyond.md.
seed_everything: 42
model:
  class_path: lightning_fer.training.image.ImageModel
  init_args:
    backbone: efficientnet_b0.ra_in1k
    dropout: 0.2
    stochastic_depth: 0.2
    train_from: [all]
    epochs: [40]
    rates: [1.0e-3]
    backbone_lr_scale: 1.0
    cosine: true
    weight_decay: 0.05
    learn_batchnorm: true
data:
  class_path: lightning_fer.data.modules.ImageData
  init_args:
    batch_size: 32
