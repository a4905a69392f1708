"""The data series of a report, with their plot styles, and the display names of metrics."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vitproof.analysis.image_selection import get_dataset_prefix
from vitproof.analysis.metrics import RELATIVE_ERROR_METRIC, ROBUSTNESS_METRIC, find_corruption_metric
from vitproof.artifacts.audit import Audit, AuditProtocol, Estimate
from vitproof.artifacts.outcomes import Thumbnail
from vitproof.artifacts.scored_images import read_scored_images


class PlotStyle(NamedTuple):
    """A color, a matplotlib marker, and the character that represents the marker in HTML."""

    color: str
    marker: str
    glyph: str


# The Okabe-Ito palette. Each color has its own marker, so that series differ in grayscale too.
_PLOT_STYLES = (
    PlotStyle("#0072B2", "o", "●"),
    PlotStyle("#D55E00", "s", "■"),
    PlotStyle("#009E73", "^", "▲"),
    PlotStyle("#CC79A7", "D", "◆"),
    PlotStyle("#E69F00", "v", "▼"),
    PlotStyle("#56B4E9", "P", "✚"),
    PlotStyle("#000000", "X", "✖"),
)


@dataclass(frozen=True)
class Series:
    """One model, or one recipe over its seeds.

    Attributes:
        name: The display name.
        metrics: The estimates by metric name.
        audits: One audit per seed.
        index: Its index in the report, which selects its plot style.
        differences: Its differences from the baseline by metric name. Empty for the baseline, and in an audit.
    """

    name: str
    metrics: Mapping[str, Estimate]
    audits: list[Audit]
    index: int = 0
    differences: Mapping[str, Estimate] = field(default_factory=dict)

    @property
    def style(self) -> PlotStyle:
        """The plot style."""
        return _PLOT_STYLES[self.index % len(_PLOT_STYLES)]

    @property
    def protocol(self) -> AuditProtocol:
        """The protocol of the first seed's audit."""
        return self.audits[0].record.protocol

    @functools.cached_property
    def thumbnails(self) -> dict[str, list[Thumbnail]]:
        """The thumbnails of the first seed's audit, by step, without those of images or sets that have no score."""
        audit = self.audits[0]
        scored_images = read_scored_images(audit.directory)

        def is_scored(thumbnail: Thumbnail) -> bool:
            prefix = get_dataset_prefix(thumbnail.condition)
            if prefix is None or f"{prefix}/top1" not in self.metrics:
                return False
            return scored_images is None or np.uint64(thumbnail.image_key) in scored_images[prefix].image_keys

        return {step: kept for step, stored in audit.thumbnails.items() if (kept := list(filter(is_scored, stored)))}

    @property
    def relative_error(self) -> Estimate | None:
        """The error on the main corruptions divided by the baseline's, if it was measured."""
        return self.differences.get(RELATIVE_ERROR_METRIC)


@dataclass(frozen=True)
class MetricRow:
    """A table row. `goal_sign` is 1 if a higher `metric` is better, -1 if a lower one is, and 0 if neither is."""

    metric: str
    title: str
    goal_sign: int = 1


def get_metrics_by_prefix(metrics: Mapping[str, Estimate], prefix: str, suffix: str = "") -> dict[float, Estimate]:
    """Return the `metrics` named `prefix` + "/" + number + `suffix`, keyed and sorted by that number."""
    infixes = {name: name[len(prefix) + 1 : len(name) - len(suffix)] for name in metrics}
    matches = {
        float(infix): metrics[name]
        for name, infix in infixes.items()
        if name == f"{prefix}/{infix}{suffix}" and infix.replace(".", "", 1).isdecimal()
    }
    return dict(sorted(matches.items()))


def list_summary_rows(series: Series) -> list[MetricRow]:
    """Return the rows of the summary table that `series` has metrics for."""
    protocol = series.protocol
    rows = [MetricRow("clean/top1", "Clean top-1"), MetricRow("clean/unmasked/top1", "Clean top-1, unmasked")]
    if protocol.class_count > 5:
        rows.append(MetricRow("clean/top5", "Clean top-5"))
    rows += [MetricRow("clean/balanced_accuracy", "Balanced accuracy"), MetricRow("clean/ece", "Calibration error", -1)]
    rows += (shift_rows := _list_shift_rows(series))
    if len(shift_rows) > 1:
        rows.append(MetricRow(ROBUSTNESS_METRIC, "Mean top-1 under shift"))
    rows.append(MetricRow("shape_bias", "Shape bias", 0))
    for view, title in (("shuffle", "Shuffled"), ("rotate", "Rotated")):
        if tile_sizes := get_metrics_by_prefix(series.metrics, f"patch/{view}", "/top1"):
            tile_size = protocol.patch_size if protocol.patch_size in tile_sizes else min(tile_sizes)
            rows.append(MetricRow(f"patch/{view}/{tile_size:g}/top1", f"{title} {tile_size:g} px top-1", 0))
            rows.append(MetricRow(f"patch/{view}/{tile_size:g}/confidence", f"{title} {tile_size:g} px confidence", 0))
    return [row for row in rows if row.metric in series.metrics]


def _list_shift_rows(series: Series) -> list[MetricRow]:
    protocol, rows = series.protocol, []
    if protocol.corruption and (metric := find_corruption_metric(series.metrics)):
        subset = protocol.corruption.subset
        rows.append(MetricRow(metric, "Corrupted top-1" if subset == "all" else f"Corrupted top-1, {subset} set"))
    for prefix in protocol.datasets:
        if prefix.startswith("shift/"):
            name = prefix.removeprefix("shift/")
            rows += [
                MetricRow(f"{prefix}/top1", f"{name} top-1"),
                MetricRow(f"{prefix}/unmasked/top1", f"{name} top-1, unmasked"),
                MetricRow(f"{prefix}/mce", f"{name} mCE", -1),
                MetricRow(f"{prefix}/relative_mce", f"{name} relative mCE", -1),
            ]
    return [row for row in rows if row.metric in series.metrics]
