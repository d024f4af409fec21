# The search space of `tune` for a late fusion head with trainable parameters.
model.lr: {low: 1.0e-4, high: 1.0e-1, log: true}
model.plateau: {low: 3, high: 10}
data.batch_size: [32, 64, 128, 256]
