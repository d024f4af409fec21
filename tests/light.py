"""Runs the CLI with imports blocked for every dependency that is not in requirements-light.txt."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = {
    *PROJECT["dependencies"],
    *(requirement for extra in PROJECT["optional-dependencies"].values() for requirement in extra),
}
LIGHT = {line for line in (ROOT / "requirements-light.txt").read_text().splitlines() if not line.startswith("#")}

if __name__ == "__main__":
    for requirement in DECLARED - LIGHT:
        if (name := re.match(r"[\w-]+", requirement)[0]) != "lightning-fer":
            sys.modules[name.replace("scikit-learn", "sklearn")] = None
    from lightning_fer.cli import main

    main()
