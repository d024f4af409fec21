"""Times and load-tests the live commands on the loopback interface. docs/speed.md describes the method. Linux only."""

import base64
import http.client
import io
import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np
import pandas as pd
from compare import Benchmark, ensure_data
from jsonargparse import auto_cli
from measurement import BENCHMARK_DIRECTORY, WORK_DIRECTORY, run_cli
from PIL import Image

from lightning_fer import Predictor

sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))
import headset  # the tests' datagrams

OUTPUT_DIRECTORY = WORK_DIRECTORY / "live"
Name = Literal["request", "soak", "replay", "hour", "stream"]


def start_cli(*arguments: object, **options: object) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", "lightning_fer", *map(str, arguments)], text=True, **options)


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    startup_seconds: float = 0.0

    def send_request(self, body: bytes | None, route: str = "/recognize/base64") -> tuple[int, float]:
        """Return the status code and the latency in seconds, using a new connection."""
        start_time = time.perf_counter()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET" if body is None else "POST", route, body, {"Content-Type": "text/plain"})
            reply = connection.getresponse()
            reply.read()
        return reply.status, time.perf_counter() - start_time

    def get_memory_megabytes(self, field: str = "VmRSS") -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) >> 10

    def generate_load(self, bodies: list[bytes], rate: int, seconds: float) -> str:
        """Send `rate` requests per second for `seconds`. Like the game, it does not wait for replies."""
        start_time, replies, memory = time.perf_counter(), [], []
        with ThreadPoolExecutor(100) as pool:
            for number, body in zip(range(int(rate * seconds)), cycle(bodies)):
                time.sleep(max(start_time + number / rate - time.perf_counter(), 0))
                replies.append(pool.submit(self.send_request, body))
                memory.append(self.get_memory_megabytes())
        statuses, times = zip(*(reply.result() for reply in replies), strict=True)
        fifths = [max(part) for part in np.array_split(memory, 5)]
        return (
            f"{rate} a second for {seconds:g} s: {dict(Counter(statuses))}, slowest {1000 * max(times):.0f} ms, "
            f"peak MB in each fifth {', '.join(map(str, fifths))}"
        )


@dataclass
class LiveBenchmark:
    benchmark: Benchmark
    frames: list[bytes]
    log: Path
    minutes: float

    @contextmanager
    def start_server(self) -> Iterator[Server]:
        model = self.benchmark.models / "image.onnx"
        start_time = time.perf_counter()
        with start_cli("serve", "--ckpt_path", model, "--port", 0, stdout=subprocess.PIPE) as process:
            try:
                line = next(line for line in process.stdout if "Serving" in line)
                server = Server(process, int(re.search(r":(\d+)/", line)[1]))
                server.send_request(None, "/ping")
                server.startup_seconds = time.perf_counter() - start_time
                yield server
            finally:
                process.terminate()

    def prepare_model(self, name: str) -> Path:
        """Return the run directory. The exported model has the same path, with the suffix .onnx."""
        if not (OUTPUT_DIRECTORY / f"{name}.onnx").exists():
            run_cli("synth", "--out", OUTPUT_DIRECTORY / "data", "--scale", 0.2, "--sequences", "true")
            run_cli("fit", "--config", name, "--data.root", OUTPUT_DIRECTORY / "data", "--out", OUTPUT_DIRECTORY / name)
            run_cli("export", "--ckpt_path", OUTPUT_DIRECTORY / name, "--out", OUTPUT_DIRECTORY / f"{name}.onnx")
        return OUTPUT_DIRECTORY / name

    def measure_request(self) -> Iterator[str]:
        for _ in range(3):
            with self.start_server() as server:
                statuses, times = zip(*(server.send_request(frame) for frame in self.frames * 5), strict=True)
                peak_megabytes = server.get_memory_megabytes("VmHWM")
                summary = f"ready in {server.startup_seconds:.2f} s, peak {peak_megabytes} MB, {set(statuses)}"
            keras = self.benchmark.run_keras("latency").get_item_time("image").seconds
            yield f"{summary}, request {1000 * median(times):.1f} ms, Keras's bare network {1000 * keras:.1f} ms"

    def measure_soak(self) -> Iterator[str]:
        faceless_image = io.BytesIO()
        Image.new("RGB", (1280, 720), "wheat").save(faceless_image, "JPEG")
        invalid_bodies = [
            base64.b64encode(faceless_image.getvalue()),
            b"no base64!",
            self.frames[0][:9000],
            b"A" * 9 * 2**20,
        ]
        with self.start_server() as server:
            yield server.generate_load(self.frames + invalid_bodies, 7, 60 * self.minutes)
            yield server.generate_load(self.frames + invalid_bodies, 70, 6 * self.minutes)
            yield server.generate_load(self.frames, 210, self.minutes)

    def measure_replay(self) -> Iterator[str]:
        times, faces = headset.frames_of(pd.read_csv(self.log, encoding="utf-8-sig"))
        sent = np.array([face[:63] for face in faces if face is not None])
        for source in ("alvr", "steamlink"):
            for name in ("mlp", "lstm"):
                model, out = self.prepare_model(name).with_suffix(".onnx"), OUTPUT_DIRECTORY / "recorded.csv"
                out.unlink(missing_ok=True)
                datagrams = list(map(getattr(headset, source), faces))
                options = "--source", source, "--port", 0, "--out", out, "--seconds", times[-1] - times[0] + 1, "--json"
                process = start_cli(
                    "listen", "--ckpt_path", model, *options, stdout=subprocess.PIPE, stderr=subprocess.PIPE
                )
                port = int(re.search(r"port (\d+)", next(line for line in process.stderr if "port" in line))[1])
                threading.Thread(target=headset.replay, args=(port, times, datagrams)).start()
                predicted = [json.loads(line)["expression"] for line in process.communicate()[0].splitlines()]
                predicted = np.array([expression for expression in predicted if expression])
                received = pd.read_csv(out).query("valid").iloc[:, 2:]
                recorded, original = (
                    (predicted == self._predict_expressions(model, log)).sum() for log in (out, self.log)
                )
                yield (
                    f"{source}, {name}: {len(received)} of {len(sent)} frames, "
                    f"equal {np.array_equal(np.float32(received), sent)}; "
                    f"as `predict` on the recording {recorded}, and on the original {original}"
                )

    def measure_hour(self) -> Iterator[str]:
        log = pd.read_csv(self.log, encoding="utf-8-sig").query("Face_Status")
        hour = log.iloc[np.arange(324_000) % len(log)].assign(timeSinceStartup=(np.arange(324_000) / 90).round(6))
        models = [self.prepare_model(name).with_suffix(suffix) for name in ("mlp", "lstm") for suffix in ("", ".onnx")]
        hour.to_csv(OUTPUT_DIRECTORY / "hour.csv", index=False)
        del hour
        for model in models:
            predict = (
                "predict",
                "--ckpt_path",
                model,
                "--data.root",
                OUTPUT_DIRECTORY / "hour.csv",
                "--out",
                OUTPUT_DIRECTORY / "out",
            )
            measurements = [run_cli(*predict) for _ in range(3)]
            seconds = median(run.seconds for run in measurements)
            yield f"{model.name}: {seconds:.2f} s, {measurements[0].megabytes:.0f} MB"

    def measure_stream(self) -> Iterator[str]:
        for model in (
            self.prepare_model(name).with_suffix(suffix) for name in ("mlp", "lstm") for suffix in ("", ".onnx")
        ):
            predictor = Predictor.load(model)
            latencies = []
            for seconds, face in zip(*headset.frames_of(pd.read_csv(self.log, encoding="utf-8-sig")), strict=True):
                start_time = time.perf_counter()
                predictor.stream(face, seconds, smoothing=0.5)
                latencies += [] if face is None else [time.perf_counter() - start_time]
            median_ms, p99_ms = 1000 * np.quantile(latencies, [0.5, 0.99])
            yield f"{model.name}: median {median_ms:.2f} ms, 99% within {p99_ms:.2f} ms"

    def _predict_expressions(self, model: Path, log: Path) -> np.ndarray:
        run_cli("predict", "--ckpt_path", model, "--data.root", log, "--out", OUTPUT_DIRECTORY / "out")
        return pd.read_csv(OUTPUT_DIRECTORY / "out/predictions.csv")["predicted"].dropna().to_numpy()


def measure_live(
    frames: Path,
    log: Path,
    rows: tuple[Name, ...] = ("request", "replay", "hour", "stream", "soak"),
    minutes: float = 10,
    keras_python: Path = WORK_DIRECTORY / "keras/bin/python",
) -> None:
    """Print the results of each benchmark in `rows`.

    Args:
        frames: A directory of 1280×720 JPEGs with a face.
        log: A FaceExpressionData.csv as ResXR writes it.
        rows: What to measure.
        minutes: The duration of the load test at the game's request rate.
        keras_python: The Python of a venv with TensorFlow 2.15, which is created if it is missing.
    """
    ensure_data()
    bodies = [base64.b64encode(file.read_bytes()) for file in sorted(frames.glob("*.jpg"))]
    benchmark = LiveBenchmark(Benchmark("cpu", 5, False, keras_python, None), bodies, log, minutes)
    for name in rows:
        for line in getattr(benchmark, f"measure_{name}")():
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    auto_cli(measure_live)
