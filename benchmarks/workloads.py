"""Workloads that are timed without imports, through the CLI, the exported file and Predictor.

usage: workloads.py {mlp,lstm,latency} DATA RUNS
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from timer import Timer

import lightning_fer
from lightning_fer.cli import main
from lightning_fer.data.images import load_image
from lightning_fer.utils.importing import import_without_gc

if __name__ == "__main__":
    import_without_gc("cli.lightning_cli")
    name, data, runs = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    timer = Timer()
    if name != "latency":
        epochs, subset = (43, "sfea") if name == "mlp" else (30, "dfea")
        options = f"--config={name} --trainer.max_epochs={epochs} --model.patience={epochs} --trainer.accelerator=cpu"
        main(["fit", *options.split(), f"--data.root={data / f'emoji-hero-vr-db-{subset}-as-csv'}", f"--runs={runs}"])
        timer.record(name)
    else:
        session = onnxruntime.InferenceSession(runs / "image.onnx")
        predictor = lightning_fer.Predictor.load(runs / "mlp")
        pixels = load_image(str(next(data.rglob("*.jpg")))).transpose(2, 0, 1)[None].astype(np.float32)
        fea = np.float32(json.loads(next(data.glob("*-sfea/*/*/*.json")).read_bytes()))
        timer.repeat("image", lambda: session.run(None, {"image": pixels}), 100)
        timer.repeat("fea", lambda: predictor(fea), 5000)
    timer.report()
