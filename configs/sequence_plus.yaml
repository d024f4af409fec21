# Beyond the paper: a small, fast model of the last second of FEAs. See docs/sequences.md.
seed_everything: 42
model:
  class_path: lightning_fer.training.window.WindowModel
  init_args:
    hidden: 256
    dropout: 0.3
    noise: 0.5
    offset_noise: 0.35
    hold: 0.25
    label_smoothing: 0.1
    class_weights: validation
    lr: 3.0e-3
    monitor: val_loss
    plateau: 3
    patience: 10
data:
  class_path: lightning_fer.data.modules.SequenceData
  init_args:
    batch_size: 128
trainer:
  max_epochs: 100
