# The search space of `tune` for fea_plus.
model.hidden: [64, 128, 256, 512]
model.dropout: {low: 0.0, high: 0.6}
model.noise: {low: 0.0, high: 1.0}
model.label_smoothing: {low: 0.0, high: 0.3}
model.lr: {low: 3.0e-4, high: 1.0e-2, log: true}
