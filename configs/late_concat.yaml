# The paper's late fusion by concatenation.
# Needs --model.image_ckpt RUN and --model.fea_ckpt RUN.
seed_everything: 42
model:
  class_path: lightning_fer.training.fusion.FusionModel
  init_args:
    head:
      class_path: lightning_fer.networks.late.Concatenation
    lr: 1.0e-3
    monitor: val_loss
    plateau: 5
    patience: 12
data:
  class_path: lightning_fer.data.modules.PairedData
  init_args:
    batch_size: 32
trainer:
  max_epochs: 400
