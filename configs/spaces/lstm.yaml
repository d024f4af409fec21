# The search space of `tune` for the LSTM.
model.units: [32, 64, 128, 256]
model.width: [64, 128, 256]
model.channel_dropout: {low: 0.0, high: 0.5}
model.dropout: {low: 0.0, high: 0.5}
model.lr: {low: 1.0e-4, high: 5.0e-3, log: true}
