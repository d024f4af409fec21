# Beyond the paper: for a lab's own features of any range, and for calibration to a person. See docs/calibration.md.
seed_everything: 42
model:
  class_path: lightning_fer.training.personal.PersonalModel
  init_args:
    hidden: 256
    dropout: 0.3
    noise: 0.5
    label_smoothing: 0.1
    lr: 3.0e-3
    monitor: val_loss
    plateau: 15
    patience: 35
data:
  class_path: lightning_fer.data.modules.FeaData
  init_args:
    batch_size: 128
trainer:
  max_epochs: 150
