# Beyond the paper: the recommended fusion. See docs/beyond.md.
# `reproduce` builds it on image_large and fea_plus. `fit` needs --model.image_ckpt RUN and --model.fea_ckpt RUN.
seed_everything: 42
model:
  class_path: lightning_fer.training.fusion.FusionModel
  init_args:
    head:
      class_path: lightning_fer.networks.product.Product
data:
  class_path: lightning_fer.data.modules.PairedData
