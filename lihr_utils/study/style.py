"""How figures look: one colour for each method, everywhere, and a stamp of where they are from."""

import io
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import matplotlib as mpl
import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.transforms import Bbox

# Paul Tol's "muted" scheme, made for colour-blind readers, with black and grey added.
COLOURS = {
    "weight_decay": "#000000",
    "dropout": "#888888",
    "sam": "#332288",
    "frob_sam": "#88CCEE",
    "nso": "#44AA99",
    "data_aug": "#999933",
    "mixup": "#DDCC77",
    "grok_transfer": "#117733",
    "lihr_rand": "#CC6677",
    "lihr_max": "#882255",
}
OTHER_COLOUR = "#DDAA33"  # a user's own method, which is drawn beside LIHR
# LIHR's two controls, from Tol's "vibrant" scheme: they must stand out beside LIHR itself.
NOISE_ALONE, RANDOM_PARTNERS = "#33BBEE", "#0077BB"
SPARE_COLOURS = ["#EE7733", "#009988", "#AA4499", "#CC3311", "#6699CC", "#997700", "#EE3377"]
INK = "#444444"

_DPI = 120
_RC: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#E6E6E6",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.5,
    "axes.prop_cycle": cycler(color=["#0077BB", *SPARE_COLOURS]),
    "pdf.fonttype": 42,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}

P = ParamSpec("P")
R = TypeVar("R")


def set_theme() -> None:
    mpl.rcParams.update(_RC)


def styled(draw: Callable[P, R]) -> Callable[P, R]:
    """Apply our style while `draw` runs, and leave the user's own figures alone."""

    @wraps(draw)
    def in_style(*args: P.args, **kwargs: P.kwargs) -> R:
        with mpl.rc_context(_RC):
            return draw(*args, **kwargs)

    return in_style


def colour(method: str) -> str:
    return COLOURS.get(method, OTHER_COLOUR)


def run_colour(settings: dict[str, Any]) -> str:
    if settings.get("partners") in ("random", "same_length"):
        return RANDOM_PARTNERS
    return NOISE_ALONE if settings.get("alpha") == 0 else colour(settings["method"])


def plain(text: str) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def mark_not_run(axes: Axes) -> None:
    centred: dict[str, Any] = {"ha": "center", "va": "center", "transform": axes.transAxes}
    axes.text(0.5, 0.5, "not run", color="#777777", **centred)


def taken_from_pyplot(drawing: Any) -> Figure:
    """Return the figure of an Axes or a seaborn grid, which a notebook then no longer shows."""
    if not isinstance(figure := getattr(drawing, "figure", None), Figure):
        raise ValueError(f"figure={drawing!r:.60}: must be a Figure, an Axes or a seaborn grid.")
    plt.close(figure)
    return figure


def titles(figure: Figure) -> str:
    """Describe a figure by its own words, for want of a better description."""
    words = [figure.get_suptitle()]
    for axes in figure.axes:
        labels = filter(None, [axes.get_ylabel(), axes.get_xlabel()])
        words += [axes.get_title(), " against ".join(labels)]
    return "; ".join(dict.fromkeys(filter(None, words)))


def panels(count: int, height: float = 3.4, across: int = 3) -> tuple[Figure, list[Axes]]:
    """Make a page-wide figure of `count` panels, each row `height` inches high."""
    columns = min(count, across)
    rows = -(-count // columns)
    figure = Figure((10 if columns > 1 else 8, height * rows), layout="constrained")
    axes = list(np.ravel(figure.subplots(rows, columns, squeeze=False)))
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


@styled
def render(figure: Figure, provenance: str, meaningless: bool) -> dict[str, bytes]:
    """Stamp a figure, and return it as PNG and PDF. The same figure gives the same bytes."""
    # The layout is settled first, or a legend would follow the page's edge down into the footer.
    figure.set_dpi(_DPI)
    if layout := figure.get_layout_engine():
        layout.execute(figure)
    figure.set_layout_engine(None)
    for legend in figure.legends:
        if legend.get_bbox_to_anchor() is figure.bbox:
            legend.set_bbox_to_anchor((0, 0, 1, 1), figure.transFigure)
    for axes in figure.axes:
        if axes.axison and not (axes.has_data() or axes.texts) and "not run" in provenance:
            mark_not_run(axes)
    drawn = figure.get_tightbbox()
    footer = plain(textwrap.fill(provenance, int(drawn.width * 16)))
    corner = drawn.x0 / figure.get_figwidth(), (drawn.y0 - 0.08) / figure.get_figheight()
    stamps = [figure.text(*corner, footer, va="top", size=8, color="#555555")]
    if meaningless:
        warning = "SMOKE TEST: MEANINGLESS"
        centred: dict[str, Any] = {"ha": "center", "va": "center", "rotation": 12}
        stamps.append(figure.text(0.5, 0.5, warning, size=30, color="red", alpha=0.35, **centred))
    below = stamps[0].get_window_extent().transformed(figure.dpi_scale_trans.inverted())
    files, page = {}, Bbox.union([drawn, below]).padded(0.1)
    for kind, metadata in {"png": None, "pdf": {"CreationDate": None}}.items():
        content = io.BytesIO()
        figure.savefig(content, format=kind, dpi=_DPI, bbox_inches=page, metadata=metadata)
        files[kind] = content.getvalue()
    for stamp in stamps:
        stamp.remove()
    return files
