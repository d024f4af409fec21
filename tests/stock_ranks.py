"""A user's program for two ranks."""

import json
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_fer import FeaData, FeaModel, FusionModel, ImageData, ImageModel, PairedData
from lightning_fer.networks.layers import GlobalBatchNorm
from lightning_fer.networks.product import Product


def create_trainer(**options):
    return L.Trainer(accelerator="cpu", devices=2, logger=False, **{"strategy": "ddp"} | options)


def assert_equal_on_both_ranks(model):
    parameters = torch.cat([parameter.flatten() for parameter in model.parameters()])
    assert torch.equal(*model.all_gather(parameters.detach()))


def assert_global_batchnorm_matches_full_batch(rank):
    full_batch, weights = torch.rand(2, 5, 3, generator=torch.Generator().manual_seed(0))
    rows = slice(4) if rank == 0 else slice(4, 5)
    global_norm, reference = GlobalBatchNorm(3), torch.nn.BatchNorm1d(3, eps=1e-3, momentum=0.01)
    shard = full_batch[rows].clone().requires_grad_()
    expected, actual = reference(full_batch.requires_grad_()), global_norm(shard)
    (expected * weights).sum().backward()
    (actual * weights[rows]).sum().backward()
    torch.testing.assert_close((actual, shard.grad), (expected[rows], full_batch.grad[rows]), atol=1e-4, rtol=0)
    torch.testing.assert_close(global_norm.state_dict(), reference.state_dict())


def train_mlp(root, **options):
    L.seed_everything(0)
    mlp, data, trainer = FeaModel(), FeaData(root=root), create_trainer(max_epochs=3, **options)
    trainer.fit(mlp, data)
    assert len(mlp.card.history.rows) == 3
    trainer.save_checkpoint("mlp.ckpt")
    return mlp, data, trainer


def run_with_spawned_ranks(root):
    """As ddp_spawn, this pickles the modules, and returns the weights to the process that called `fit`."""
    mlp, data, _ = train_mlp(root, strategy=DDPStrategy(start_method="forkserver"))
    (scores,) = L.Trainer(accelerator="cpu", logger=False).test(mlp, data, verbose=False)
    Path("scores.json").write_text(json.dumps(scores))


def run_as_rank(args):
    root, trained = args
    mlp, data, trainer = train_mlp(root)
    (scores,) = trainer.test(mlp, data, verbose=False)
    assert_global_batchnorm_matches_full_batch(trainer.global_rank)
    image = ImageModel("test_efficientnet", False, None, ("classifier", "all"), (1, 1), (0.01, 0.01), image_size=32)
    create_trainer().fit(image, ImageData(root=root))
    assert_equal_on_both_ranks(image)
    product = FusionModel(Product, f"{trained}/image", f"{trained}/mlp", cache=f"{trained}/cache")
    create_trainer().fit(product, PairedData(root=root))
    expected = FusionModel.load_from_checkpoint(f"{trained}/late_product").network.head.exponents
    torch.testing.assert_close(product.network.head.exponents, expected, atol=1e-3, rtol=0)
    if trainer.is_global_zero:
        Path("scores.json").write_text(json.dumps(scores))
