# The search space of `tune` for the MLP. A list gives choices, and low and high a range.
model.hidden: [[64], [128], [256], [512], [128, 64], [256, 128], [512, 256]]
model.dropout: {low: 0.0, high: 0.6}
model.standardize: [false, true]
model.lr: {low: 1.0e-4, high: 1.0e-2, log: true}
data.batch_size: [32, 64, 128]
