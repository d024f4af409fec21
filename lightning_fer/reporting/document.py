"""A self-contained HTML page whose tables and figures are also saved as separate files."""

import base64
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from joblib import effective_n_jobs
from matplotlib.figure import Figure

from lightning_fer.reporting import style
from lightning_fer.reporting.table_formats import Table
from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.utils.console import suppress_output
from lightning_fer.utils.files import write_text
from lightning_fer.utils.process_pool import map_unordered

Block = dict[str, Any] | None  # the argument of the `render_block` macro in page.html
MIN_FIGURES_PER_PROCESS = 6  # starting one takes about as long as rendering three


@dataclass
class Document:
    directory: Path
    synthetic: bool
    files: list[Path] = field(default_factory=list)  # the tables and figures written
    _figures: list[tuple[Figure, Path, dict[str, Any]]] = field(default_factory=list)  # with their stems and blocks

    def add_table(self, name: str, table: Table) -> Block:
        if not table.rows or len(table.columns) < 2:
            return None
        self.files += table.write(self.directory / "tables" / name, SYNTHETIC_NOTICE if self.synthetic else "")
        return {"table": table, "file": f"tables/{name}"}

    def add_figure(self, name: str, figure: Figure | None, caption: str) -> Block:
        """The block is complete after `save_figures`."""
        if figure is None:
            return None
        stem = self.directory / "figures" / name
        self.files += [stem.with_suffix(".png"), stem.with_suffix(".pdf")]
        block = {"width": round(100 * figure.get_figwidth()), "caption": caption, "file": f"figures/{name}"}
        self._figures.append((figure, stem, block))
        return block

    def save_figures(self, texts: Collection[str], jobs: int = 1) -> None:
        """Render in up to `jobs` processes, which takes most of a report's time. `texts` select the fonts."""
        figures = [(figure, stem) for figure, stem, _ in self._figures]
        process_count = max(1, min(effective_n_jobs(jobs), len(figures) // MIN_FIGURES_PER_PROCESS))
        chunks = [figures[start::process_count] for start in range(process_count)]
        list(map_unordered(partial(_save_figures, texts, self.synthetic), chunks, jobs, __name__))
        for _, stem, block in self._figures:
            block["image"] = base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()


def _save_figures(texts: Collection[str], synthetic: bool, figures: list[tuple[Figure, Path]]) -> None:
    with suppress_output(), style.apply_figure_style(texts):  # drawing them has reported any missing font
        for figure, stem in figures:
            style.save_figure(figure, stem, synthetic)


def write_page(
    path: Path,
    summary_lines: Sequence[str],
    notes: Sequence[str],
    sections: Mapping[str, Sequence[Block]],
    **context: Any,
) -> None:
    """Render page.html to `path`, omitting empty sections. `summary_lines[0]` is the headline."""
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("page.html")
    sections = {title: list(filter(None, blocks)) for title, blocks in sections.items() if any(blocks)}
    write_text(path, template.render(kind=path.stem, summary=summary_lines, notes=notes, sections=sections, **context))
