"""A table of strings, rendered as CSV, Markdown, LaTeX or for the terminal."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import rich.box
import rich.table

from lightning_fer.schema import SYNTHETIC_NOTICE
from lightning_fer.utils.files import write_text
from lightning_fer.utils.text import escape_cell

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # after a line break, [ and * would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "×": r"$\times$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "§": r"\S{}",
}
_NUMBER_PAIR_PATTERNS = {r"\[(\S+), (\S+)\]": ("low", "high"), r"(\S+) ± (\S+)": ("mean", "sd")}


@dataclass
class Table:
    """The first `names` columns hold names, the others numbers."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str = ""
    names: int = 1
    sections: dict[int, str] = field(default_factory=dict)  # row index → the heading above it
    bold: set[tuple[int, str]] = field(default_factory=set)  # row index and column name
    # These apply to LaTeX only, which is pasted into a paper.
    latex_caption: str = ""  # replaces the title and the caption
    display_names: dict[str, str] = field(default_factory=dict)  # replace model names and section headings
    is_grouped: bool = False  # rows with the same first cell form a group, which shows that cell once

    def mark_best(self, columns: Iterable[str], row_indices: Sequence[int], select: Callable[..., float] = max) -> None:
        """Set the best of these rows in bold, in each of `columns` that exists. Equal printed values are all bold."""
        for name in set(columns) & set(self.columns):
            cells = {index: self.rows[index][self.columns.index(name)] for index in row_indices}
            values = {index: float(cell.split()[0]) for index, cell in cells.items() if cell}
            if len(values) > 1:
                self.bold |= {(index, name) for index in values if values[index] == select(values.values())}

    def drop_empty_columns(self) -> "Table":
        indices = [
            index for index in range(len(self.columns)) if index < self.names or any(row[index] for row in self.rows)
        ]
        self.columns, *self.rows = ([row[index] for index in indices] for row in (self.columns, *self.rows))
        return self

    def write(self, stem: Path, notice: str) -> list[Path]:
        """Write the table in every format. Each file includes `notice`, because it may be shared on its own."""
        caption = " ".join(filter(None, (f"{self.title}.", self.caption, notice)))
        contents = {
            ".csv": self._format_csv(notice),
            ".md": self._format_markdown(caption),
            ".tex": self._format_latex(f"{self.latex_caption} {notice}" if self.latex_caption else caption, stem.name),
        }
        for suffix, text in contents.items():
            write_text(stem.with_suffix(suffix), text)
        return [stem.with_suffix(suffix) for suffix in contents]

    def to_rich_table(self) -> rich.table.Table:
        table = rich.table.Table(title=self.title, title_justify="left", box=rich.box.SIMPLE_HEAD, pad_edge=False)
        for index, name in enumerate(self.columns):
            width = max(len(part) for part in (*name.split(), *(row[index] for row in self.rows)))
            table.add_column(name, justify="left" if index < self.names else "right", width=width)
        for row_index, row in enumerate(self.rows):
            if row_index in self.sections:
                table.add_section()
                table.add_row(self.sections[row_index], style="italic")
            table.add_row(*row)
        return table

    def _embolden_cells(self, row_index: int, cells: Iterable[str], template: str) -> list[str]:
        return [
            template.format(cell) if (row_index, name) in self.bold else cell
            for name, cell in zip(self.columns, cells, strict=True)
        ]

    def _format_csv(self, notice: str) -> str:
        """Split intervals and mean ± sd into two columns, so that each cell holds one number."""
        columns = []
        for index, name in enumerate(self.columns):
            cells = [row[index] for row in self.rows]
            for pattern, parts in _NUMBER_PAIR_PATTERNS.items() if index >= self.names else ():
                matches = [re.fullmatch(pattern, cell) for cell in cells]
                if any(matches):
                    pairs = [
                        match.groups() if match else (cell, "") for match, cell in zip(matches, cells, strict=True)
                    ]
                    columns += [[f"{name} {part}", *(pair[side] for pair in pairs)] for side, part in enumerate(parts)]
                    break
            else:
                columns.append([name, *cells])
        rows = zip(*columns, *([["Note", *[notice] * len(self.rows)]] if notice else []), strict=True)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
        return text.getvalue()

    def _format_markdown(self, caption: str) -> str:
        def escape(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))

        lines = [" | ".join(map(escape, self.columns))]
        lines.append(" | ".join("---" if index < self.names else "--:" for index in range(len(self.columns))))
        for row_index, row in enumerate(self.rows):
            if row_index in self.sections:
                lines.append(f"*{self.sections[row_index]}*" + " |" * (len(row) - 1))
            lines.append(" | ".join(self._embolden_cells(row_index, map(escape, row), "**{}**")))
        return "".join(f"| {line} |\n" for line in lines) + f"\n{escape(caption)}\n"

    def _format_latex(self, caption: str, name: str) -> str:
        def escape(text: str) -> str:
            return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))

        width = len(self.columns)
        lines = [r"\toprule", " & ".join(map(escape, self.columns)) + r" \\", r"\midrule"]
        for row_index, row in enumerate(self.rows):
            name_count = 1 if self.is_grouped else self.names
            cells = [self.display_names.get(cell, cell) for cell in row[:name_count]] + row[name_count : self.names]
            cells += [cell.replace("-", "−") for cell in row[self.names :]]
            if self.is_grouped and row_index:
                if row[0] == self.rows[row_index - 1][0]:
                    cells[0] = ""
                else:
                    lines.append(r"\midrule")
            if heading := self.sections.get(row_index):
                lines += [r"\addlinespace"] if row_index else []
                lines.append(rf"\multicolumn{{{width}}}{{l}}{{\emph{{{self.display_names.get(heading, heading)}}}}} \\")
            lines.append(" & ".join(self._embolden_cells(row_index, map(escape, cells), r"\textbf{{{}}}")) + r" \\")
        return "\n".join(
            [
                r"% Needs \usepackage{booktabs,graphicx}",
                r"\begin{table}",
                r"\centering",
                r"\setlength{\belowcaptionskip}{4pt}",
                rf"\caption{{{escape(caption)}}}",
                rf"\label{{tab:{name}}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{'l' * self.names}{'r' * (width - self.names)}}}",
                *lines,
                r"\bottomrule",
                r"\end{tabular}}",
                "\\end{table}\n",
            ]
        )


def write_csv(path: Path, table: pd.DataFrame, synthetic: bool) -> None:
    """Write `table`, escaping text that a spreadsheet would interpret as a formula."""
    table = table.assign(note=SYNTHETIC_NOTICE) if synthetic and "note" not in table else table
    safe = table.map(lambda cell: escape_cell(cell) if isinstance(cell, str) else cell).rename(columns=escape_cell)
    write_text(path, safe.to_csv(index=False, lineterminator="\n"))
