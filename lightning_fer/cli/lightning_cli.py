"""`fit`, `validate`, `test` and `predict`: LightningCLI, with packaged configs and self-contained checkpoints."""

import argparse
import json
import pkgutil
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import ActionYesNo, ArgumentError
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_fer.cli.help_text import Option, format_help
from lightning_fer.data.modules import ExpressionData, ImageData
from lightning_fer.engine.calibrate import evaluate_calibrated
from lightning_fer.engine.config import (
    add_trainer_arguments,
    describe_unknown_option,
    dump_config,
    merge_layers,
    unwrap_user_errors,
)
from lightning_fer.engine.evaluate import evaluate, predict
from lightning_fer.engine.fit import train
from lightning_fer.engine.folds import is_crossval_directory, read_fold_checkpoints
from lightning_fer.engine.trainer import create_trainer, print_rank_zero, suppress_lightning_warnings
from lightning_fer.errors import UserError
from lightning_fer.runs.checkpoint import Checkpoint
from lightning_fer.runs.settings import Settings
from lightning_fer.training.classifier import Classifier
from lightning_fer.training.fea import FeaModel
from lightning_fer.training.fusion import FusionModel
from lightning_fer.training.image import ImageModel
from lightning_fer.training.loading import find_class_paths, import_trusted, sanitize_config
from lightning_fer.utils.config_files import find_config, read_config, read_config_layers
from lightning_fer.utils.devices import describe_device
from lightning_fer.utils.distributed import destroy_process_group
from lightning_fer.utils.files import create_unique_directory

# What a run's config.yaml holds.
_STORED_KEYS = ("seed_everything", "trainer", "model", "data", "name", "trust", "allow_leakage", "other_study")
_CORE_OPTIONS = {  # LightningCLI adds these
    "config": Option("A YAML file or a packaged config. Later ones, and flags, override earlier ones."),
    "seed_everything": Option("The random seed.", 42),
    "print_config": Option("Print the complete config, and exit."),
}
_COMMON_OPTIONS = {
    "ckpt_path": Option(
        "A run or checkpoint. For `predict`, also an .onnx file or a `crossval` directory.", None, str | None
    ),
    "out": Option("The output directory.", None, str | None),
    "name": Option("The model's name in directories and reports.", None, str),
    "trust": Option("Classes of your own that a checkpoint may load.", [], list[str]),
}
_SWITCHES = {
    "allow_leakage": Option("Score participants that the model was trained on.", False),
    "other_study": Option("Treat participant IDs that match training IDs as different participants.", False),
    "skip_finished": Option("Reuse an equal, finished result.", False),
}
_SCORING_OPTIONS = _SWITCHES | {
    "calibrate": Option("Calibrate to each participant on this many examples of each class.", None, int | None),
    "report": Option("Write metrics.json and report.html beside the predictions.", True, bool),
}
_OPTIONS_BY_ACTION = {
    "fit": _SWITCHES
    | {"runs": Option("Without --out, the run goes to <runs>/<name>/version_<n>.", "checkpoints", str)},
    "validate": _SCORING_OPTIONS,
    "test": _SCORING_OPTIONS,
    "predict": {
        "smoothing": Option("Average each frame's probabilities over this many past seconds.", 0.0, float),
        "keep": Option("Columns of the log to copy into predictions.csv.", [], list[str] | str),
        "by": Option("Columns of the events by which to group each participant's trials.", [], list[str] | str),
        "calibrate": Option("First calibrate to each participant on the trials with COLUMN=VALUE.", None, str | None),
        "log": Option("The FEA log that goes with the video in --data.root, for a fusion.", None, str | None),
        "offset": Option("The time in that log at which the video starts, in seconds.", None, float | None),
    },
}


class Command(LightningCLI):
    """Parses `args`, and instantiates the model, the data and the Trainer. `run` then does the work."""

    def __init__(self, action: str, args: list[str], summary: str) -> None:
        suppress_lightning_warnings()
        self.action, self.summary = action, summary
        parser_options = {"prog": f"lightning-fer {action}", "usage": "%(prog)s [options]", "exit_on_error": False}
        try:
            super().__init__(
                Classifier,
                ExpressionData,
                subclass_mode_model=True,
                subclass_mode_data=True,
                args=self._prepare_arguments(args),
                run=False,  # Lightning's subcommands would import what a checkpoint names, and let it override flags
                seed_everything_default=42,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs=parser_options,
            )
        except ArgumentError as error:
            raise UserError(describe_unknown_option([*self.layers, _parse_class_flags(args)]) or str(error)) from error

    def run(self) -> None:
        options, trainer = self.options, self.trainer
        out = Path(options["out"]).expanduser() if options["out"] else None
        self.datamodule.permit_overlap(options.get("allow_leakage", False), options.get("other_study", False))
        if self.action == "fit":
            config = {key: options[key] for key in _STORED_KEYS}
            runs = Path(options["runs"]).expanduser() / options["name"]
            train(self.model, self.datamodule, trainer, config, runs, out, self.checkpoint, options["skip_finished"])
        else:
            print_rank_zero(f"Running on {describe_device(trainer.strategy.root_device, trainer.world_size)}, in fp32.")
            (self._predict if self.action == "predict" else self._score)(out)
        destroy_process_group()

    def _predict(self, out: Path | None) -> None:
        from lightning_fer.engine.predict import PredictOptions  # matplotlib is slow to import
        from lightning_fer.engine.study import predict_study

        default_out = self.crossval_directory and self.crossval_directory / "predict"
        predict_options = PredictOptions(
            self.datamodule.source,
            self.checkpoint.card,
            default_output_directory=default_out or self.checkpoint.get_default_output_path("predict"),
            out=out,
            log=Path(self.options["log"]).expanduser() if self.options["log"] else None,
            **{name: self.options[name] for name in ("name", "smoothing", "keep", "by", "offset")},
        )
        modules, calibrate = (self.model, self.datamodule, self.trainer), self.options["calibrate"]
        if self.crossval_directory or calibrate is not None:
            predict_study(*modules, self.checkpoints, self.trusted, predict_options, calibrate)
        else:
            predict(*modules, self.checkpoint, predict_options)

    def _score(self, out: Path | None) -> None:
        options, checkpoint, modules = self.options, self.checkpoint, (self.model, self.datamodule)
        if options["calibrate"] is None:
            out = evaluate(
                *modules, self.trainer, checkpoint, self.action, options["name"], out, options["skip_finished"]
            )
        destroy_process_group()  # the other ranks would time out while rank 0 works alone
        if not self.trainer.is_global_zero:
            return
        default_out = checkpoint.get_default_output_path(f"{self.action}-calibrated")
        out = out or create_unique_directory(default_out, lambda path: not any(path.iterdir()))
        directories = [out]
        if options["calibrate"] is not None:
            directories = evaluate_calibrated(
                *modules, checkpoint, self.action, options["name"], options["calibrate"], out
            )
        if options["report"]:
            from lightning_fer.reporting.report import write_report_for_directories

            write_report_for_directories(directories, out)
        else:
            print_rank_zero(f"The predictions are in {out}")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Classifier, "model", subclass_mode=True)
        parser.add_lightning_class_args(ExpressionData, "data", subclass_mode=True)
        add_trainer_arguments(parser)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, option in (_COMMON_OPTIONS | _OPTIONS_BY_ACTION[self.action]).items():
            if name in _SWITCHES:
                parser.add_argument(f"--{name}", action=ActionYesNo, nargs="?", default=False)
            else:
                parser.add_argument(
                    f"--{name}", type=option.type, default=self.name if name == "name" else option.default
                )

    def before_instantiate_classes(self) -> None:
        self.options = dump_config(self.parser, self.config)
        import_trusted(self.options["trust"])
        if self.action != "fit":
            stored = Settings.from_config({"model": self.layers[0]["model"]}, {}).values
            requested = Settings.from_config({"model": self.options["model"]}, {}).values
            if changes := Settings({key: requested.get(key) for key in stored}).describe_changes(stored):
                raise UserError(f"The options contradict {self.checkpoint.path}: {changes}. Leave them out.")

    def instantiate_classes(self) -> None:
        with unwrap_user_errors():
            super().instantiate_classes()

    def instantiate_trainer(self, **_: Any) -> Trainer:
        return create_trainer(dict(self.config_init["trainer"]), self.model, self.action == "fit")

    def _prepare_arguments(self, args: list[str]) -> list[str]:
        """The checkpoint's config, then the user's configs in their order, then the flags."""
        preparser = argparse.ArgumentParser(f"lightning-fer {self.action}", add_help=False, allow_abbrev=False)
        preparser.add_argument("-c", "--config", action="append", default=[])
        preparser.add_argument("--ckpt_path")
        preparser.add_argument("--name")
        preparser.add_argument("--trust", type=lambda names: re.findall(r"[\w.]+", names), default=[])
        parsed, flags = preparser.parse_known_args(args)
        files = {name: read_config(name) for name in parsed.config if not name.lstrip().startswith("{")}
        configs = [_get_config_argument(name) if name in files else name for name in parsed.config]
        self.layers = list(files.values())
        self.name = next((Path(name).stem for name, config in files.items() if "model" in config), "model")
        self.checkpoint: Any = None
        self.crossval_directory: Path | None = None
        run_paths = [parsed.ckpt_path, *(layer.get("ckpt_path") for layer in reversed(self.layers))]
        if run_path := next(filter(None, run_paths), None):
            self.trusted = set(parsed.trust).union(*map(find_class_paths, self.layers))
            if self.action == "predict" and is_crossval_directory(Path(run_path).expanduser()):
                self.crossval_directory = Path(run_path).expanduser()
                model_name = parsed.name or merge_layers(self.layers).get("name")
                self.checkpoints = read_fold_checkpoints(self.crossval_directory, model_name)
            else:
                self.checkpoints = [self._read_checkpoint(run_path)]
            self.checkpoint = self.checkpoints[0]
            self.name = self.checkpoint.card.name
            self.layers.insert(0, sanitize_config(self.checkpoint, self.trusted, self.action == "fit"))
            configs.insert(0, json.dumps(self.layers[0]))
        if {"-h", "--help", "--trainer.help"} & set(flags):
            print(_format_trainer_help() if "--trainer.help" in flags else self._format_help())
            sys.exit(0)
        if not (self.checkpoint or any(re.match(r"--(print_|[\w.]*\.help\b)", flag) for flag in flags)):
            if self.action != "fit":
                raise UserError(f"`{self.action}` needs a trained model. Pass --ckpt_path RUN.")
            if not (configs or any(flag.startswith("--model") for flag in flags)):
                raise UserError("`fit` needs a config, as in --config mlp, or --ckpt_path RUN to resume.")
        trust = [f"--trust={json.dumps(parsed.trust)}"] if parsed.trust else []
        name = [] if parsed.name is None else [f"--name={parsed.name}"]
        return [*(f"--config={config}" for config in configs), *trust, *name, *flags]

    def _format_help(self) -> str:
        """With the options of the config's classes, or else of the paper's models."""
        config = merge_layers(self.layers)
        classes: dict[str, list[type]] = {"model": [FeaModel, ImageModel, FusionModel], "data": [ImageData]}
        for section in classes:
            if "." in (class_path := config.get(section, {}).get("class_path", "")):
                classes[section] = [pkgutil.resolve_name(class_path)]
        options = _CORE_OPTIONS | _COMMON_OPTIONS | _OPTIONS_BY_ACTION[self.action]
        return format_help(f"usage: lightning-fer {self.action} [options]\n\n{self.summary}", classes, config, options)

    def _read_checkpoint(self, run: str) -> Checkpoint:
        if self.action != "fit":
            return Checkpoint.read(run)
        path = Path(run).expanduser()
        if path.is_file() and path.name == "best.ckpt":  # its run resumes from the last epoch
            path = path.with_name("last.ckpt")
        checkpoint = Checkpoint.read(path, "last.ckpt")
        if not (checkpoint.resumable and checkpoint.card.run.settings):
            raise UserError(f"{path} is no run's last.ckpt. Give one, or start from its weights: --model.init_from.")
        return checkpoint


def _get_config_argument(name: str) -> str:
    """The config's path, or its merged content if it has a `base`, which the parser does not know."""
    return json.dumps(read_config(name), default=str) if len(read_config_layers(name)) > 1 else str(find_config(name))


def _format_trainer_help() -> str:
    parser = LightningArgumentParser(usage=argparse.SUPPRESS, description="", add_help=False)
    add_trainer_arguments(parser)
    return parser.format_help()


def _parse_class_flags(args: list[str]) -> dict[str, Any]:
    """The --model and --data flags as a config layer. Only the values that name classes matter."""
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    flags = {flag[2:]: value for flag, value in pairwise([*words, ""]) if re.match(r"--(model|data)\b", flag)}
    return {f"{name}.class_path" if name in ("model", "data") else name: value for name, value in flags.items()}
