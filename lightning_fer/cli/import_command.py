"""The `import` command."""

from pathlib import Path

from rich.table import Table

from lightning_fer.keras_import.catalog import AUTHORS, PUBLISHED_MODELS
from lightning_fer.utils.console import print_lines, print_table


def run_import(source: str | None = None, out: Path | None = None, name: str | None = None) -> None:
    """Import one of the authors' Keras models as a run, or list them.

    Args:
        source: A .keras file, or the name of a published model to download.
        out: The run directory. By default checkpoints/authors_<name>.
        name: The published model that the file is. Only the two image models have the same architecture.
    """
    if source is None:
        _print_models()
        return
    from lightning_fer.engine.import_model import import_model  # the list does not need torch
    from lightning_fer.runs.checkpoint import Checkpoint

    run_directory = import_model(source, out, name)
    if published := PUBLISHED_MODELS.get(Checkpoint.read(run_directory).card.provenance.source.get("model", "")):
        print_lines(
            f"{published.name}, by {AUTHORS}. License: {published.license}. "
            f"Published test accuracy on EmoHeVRDB: {published.accuracy:.2f}%."
        )
    else:
        print_lines(
            "Two published models have this architecture, so reports show no published accuracy. "
            "To identify the file, import it with --name image or --name image_affectnet."
        )
    print_lines(f"The run is in {run_directory}")


def _print_models() -> None:
    table = Table("Name", "Model", "Published accuracy", "License", box=None)
    for model in PUBLISHED_MODELS.values():
        table.add_row(model.name, model.description, f"{model.accuracy:.2f}%", model.license)
    print_table(table)
    print_lines(
        f"The models are by {AUTHORS}. The accuracies are theirs, on EmoHeVRDB's test set.",
        "Download one with `lightning-fer import NAME`, or import a file with `lightning-fer import FILE.keras`.",
    )
