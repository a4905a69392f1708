"""The charts and heat maps of a report."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import matplotlib
from markupsafe import Markup

from vitproof.artifacts.audit import Estimate
from vitproof.artifacts.training_log import VAL_TOP1_KEY
from vitproof.corruptions import GROUPS, SEVERITIES
from vitproof.report.series import Series, get_metrics_by_prefix
from vitproof.report.svg import AxisOptions, Line, render_line_chart

_LAYER_CHART_TITLES_AND_CAPTIONS = {
    "token_similarity_to_last": ("Tokens against the last layer", "Figure A10. Lower: layers differ more."),
    "head_similarity_to_last": ("Attention against the last layer", "Figure A11. Lower: layers attend differently."),
    "attention_spread": ("Attention spread", "Figure A12. Higher: sharper attention maps."),
    "token_similarity": ("Tokens within a layer", "Lower: an image's patches stay distinct."),
    "head_similarity": ("Heads within a layer", "Lower: heads attend to different things."),
    "head_distance": ("Distance between heads", "Higher: heads attend to different things."),
    "effective_rank": ("Effective rank of weights", "Higher: matrices use more of their directions."),
}


class Chart(NamedTuple):
    """A rendered chart, with a `caption` on how to interpret it."""

    title: str
    svg: Markup
    caption: str


class HeatMapCell(NamedTuple):
    """An accuracy, and the CSS colors of its table cell."""

    estimate: Estimate
    background_color: str
    text_color: str


class HeatMapRow(NamedTuple):
    """One corruption, with a cell for each severity and one for all severities. A cell without images is None."""

    title: str
    starts_group: bool
    cells: list[HeatMapCell | None]


class _ChartSpec(NamedTuple):
    title: str
    lines: list[Line]
    options: AxisOptions
    caption: str


def build_patch_charts(all_series: Sequence[Series]) -> list[Chart]:
    """Return charts of accuracy and confidence against the strength of each patch view."""
    metrics = (
        ("top1", "accuracy", "If near the dashed clean score, the model hardly needs whole shapes."),
        ("confidence", "confidence", "If high, the model is sure about images that people cannot read."),
    )
    views = (("shuffle", "tile (px)"), ("rotate", "tile (px)"), ("infill", "fraction of tiles replaced"))
    return _render_charts(
        _ChartSpec(
            f"{view.capitalize()}: {title}",
            [_build_degradation_line(series, f"patch/{view}", metric) for series in all_series],
            AxisOptions(x_label, is_percentage=True, has_full_range=True, has_tick_per_point=True),
            caption,
        )
        for metric, title, caption in metrics
        for view, x_label in views
    )


def build_severity_charts(all_series: Sequence[Series], prefix: str) -> list[Chart]:
    """Return the chart of accuracy against severity for the corruptions whose metrics start with `prefix`."""
    lines = [_build_degradation_line(series, f"{prefix}/severity", "top1") for series in all_series]
    options = AxisOptions("severity", is_percentage=True, has_full_range=True, has_tick_per_point=True)
    caption = "Flatter is more robust; dashed is the clean score."
    return _render_charts([_ChartSpec("Accuracy by severity", lines, options, caption)])


def build_redundancy_charts(all_series: Sequence[Series]) -> list[Chart]:
    """Return a chart of each redundancy measure."""
    specs = [
        _ChartSpec(
            title, [_build_redundancy_line(series, measure) for series in all_series], AxisOptions("layer"), caption
        )
        for measure, (title, caption) in _LAYER_CHART_TITLES_AND_CAPTIONS.items()
    ]
    residual_energy_spec = _ChartSpec(
        "Weights lost at low rank",
        [_build_redundancy_line(series, "weight_lost") for series in all_series],
        AxisOptions("top singular directions kept (%)", is_percentage=True, has_full_range=True),
        "Fraction of the squared norm that is lost. Higher: less redundant.",
    )
    return _render_charts([*specs, residual_energy_spec])


def build_training_charts(all_series: Sequence[Series]) -> list[Chart]:
    """Return charts of the cross-entropy, the validation accuracy and each auxiliary loss term, with a line per run."""
    runs = [
        (series.style, audit.record.run.curves or {})
        for series in all_series
        for audit in series.audits
        if audit.record.run
    ]
    titles_and_captions = {
        "cross_entropy": ("Training cross-entropy", "It should fall. Augmentation and mixing keep it higher."),
        VAL_TOP1_KEY: ("Validation top-1", "If it is still rising at the end, more epochs may help."),
    }
    for _, curves in runs:
        for key in curves:
            if key.startswith(("negative_", "diversity_")):
                titles_and_captions[key] = (f"Loss term {key}", "Before its weight. Lower: the term is better met.")
    return _render_charts(
        _ChartSpec(
            title,
            [Line(style, curves[key].epochs, curves[key].values) for style, curves in runs if key in curves],
            AxisOptions("epoch", is_percentage=key == VAL_TOP1_KEY),
            caption,
        )
        for key, (title, caption) in titles_and_captions.items()
    )


def build_heat_map(series: Series, prefix: str) -> list[HeatMapRow]:
    """Return the accuracy of `series` by corruption and severity, for the metrics that start with `prefix`."""
    rows = []
    for corruptions in GROUPS.values():
        for corruption in corruptions:
            if (mean_metric := f"{prefix}/{corruption}/top1") in series.metrics:
                metrics = [*(f"{prefix}/{corruption}/{severity}/top1" for severity in SEVERITIES), mean_metric]
                cells = [_build_cell(series.metrics[name]) if name in series.metrics else None for name in metrics]
                rows.append(HeatMapRow(corruption.replace("_", " "), corruption == corruptions[0], cells))
    return rows


def _build_cell(accuracy: Estimate) -> HeatMapCell:
    background_color = matplotlib.colors.to_hex(matplotlib.colormaps["Blues"](1 - accuracy["value"]))
    return HeatMapCell(accuracy, background_color, "#000" if accuracy["value"] > 0.33 else "#fff")


def _build_degradation_line(series: Series, prefix: str, metric: str) -> Line:
    """Return the curve of `metric` over the conditions below `prefix`, with its clean value as the reference."""
    estimates = get_metrics_by_prefix(series.metrics, prefix, f"/{metric}")
    return Line.from_estimates(series.style, estimates, series.metrics[f"clean/{metric}"]["value"])


def _build_redundancy_line(series: Series, measure: str) -> Line:
    # A comparison omits these metrics for models of different depth, but a chart can overlay those of their audits.
    prefix = f"redundancy/{measure}"
    estimates = get_metrics_by_prefix(series.metrics, prefix) or get_metrics_by_prefix(series.audits[0].metrics, prefix)
    return Line.from_estimates(series.style, estimates)


def _render_charts(specs: Iterable[_ChartSpec]) -> list[Chart]:
    """Render each of `specs` that has data."""
    return [
        Chart(spec.title, render_line_chart(lines, spec.options), spec.caption)
        for spec in specs
        if (lines := [line for line in spec.lines if line.x_values])
    ]
