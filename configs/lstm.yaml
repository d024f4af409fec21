# The authors' model of 30 frames of FEAs, from their follow-up to the paper. See docs/sequences.md.
seed_everything: 31
model:
  class_path: lightning_fer.training.lstm.LstmModel
  init_args:
    units: 128
    width: 128
    channel_dropout: 0.25
    input_dropout: 0.05
    dropout: 0.2
    lr: 5.0e-4
    monitor: val_loss
    plateau: 3
    patience: 12
data:
  class_path: lightning_fer.data.modules.SequenceData
  init_args:
    batch_size: 32
trainer:
  max_epochs: 200
