# The search space of `tune` for an image model with any number of phases.
model.backbone_lr_scale: {low: 0.05, high: 1.0, log: true}
model.dropout: {low: 0.0, high: 0.5}
model.stochastic_depth: {low: 0.0, high: 0.3}
model.weight_decay: {low: 1.0e-4, high: 0.1, log: true}
model.label_smoothing: {low: 0.0, high: 0.2}
data.augmentation.rotation: {low: 0.0, high: 36.0}
