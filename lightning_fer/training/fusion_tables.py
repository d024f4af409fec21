"""What a fusion's head reads of its parts, computed once for a whole split."""

import json
from typing import TYPE_CHECKING, Any

import torch
from lightning import Trainer
from torch import Tensor

from lightning_fer.data.inputs import INPUTS
from lightning_fer.data.loader import create_input_column, get_inference_batch_size
from lightning_fer.data.modules import ExpressionData
from lightning_fer.errors import UserError
from lightning_fer.runs.checkpoint import compute_weights_digest
from lightning_fer.training.feature_cache import FeatureCache
from lightning_fer.training.fusion_parts import runs_user_code
from lightning_fer.utils.devices import enforce_fp32
from lightning_fer.utils.distributed import all_gather_items

if TYPE_CHECKING:
    from lightning_fer.training.fusion import FusionModel


class FusionTables:
    def __init__(self) -> None:
        self._tables: dict[tuple[str, str], Tensor] = {}  # split and input → [draws, rows, ·]

    def look_up(self, model: "FusionModel", name: str, rows: Tensor) -> Tensor:
        """In training, each row comes from a random draw."""
        split = "train" if model.training else "test" if model.trainer.testing else "validation"
        table = self.get_table(model, split, name)
        return (table[0, rows] if len(table) == 1 else table[torch.randint_like(rows, len(table)), rows]).float()

    def get_table(self, model: "FusionModel", split: str, name: str) -> Tensor:
        if (split, name) not in self._tables:
            with torch.no_grad(), enforce_fp32(model.device):
                self._tables[split, name] = _compute_table(model, split, name)
        return self._tables[split, name]


def load_image_features(model: "FusionModel", trainer: Trainer, data: ExpressionData, split: str, name: str) -> Tensor:
    part, network = model.parts[INPUTS[name].part], model.network.get_part(name)
    key = json.dumps(part.card.config["model"], sort_keys=True) + compute_weights_digest(network.state_dict())
    device = torch.device(model.feature_device or trainer.strategy.root_device)
    cache = FeatureCache(
        trainer, network, None if runs_user_code(network) else key, model.cache, data.num_workers, device
    )
    return cache.load_features(
        data.prepared.examples[split], name, data.augment if split == "train" else None, model.draws
    )


def _compute_table(model: "FusionModel", split: str, name: str) -> Tensor:
    data: Any = model.datamodule
    network, examples = model.network, data.prepared.examples[split]
    if not INPUTS[name].is_image:
        column = create_input_column(examples, INPUTS[name], model.device, reused=False, threads=1)
        batches = torch.arange(len(examples)).split(get_inference_batch_size([name], model.device))
        return torch.cat([network.encode(name, column(rows)) for rows in batches])[None]
    features = load_image_features(model, model.trainer, data, split, name).to(model.device)
    if network.head.reads == "features":
        return features
    return torch.stack([network.convert_for_head(name, draw) for draw in features])


@torch.no_grad()
def fit_head_on_validation(model: "FusionModel") -> None:
    """Give the head its inputs for the whole validation set, from all ranks."""
    trainer, head = model.trainer, model.network.head
    if not trainer.val_dataloaders:
        raise UserError("This head is fitted on the validation set. Give the Trainer one.")
    head_inputs: list[tuple[Tensor, ...]] = []
    local_batches = []
    model.eval()
    with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs)), enforce_fp32(model.device):
        for batch in map(trainer.strategy.batch_to_device, trainer.val_dataloaders):
            model.compute_logits(batch)
            local_batches.append([tensor.cpu() for tensor in (*head_inputs.pop(), batch["label"])])
    *inputs, labels = map(torch.cat, zip(*all_gather_items(trainer, local_batches), strict=True))
    with torch.enable_grad():
        head.fit_on_validation([tensor.to(model.device) for tensor in inputs], labels.to(model.device))
    model.train()
