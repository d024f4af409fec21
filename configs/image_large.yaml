# Beyond the paper: image_plus's recipe on ConvNeXt-T, for a GPU. See docs/beyond.md.
seed_everything: 42
model:
  class_path: lightning_fer.training.image.ImageModel
  init_args:
    backbone: convnext_tiny.fb_in22k_ft_in1k
    dropout: 0.2
    stochastic_depth: 0.1
    train_from: [all]
    epochs: [16]
    rates: [2.0e-4]
    backbone_lr_scale: 1.0
    cosine: true
    weight_decay: 0.05
    label_smoothing: 0.08
    fea_loss_weight: 2.0
    fea_distillation: 0.35
    mirror_inference: true
    head_init_scale: 0.01
    selection_metric: val_loss
data:
  class_path: lightning_fer.data.modules.ImageData
  init_args:
    batch_size: 32
    augmentation:
      rotation: 12
