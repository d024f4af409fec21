"""The CLI entry point and the wheel."""

import subprocess
import sys
import zipfile

import pytest
from helpers import TESTS, run_cli

from lightning_fer.cli.dispatch import COMMANDS, main
from lightning_fer.utils.config_files import CONFIGS


def test_help_does_not_import_numpy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lightning_fer", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "reproduce" in result.stdout
    assert "numpy" not in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(command, "--help")
    assert exit_info.value.code == 0


def test_wheel_contains_configs_and_page_template(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=TESTS.parent, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    config_path = subprocess.check_output(
        [sys.executable, "-c", "from lightning_fer.utils.config_files import *; print(find_config('mlp'))"], text=True
    )
    assert config_path.strip() == str(tmp_path / "lightning_fer/configs/mlp.yaml")
    assert {file.name for file in tmp_path.glob("lightning_fer/configs/*")} == {file.name for file in CONFIGS.iterdir()}
    assert (tmp_path / "lightning_fer/reporting/page.html").is_file()


def test_fit_help_lists_data_and_model_options(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    general_help = capsys.readouterr().out
    assert all(flag in general_help for flag in ("--data.root", "--model.hidden", "--model.backbone", "--model.head"))
    with pytest.raises(SystemExit):
        main(["fit", "--config", "image", "--help"])
    image_help = capsys.readouterr().out
    assert "--model.backbone" in image_help
    assert "--model.hidden" not in image_help
