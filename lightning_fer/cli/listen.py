"""The `listen` command."""

import logging
import math
import os
import shlex
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Literal

from lightning_fer.data.inputs import has_image_input
from lightning_fer.errors import UserError
from lightning_fer.inference.predictor import Predictor
from lightning_fer.live.outputs import OscSender, format_json_line
from lightning_fer.live.receivers import GazeMonitor, HeadsetReceiver
from lightning_fer.live.recording import ROUND_COUNT, PromptSchedule, Recorder
from lightning_fer.schema import EMOTIONS, FEA_NAMES, ROUND_COLUMN, SYNTHETIC_NOTICE
from lightning_fer.utils.console import StatusLine
from lightning_fer.utils.extras import require_extra
from lightning_fer.utils.text import normalize_class_name

_DEFAULT_HOLD_S = 3.0
_NO_GAZE_WARNING = (
    "The eight EyesLook* weights are all 0, so eye tracking is off or not permitted, and predictions may be wrong. "
    "In the headset, turn on Settings > Movement tracking > Eye tracking, and allow it for the streamer."
)


def listen(
    ckpt_path: Path | None = None,
    source: Literal["alvr", "steamlink"] = "alvr",
    out: Path | None = None,
    participant: str | None = None,
    prompt: bool = False,
    classes: list[str] | None = None,
    hold: float = _DEFAULT_HOLD_S,
    smoothing: float = 0.0,
    osc: str | None = None,
    json: bool = False,
    seconds: float | None = None,
    port: int | None = None,
    host: str = "127.0.0.1",
    config: Path | None = None,
) -> None:
    """Read a Quest Pro's face weights until Ctrl-C.

    Args:
        ckpt_path: An exported .onnx file, run directory or checkpoint of an FEA model. Recording needs none.
        source: The streaming software that sends the weights.
        out: A new .csv file to record into.
        participant: The participant ID in the recording.
        prompt: Prompt for each class in order, for three rounds, and record the labels.
        classes: The classes to prompt for. By default the model's, or else the seven expressions.
        hold: How long each expression is held, in seconds.
        smoothing: Average each frame's probabilities over this many past seconds.
        osc: Send each frame's expression to this port, or host:port.
        json: Print each frame's expression as a line of JSON.
        seconds: Stop after this many seconds.
        port: The UDP port. By default the streamer's: 41463 for ALVR, and 9015 for Steam Link.
        host: The address to listen on.
        config: A YAML file that names the checkpoint's custom classes, if any.
    """
    _validate_dependent_options("ckpt_path", ckpt_path, smoothing=smoothing, osc=osc, json=json, config=config)
    _validate_dependent_options("out", out, participant=participant, prompt=prompt)
    _validate_dependent_options("prompt", prompt, classes=classes, hold=hold != _DEFAULT_HOLD_S)
    for name, value in (("hold", hold), ("seconds", seconds)):
        if value is not None and not value > 0:
            raise UserError(f"--{name} must be above 0, got {value}.")
    if not smoothing >= 0:
        raise UserError(f"--smoothing must be at least 0 seconds, got {smoothing}.")
    if osc or source == "steamlink":
        require_extra("live", "OSC", "pythonosc")
        logging.getLogger().setLevel(logging.ERROR)  # python-osc logs a warning for each unsupported message
    predictor = _load_predictor(ckpt_path, config) if ckpt_path else None
    if predictor and participant:
        predictor.check_participants([participant], "--participant")
    status = StatusLine()
    class_names = map(normalize_class_name, classes or (predictor.classes if predictor else EMOTIONS))
    prompts = PromptSchedule(list(dict.fromkeys(class_names)), hold) if prompt else None
    gaze_monitor = GazeMonitor()
    frame_count = tracked_count = 0
    with ExitStack() as stack:
        sender = stack.enter_context(closing(OscSender(osc))) if osc else None
        headset = stack.enter_context(closing(HeadsetReceiver(source, port, host)))
        recorder = stack.enter_context(closing(Recorder(out, participant, prompts))) if out else None
        if predictor and predictor.synthetic:
            status.print_line(SYNTHETIC_NOTICE)
        status.print_line(f"Listening for {headset.format.title} on {host}, UDP port {headset.port}, until Ctrl-C.")
        with suppress(KeyboardInterrupt):
            for time, frame in headset.iter_frames(seconds):
                if prompts:
                    previous_request = prompts.request
                    if not prompts.advance(time, frame is not None):
                        break
                    if prompts.request != previous_request:
                        status.print_line(prompts.request, bell=not prompts.label)
                if gaze_monitor.should_warn(frame):
                    status.print_line(_NO_GAZE_WARNING)
                if recorder:
                    recorder.add(time, frame)
                frame_count += 1
                tracked_count += frame is not None
                status_text = "tracked"
                if predictor:
                    weights_by_name = None if frame is None else dict(zip(FEA_NAMES, frame.tolist(), strict=True))
                    probabilities = predictor.stream(weights_by_name, time, smoothing)
                    has_nan = any(map(math.isnan, probabilities.values()))
                    expression = None if has_nan else max(probabilities, key=probabilities.__getitem__)
                    status_text = expression or ""
                    if sender:
                        sender.send(expression, probabilities)
                    json = json and _try_print(format_json_line(time, expression, probabilities))
                status.show(status_text if status_text and frame is not None else "tracking lost")
    status.print_line(
        f"{frame_count:,} frames, {tracked_count:,} tracked. "
        f"{headset.invalid_datagram_count:,} bad datagrams were skipped."
    )
    if not frame_count:
        raise UserError(
            f"No frame has arrived from {headset.format.title}. Check --source, and turn on face tracking in the "
            "streamer: in ALVR with the sink VRCFaceTracking, and in Steam Link with Enable OSC and the port 9015."
        )
    if out:
        status.print_line(f"The recording is in {out}")
    if out and prompts and prompts.round == ROUND_COUNT:
        status.print_line(
            "To train on it alone, with the rounds as participants, run: lightning-fer fit --config fea_plus "
            f"--data.root {shlex.quote(str(out))} --data.columns.participant {ROUND_COLUMN}"
        )


def _validate_dependent_options(required_name: str, required_value: object, **options: object) -> None:
    if not required_value and (ignored := [name for name, value in options.items() if value]):
        raise UserError(f"--{ignored[0]} has no effect without --{required_name}. Add that, or remove it.")


def _load_predictor(run: Path, config: Path | None) -> Predictor:
    predictor = Predictor.load(run, config=config, crop=False)
    if has_image_input(predictor.inputs) or not set(predictor.features) <= set(FEA_NAMES):
        raise UserError(f"A headset sends only its 63 weights, and {run} takes other inputs. Use an FEA model.")
    predictor.warm_up()
    return predictor


def _try_print(line: str) -> bool:
    """Return False if stdout is a broken pipe, which must not stop a recording."""
    try:
        print(line, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit
        return False
    return True
