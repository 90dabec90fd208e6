"""One look for all figures. The colours are Okabe and Ito's, which colour-blind readers can
tell apart."""

import io
from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
CURVES: dict[str, dict[str, Any]] = {
    "initial": {"color": "#999999", "linestyle": ":", "linewidth": 1.4},
    "goal": {"color": "#000000", "linestyle": (0, (4, 3)), "linewidth": 1.3, "zorder": 4},
    "uncontrolled": {"color": "#E69F00", "linewidth": 1.5},
    "ground truth": {"color": "#009E73", "linewidth": 1.5},
    "controlled": {"color": "#0072B2", "linewidth": 2.6, "zorder": 3},
    "limit": {"color": "#D55E00", "linestyle": "-.", "linewidth": 1.0},
    "probes": {"color": "#CC79A7", "marker": "^", "linestyle": "", "clip_on": False, "zorder": 5},
    "boundary": {"color": "#0072B2", "marker": "s", "ls": "", "clip_on": False, "zorder": 5},
}
_PARAMS: Any = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType, which journals ask for
}


def styled() -> AbstractContextManager[None]:
    return mpl.rc_context(_PARAMS)


def literal(text: str) -> str:
    """Users' text, kept from being read as mathtext."""
    return text.replace("$", r"\$")


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def new_figure(width: float, height: float, **options: Any) -> Figure:
    """A figure, in inches, that needs no display and that pyplot does not track."""
    figure = _Figure((width, height), dpi=100, **options)
    FigureCanvasAgg(figure)
    return figure
