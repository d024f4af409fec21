"""Shared figure style, and saving figures as PNG and PDF."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from lightning_fer.utils.console import print_lines
from lightning_fer.utils.files import write_atomically

# The Okabe-Ito palette, which is distinguishable under all common color vision deficiencies.
BLUE, ORANGE, GREEN, SKY, VERMILION = "#0072B2", "#E69F00", "#009E73", "#56B4E9", "#D55E00"
GRAY = "#8A8F98"

_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E4E6EA",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.parse_math": False,  # render a $ in a name literally
    "text.usetex": False,
}


@contextmanager
def apply_figure_style(texts: Iterable[str] = ()) -> Iterator[None]:
    """Context for drawing and saving figures. `texts` are the user-provided strings that the fonts must cover."""
    fonts = {"font.family": ["DejaVu Sans", *_find_fallback_fonts(set("".join(texts)))]}
    with matplotlib.rc_context(_STYLE | fonts), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


def _find_fallback_fonts(characters: set[str]) -> list[str]:
    """Find fonts for characters that DejaVu Sans lacks. Scans the system, as matplotlib's font cache can be stale."""
    missing = {ord(character) for character in characters if character.isprintable() and not character.isascii()}
    if not missing:
        return []
    families = []
    system_fonts = sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path))
    for path in (font_manager.findfont("DejaVu Sans"), *system_fonts):
        with suppress(OSError, RuntimeError, NotImplementedError):  # a font that matplotlib cannot use
            font = font_manager.get_font(path)
            if covered := missing & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= covered
        if not missing:
            return families
    print_lines(
        f"No installed font has {''.join(map(chr, sorted(missing)[:8]))}, so the figures show boxes there. "
        "Install a font for that script, such as Noto Sans CJK, and repeat the command."
    )
    return families


def create_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def truncate_label(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 40 else f"{name[:24]}…{name[-15:]}"


def save_figure(figure: Figure, stem: Path, synthetic: bool) -> None:
    if synthetic:
        figure.supxlabel("Synthetic data", x=0.99, ha="right", fontsize=8, color=VERMILION)
    png, pdf = stem.with_suffix(".png"), stem.with_suffix(".pdf")
    with write_atomically(png) as temporary_path:
        figure.savefig(temporary_path, dpi=150, pil_kwargs={"compress_level": 3})
    figure.set_layout_engine(None)  # reuse the PNG's layout: computing it takes most of the time
    with write_atomically(pdf) as temporary_path:
        figure.savefig(temporary_path, metadata={"CreationDate": None})
