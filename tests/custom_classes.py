"""Classes as a user would write them, which tests hand to the CLI by name."""

import json
import os
import time
from pathlib import Path

import torch
from lightning import Callback

from lightning_fer.callbacks import checkpoint
from lightning_fer.networks.fusion import Head
from lightning_fer.runs.checkpoint import compute_weights_digest
from lightning_fer.training.fea import FeaModel


class Recorder(Callback):
    """Each rank writes a line for each epoch."""

    def __init__(self, directory: str):
        self.directory = Path(directory)

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx == 0:
            states = trainer.optimizers[0].state.values()
            self.epoch = {
                "start": compute_weights_digest(model.state_dict()),
                "adam_steps": max((int(state["step"]) for state in states), default=0),
                "trainable": sum(value.numel() for value in model.parameters() if value.requires_grad),
                "rates": sorted({group["lr"] for group in trainer.optimizers[0].param_groups}),
                "random": torch.rand(1, device=model.device).item(),
            }

    def on_train_epoch_end(self, trainer, model):
        self.epoch["end"] = compute_weights_digest(model.state_dict())
        with (self.directory / f"rank{trainer.global_rank}.jsonl").open("a") as file:
            print(json.dumps(self.epoch), file=file)

    @staticmethod
    def flag(directory):
        callback = {"class_path": "custom_classes.Recorder", "init_args": {"directory": str(directory)}}
        return f"--trainer.callbacks+={json.dumps(callback)}"

    @staticmethod
    def read(directory, rank=0):
        return [json.loads(line) for line in (directory / f"rank{rank}.jsonl").read_text().splitlines()]


class Poison(Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if trainer.current_epoch == 2:
            model.network.classifier.weight.data.fill_(float("nan"))


class ProcessExit(Callback):
    def on_train_start(self, trainer, model):
        os._exit(9)


class PauseMonitor(Callback):
    """Waits to be killed in the epoch that the environment names. A Monitor is no setting of its run."""

    def on_train_epoch_start(self, trainer, model):
        if os.environ.get("PAUSE_EPOCH") == str(trainer.current_epoch):
            time.sleep(300)


class EveryEpochMonitor(Callback):
    """Makes a run save after every epoch, as one with long epochs does."""

    def on_train_start(self, trainer, model):
        self.interval, checkpoint.MIN_SAVE_INTERVAL_S = checkpoint.MIN_SAVE_INTERVAL_S, 0

    def on_train_end(self, *_):
        checkpoint.MIN_SAVE_INTERVAL_S = self.interval

    on_exception = on_train_end


class Maximum(Head):
    def forward(self, image, fea):
        return torch.maximum(image, fea)


class OwnModel(FeaModel):
    pass


class WithOption(FeaModel):
    def __init__(self, sharpness: float = 2.0, **options):
        super().__init__(**options)


class Stepped(FeaModel):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Plain(FeaModel):
    def create_network(self, card):
        return torch.nn.Linear(len(card.features), len(card.classes))
