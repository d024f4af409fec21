# The search space of `tune` for sequence_plus.
model.hidden: [128, 256, 512]
model.noise: {low: 0.0, high: 1.5}
model.offset_noise: {low: 0.0, high: 1.0}
model.dropout: {low: 0.0, high: 0.5}
model.lr: {low: 5.0e-4, high: 1.0e-2, log: true}
