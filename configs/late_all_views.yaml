# Beyond the paper, with a different protocol: one prediction from both images and the FEA vector.
# Needs --model.image_ckpt RUN and --model.fea_ckpt RUN.
seed_everything: 42
model:
  class_path: lightning_fer.training.fusion.FusionModel
  init_args:
    head:
      class_path: lightning_fer.networks.product.AllViews
data:
  class_path: lightning_fer.data.modules.AllViewsData
