# The paper's late fusion by the mean of both probability vectors. Nothing is trained.
# Needs --model.image_ckpt RUN and --model.fea_ckpt RUN.
seed_everything: 42
model:
  class_path: lightning_fer.training.fusion.FusionModel
  init_args:
    head:
      class_path: lightning_fer.networks.late.Average
data:
  class_path: lightning_fer.data.modules.PairedData
