"""Rendering of line charts as inline SVG. Legends are HTML, so users' text never passes through matplotlib."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vitproof.artifacts.audit import Estimate
from vitproof.report.series import PlotStyle

_RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "vitproof",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888",
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "path.simplify": True,
}


@dataclass(frozen=True)
class Line:
    """A curve, with an optional `band` of lower and upper bounds, and an optional dashed `reference_value`."""

    style: PlotStyle
    x_values: Sequence[float]
    y_values: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None
    reference_value: float | None = None

    @classmethod
    def from_estimates(
        cls, style: PlotStyle, estimates: Mapping[float, Estimate], reference_value: float | None = None
    ) -> Self:
        """Return the curve through `estimates`, which are keyed by x value, with their intervals as its band."""
        values = list(estimates.values())
        band = [estimate["low"] for estimate in values], [estimate["high"] for estimate in values]
        return cls(style, list(estimates), [estimate["value"] for estimate in values], band, reference_value)


@dataclass(frozen=True)
class AxisOptions:
    """How a chart draws its axes.

    Attributes:
        x_label: The label of the x axis.
        is_percentage: Whether y values are fractions that are labeled in percent.
        has_full_range: Whether the y axis spans 0 to 1.
        has_tick_per_point: Whether the x axis has a tick at each x value.
    """

    x_label: str
    is_percentage: bool = False
    has_full_range: bool = False
    has_tick_per_point: bool = False


def render_line_chart(lines: Sequence[Line], options: AxisOptions) -> Markup:
    """Return the SVG element of a chart of `lines`."""
    with matplotlib.rc_context(matplotlib.rcParamsDefault | _RC_PARAMS):
        figure = Figure(figsize=(3.3, 2.2))
        axes = figure.add_axes((0.17, 0.19, 0.80, 0.77))
        for line in lines:
            color, marker_interval = line.style.color, max(len(line.x_values) // 10, 1)
            marker_options: dict[str, Any] = {
                "marker": line.style.marker,
                "markersize": 4,
                "markevery": marker_interval,
            }
            axes.plot(line.x_values, line.y_values, color=color, linewidth=1.4, **marker_options)
            if line.band is not None:
                axes.fill_between(line.x_values, *line.band, color=color, alpha=0.15, linewidth=0)
            if line.reference_value is not None:
                axes.axhline(line.reference_value, color=color, linestyle="--", linewidth=0.9)
        axes.set_xlabel(options.x_label)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if options.has_tick_per_point:
            axes.set_xticks(sorted({x for line in lines for x in line.x_values}))
        if options.has_full_range:
            axes.set_ylim(0, 1.03)
        if options.is_percentage:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    document = buffer.getvalue()
    return Markup(document[document.index("<svg") :])
