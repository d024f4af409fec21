"""The command line in processes from the fork server, which has imported torch already."""

import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.launcher import LaunchConfig, elastic_launch

from lightning_fer.cli import main
from lightning_fer.experiments.workers import start_worker_context


def _call_function(function, environment, output_path):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored SIGINT
    sys.stdout = sys.stderr = output_path.open("a", buffering=1, encoding="utf-8")
    function()


class ForkedCommand:
    def __init__(self, *args, environment=(), function=main):
        self.output_path = Path(tempfile.mkdtemp(dir=Path.cwd().parent), "output.txt")
        self.output_path.touch()
        arguments = partial(function, list(map(str, args))), os.environ | dict(environment), self.output_path
        self.process = start_worker_context().Process(target=_call_function, args=arguments)
        self.process.start()

    @property
    def output(self):
        return self.output_path.read_text(encoding="utf-8")

    def send_signal(self, signal_number):
        os.kill(self.process.pid, signal_number)

    def wait(self, timeout_s=200):
        """Returns the exit code, which is that of SIGKILL after the timeout."""
        self.process.join(timeout_s)
        self.process.kill()
        self.process.join()
        return self.process.exitcode


def run_on_ranks(*args, function=main, rank_count=None):
    """Starts a process for each of --trainer.devices, as a cluster's launcher does."""
    rank_count, port = rank_count or args[args.index("--trainer.devices") + 1], LightningEnvironment().main_port
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = [
        ForkedCommand(*args, environment=address | {"LOCAL_RANK": str(rank)}, function=function)
        for rank in range(rank_count)
    ]
    assert [rank.wait() for rank in ranks] == [0] * rank_count, "\n".join(rank.output for rank in ranks)


def run_under_torchrun(*args, rank_count):
    """torchrun's agent and rendezvous, through its Python interface."""
    endpoint = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, rank_count, run_id="test", max_restarts=0, start_method="forkserver", **endpoint)
    elastic_launch(config, main)(list(map(str, args)))
