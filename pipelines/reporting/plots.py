"""Renders a matplotlib figure as an inline SVG `Plot`."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from pipelines.reporting.document import Plot

PRIMARY_COLOR, REFERENCE_COLOR = "#1463a5", "#98a3ad"
COLORS = (PRIMARY_COLOR, "#d9822b", "#1c7045", "#b3402f", "#7a52a3", "#44505c")
_PAGE_WIDTH_IN, _PHONE_WIDTH_IN = 10.0, 4.0
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "figure.constrained_layout.use": True,
    "font.size": 8,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,
}


def render_plot(
    caption: str, draw: Callable[[Figure], None], height_in: float = 3, responsive: bool = False
) -> Plot:
    """Return what `draw` draws on an empty figure of the page's width and `height_in` inches.

    If `responsive`, `draw` is called again on a figure of a phone's width.
    """
    widths_in = [_PAGE_WIDTH_IN, _PHONE_WIDTH_IN] if responsive else [_PAGE_WIDTH_IN]
    return Plot(caption, *(_render_svg(caption, draw, (width, height_in)) for width in widths_in))


def _render_svg(caption: str, draw: Callable[[Figure], None], size_in: tuple[float, float]) -> str:
    svg = io.StringIO()
    with mpl.rc_context({**_STYLE, "svg.hashsalt": caption}):
        figure = Figure(figsize=size_in)
        draw(figure)
        figure.savefig(svg, format="svg", metadata={"Creator": None, "Date": None, "Type": None})
    return "<svg" + svg.getvalue().partition("<svg")[2]
