# The paper's classifier of face-tracking activations (FEAs).
seed_everything: 42
model:
  class_path: lightning_fer.training.fea.FeaModel
  init_args:
    hidden: [128, 64]
    dropout: 0.2
    lr: 1.0e-3
    monitor: val_accuracy
    plateau: 8
    patience: 20
data:
  class_path: lightning_fer.data.modules.FeaData
  init_args:
    batch_size: 32
trainer:
  max_epochs: 200
