"""A Trainer and models as a user would create them in Python."""

from helpers import TINY_BACKBONE
from lightning import Trainer

from lightning_fer import FusionModel
from lightning_fer.networks import intermediate

ONE_PHASE = TINY_BACKBONE | {"train_from": ["all"], "epochs": [3], "rates": [0.01]}


def create_trainer(**options):
    return Trainer(**{"logger": False, "enable_progress_bar": False, "enable_model_summary": False} | options)


def create_fusion(trained, head=intermediate.CrossAttention, **options):
    return FusionModel(head, trained / "image", trained / "mlp", cache=trained / "cache", **options)
