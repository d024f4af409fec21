"""The `lightning-fer` command. It imports only what the subcommand needs."""

import io
import os
import sys
import warnings
from importlib.util import find_spec
from itertools import pairwise, zip_longest
from pathlib import Path

from lightning_fer import __version__
from lightning_fer.errors import UserError
from lightning_fer.utils.extras import require_torch
from lightning_fer.utils.files import is_exported
from lightning_fer.utils.importing import import_without_gc
from lightning_fer.utils.processes import start_parent_watchdog

_LIGHTNING_MODULE = "cli.lightning_cli"
# Command → its module, which has a function of that name unless it is LightningCLI's; and its summary.
COMMANDS = {
    "demo": ("cli.demo", "Try everything on a small synthetic data set"),
    "import": ("cli.import_command", "List the authors' published Keras models, or import one as a run"),
    "synth": ("data.synthetic", "Write a synthetic data set in EmoHeVRDB's layout"),
    "inspect": ("cli.inspect", "Count a data set's samples and list its problems"),
    "reproduce": ("experiments.reproduce", "Train and test every model of the paper"),
    "rescore": ("experiments.rescore", "Score the authors' published models, and fuse their best two"),
    "fit": (_LIGHTNING_MODULE, "Train one model, or resume its run"),
    "validate": (_LIGHTNING_MODULE, "Score a model on the validation set"),
    "test": (_LIGHTNING_MODULE, "Score a model on the test set"),
    "predict": (_LIGHTNING_MODULE, "Predict expressions for a recording, images or a video"),
    "calibrate": ("engine.calibrate", "Adapt a model to one person, from a short labeled recording"),
    "baselines": ("experiments.baselines", "Run the paper's scikit-learn grid searches"),
    "crossval": ("experiments.crossval", "Cross-validate a model over participants"),
    "tune": ("cli.tune", "Search for a model's best settings, on the validation set"),
    "explain": ("cli.explain", "Show a model's most confident mistakes, and what it looked at"),
    "report": ("reporting.report", "Make tables and figures from predictions.csv files"),
    "export": ("cli.export", "Write a model as one ONNX file"),
    "serve": ("cli.serve", "Answer the EmojiHeroVR game, or any other program, over HTTP"),
    "listen": ("cli.listen", "Show, forward and record the expressions of a headset's stream"),
}
_FUNCTION_NAMES = {"import": "run_import"}  # for a command whose name is a Python keyword
_TORCH_FREE_MODULES = ("cli.predict", "cli.serve", "cli.listen", "cli.inspect", "data.synthetic")
_DEFAULT_INTERRUPT_NOTE = "Earlier results are unchanged, and the same command starts again."
_INTERRUPT_NOTES = {
    **dict.fromkeys(("fit", "demo", "reproduce", "crossval"), "The same command resumes from the last checkpoint."),
    "baselines": "Finished searches are kept, and the same command runs the others.",
    "rescore": "Finished results are kept, and the same command computes the others.",
    "tune": "Finished trials are kept, and the same command runs the others.",
}
_BOOLEAN_FLAGS = ("--allow_leakage", "--other_study", "--prompt", "--json")  # which need no value


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    if args[:1] == ["--version"]:
        print(f"lightning-fer {__version__}")
    elif not args or args[0] in ("-h", "--help"):
        print(_format_usage())
    elif args[0] not in COMMANDS:
        print(f"{_format_usage()}\n\nerror: there is no command '{args[0]}'.", file=sys.stderr)
        sys.exit(2)
    else:
        start_parent_watchdog()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            _run_command(args)
        except UserError as error:
            sys.exit(f"error: {error}" if os.environ.get("LOCAL_RANK", "0") == "0" else 1)
        except KeyboardInterrupt:
            print(f"Interrupted. {_INTERRUPT_NOTES.get(args[0], _DEFAULT_INTERRUPT_NOTE)}", file=sys.stderr)
            sys.exit(130)


def _run_command(args: list[str]) -> None:
    name = args[0]
    module_name = _select_module(args)
    if module_name not in _TORCH_FREE_MODULES:
        require_torch(f"`{name}` with a checkpoint" if name == "predict" else f"`{name}`")
    module = import_without_gc(module_name)
    # Lightning makes calls that jsonargparse 5 will remove, so the package requires version 4.
    warnings.filterwarnings("ignore", message=r"(?s).*v5\.0\.0|.*JsonargparseDeprecationWarning")
    from jsonargparse import ArgumentParser

    flags = _quote_text_options(args[1:])
    if module_name == _LIGHTNING_MODULE:
        module.Command(name, flags, COMMANDS[name][1]).run()
        return
    function = getattr(module, _FUNCTION_NAMES.get(name, name))
    parser = ArgumentParser(prog=f"lightning-fer {name}", description=COMMANDS[name][1])
    if name == "report":
        parser.add_argument("files", nargs="+", type=Path, help="predictions.csv files, or directories of them.")
    if name == "import":
        parser.add_argument("source", nargs="?", help="A .keras file, or a model's name. Without it, they are listed.")
    parser.add_function_arguments(function, skip={"files", "source"} if name == "import" else {"files"})
    flags = [
        f"{flag}=true" if flag in _BOOLEAN_FLAGS and next_flag not in ("true", "false") else flag
        for flag, next_flag in zip_longest(flags, flags[1:])
    ]
    options = parser.instantiate_classes(parser.parse_args(flags)).as_dict()
    function(**{key: value.expanduser() if isinstance(value, Path) else value for key, value in options.items()})


def _select_module(args: list[str]) -> str:
    """The command's module. `predict` with an exported model does not import Lightning."""
    tokens = [token for arg in args for token in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    checkpoint_paths = [value for option, value in pairwise(tokens) if option == "--ckpt_path"]
    uses_onnx = is_exported(checkpoint_paths[-1]) if checkpoint_paths else not find_spec("torch")
    return "cli.predict" if args[0] == "predict" and uses_onnx else COMMANDS[args[0]][0]


def _quote_text_options(flags: list[str]) -> list[str]:
    """Quote IDs and labels in flags and configs, so that YAML parses them as strings."""
    import jsonargparse
    import yaml

    from lightning_fer.utils.config_files import TEXT_OPTIONS, quote_text_values

    load_yaml = jsonargparse.get_loader("yaml")
    if not hasattr(load_yaml, "keeps_text"):

        def load_quoted_yaml(text: str) -> object:
            return load_yaml(quote_text_values(text))

        load_quoted_yaml.keeps_text = True  # type: ignore[attr-defined]
        jsonargparse.set_loader("yaml", load_quoted_yaml, exceptions=(yaml.YAMLError,))
    quoted_flags, is_text = [], False
    for flag in flags:
        option, equals, value = flag.partition("=") if flag.startswith("--") else ("", "", flag)
        is_text = bool(TEXT_OPTIONS.search(option[2:])) if option else is_text
        quoted_flags.append(option + equals + (quote_text_values(value, quote_all=True) if is_text else value))
        is_text = is_text and bool(option) and not equals
    return quoted_flags


def _format_usage() -> str:
    commands = "\n".join(f"  {name:<10} {summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: lightning-fer COMMAND [options]\n\n"
        f"Facial expression recognition for VR users.\n\ncommands:\n{commands}\n\n"
        "`lightning-fer COMMAND --help` lists a command's options, and --version gives the version."
    )
