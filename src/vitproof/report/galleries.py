"""Selection and rendering of the thumbnails in a report."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image

from vitproof.artifacts.outcomes import SHIFT_STEP_PREFIX, AuditStep, Thumbnail
from vitproof.report.series import Series

_THUMBNAILS_PER_ROW = 6
_MAX_ERROR_GALLERIES = 12


class ViewExample(NamedTuple):
    """One view of an image, with the thumbnail, and so the prediction, of each series."""

    title: str
    thumbnails: list[tuple[Series, Thumbnail]]


def encode_data_uri(jpeg: bytes) -> str:
    """Return `jpeg` as a data URI."""
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def render_attention_overlay(thumbnail: Thumbnail) -> bytes:
    """Return a JPEG of `thumbnail` in grayscale, overlaid with its attention rollout in color."""
    attention = thumbnail.get_attention_grid()
    # A few sink tokens often receive most of the attention, and would flatten the rest of the color scale.
    low, high = np.quantile(attention, [0.05, 0.95])
    intensity = np.clip((attention - low) / max(high - low, 1e-12), 0, 1)
    image = Image.open(io.BytesIO(thumbnail.jpeg))
    heat_map = Image.fromarray(colormaps["viridis"](intensity, bytes=True)[..., :3])
    heat_map = heat_map.resize(image.size, Image.Resampling.BICUBIC)
    Image.blend(image.convert("L").convert("RGB"), heat_map, 0.6).save(buffer := io.BytesIO(), "JPEG", quality=80)
    return buffer.getvalue()


def select_view_examples(all_series: Sequence[Series]) -> list[list[ViewExample]]:
    """Return, for each example image of the patch probe, the original and up to five views."""
    thumbnails_by_series = [
        {
            (thumbnail.image_key, thumbnail.condition): thumbnail
            for thumbnail in series.thumbnails.get(AuditStep.PATCH, [])
        }
        for series in all_series
    ]
    stored_conditions = dict.fromkeys(condition for _, condition in thumbnails_by_series[0])
    selected_conditions = []
    for view, count in (("shuffle", 2), ("rotate", 2), ("infill", 1)):
        conditions = [
            condition
            for condition in stored_conditions
            if condition.startswith(f"patch/{view}/") and f"{condition}/top1" in all_series[0].metrics
        ]
        selected_conditions += (conditions[::2] if len(conditions) > 2 else conditions)[:count]
    if not selected_conditions:
        return []
    return [
        [
            ViewExample(
                _format_view_title(condition),
                [
                    (series, thumbnails[image_key, condition])
                    for series, thumbnails in zip(all_series, thumbnails_by_series, strict=True)
                ],
            )
            for condition in ("clean", *selected_conditions)
        ]
        for image_key in dict.fromkeys(image_key for image_key, _ in thumbnails_by_series[0])
        # The examples of two audits differ if they left out different images.
        if all((image_key, "clean") in thumbnails for thumbnails in thumbnails_by_series)
    ]


def select_confident_errors(series: Series) -> dict[str, list[Thumbnail]]:
    """Return the most confident errors of `series` on the clean set and on each shift set, by condition."""
    steps = [step for step in series.thumbnails if step == AuditStep.CLEAN or step.startswith(SHIFT_STEP_PREFIX)]
    galleries = {}
    for step in steps[:_MAX_ERROR_GALLERIES]:
        thumbnails = sorted(series.thumbnails[step], key=lambda thumbnail: -thumbnail.confidence)
        row_count = 2 if step == AuditStep.CLEAN else 1
        galleries[thumbnails[0].condition] = thumbnails[: row_count * _THUMBNAILS_PER_ROW]
    return galleries


def select_attention_examples(series: Series) -> list[Thumbnail]:
    """Return one row of the attention probe's thumbnails."""
    return _interleave_conditions(series.thumbnails.get(AuditStep.ATTENTION, []))[:_THUMBNAILS_PER_ROW]


def select_disagreements(correct_series: Series, incorrect_series: Series) -> list[tuple[Thumbnail, Thumbnail]]:
    """Return both thumbnails of images that only `correct_series` classifies correctly (Qin et al., figure 4).

    The most confident errors of `incorrect_series` come first.
    """
    correct_thumbnails = {
        (thumbnail.condition, thumbnail.image_key): thumbnail
        for thumbnail in correct_series.thumbnails.get(AuditStep.ATTENTION, [])
        if thumbnail.is_correct
    }
    errors = [
        thumbnail
        for thumbnail in incorrect_series.thumbnails.get(AuditStep.ATTENTION, [])
        if not thumbnail.is_correct and (thumbnail.condition, thumbnail.image_key) in correct_thumbnails
    ]
    errors = _interleave_conditions(sorted(errors, key=lambda thumbnail: -thumbnail.confidence))
    return [(correct_thumbnails[error.condition, error.image_key], error) for error in errors[:_THUMBNAILS_PER_ROW]]


def _interleave_conditions(thumbnails: list[Thumbnail]) -> list[Thumbnail]:
    """Reorder `thumbnails` round-robin by condition, keeping their order within each."""
    counts: Counter[str] = Counter()
    ranks = []
    for thumbnail in thumbnails:
        counts[thumbnail.condition] += 1
        ranks.append(counts[thumbnail.condition])
    return [thumbnails[index] for index in np.argsort(ranks, kind="stable")]


def _format_view_title(condition: str) -> str:
    if condition == "clean":
        return "original"
    _, view, parameter = condition.split("/")
    return f"infill {float(parameter):.0%}" if view == "infill" else f"{view} {parameter} px"
