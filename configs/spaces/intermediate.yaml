# The search space of `tune` for an intermediate fusion head.
model.head.width: [64, 128, 256, 512]
model.head.dropout: {low: 0.1, high: 0.6}
model.lr: {low: 1.0e-5, high: 3.0e-3, log: true}
data.batch_size: [32, 64, 128]
