# The paper's best model (Table III).
# Needs --model.image_ckpt RUN and --model.fea_ckpt RUN.
seed_everything: 42
model:
  class_path: lightning_fer.training.fusion.FusionModel
  init_args:
    head:
      class_path: lightning_fer.networks.intermediate.CrossAttention
    lr: 5.0e-5
    monitor: val_loss
    plateau: 6
    patience: 16
data:
  class_path: lightning_fer.data.modules.PairedData
  init_args:
    batch_size: 128
trainer:
  max_epochs: 400
