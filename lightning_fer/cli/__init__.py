"""The command line: one module for each command with options of its own."""

from lightning_fer.cli.dispatch import main

__all__ = ["main"]
