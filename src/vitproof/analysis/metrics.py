"""Computation of named scores from per-image outcomes."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa

from vitproof.analysis import statistics
from vitproof.analysis.image_selection import WEIGHT_MEASURES, get_group_ids, select_scored_rows
from vitproof.analysis.statistics import Score
from vitproof.artifacts.outcomes import Column, get_column
from vitproof.artifacts.scored_images import ScoredImages
from vitproof.corruptions import GROUPS, MAIN, NAMES, SEVERITIES

ROBUSTNESS_METRIC = "robustness/top1"
RELATIVE_ERROR_METRIC = "corruption/main/relative_error"
MAIN_CORRUPTION_METRIC = "corruption/main/top1"

# mCE divides each error by AlexNet's (Hendrycks and Dietterich, 2019).
ALEXNET_CLEAN_ERROR = 0.4348
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}

type _NamedScores = Iterator[tuple[str, Score]]
type _CorruptionTables = dict[tuple[str, int], pa.Table]
"""Outcome tables by (corruption, severity)."""


def score_outcomes(
    outcomes: Mapping[str, pa.Table],
    mce_prefixes: Collection[str] = (),
    scored_images: Mapping[str, ScoredImages] | None = None,
) -> dict[str, Score]:
    """Return every metric that `outcomes`, by condition, support. mCE is computed for the sets in `mce_prefixes`.

    Only the rows of `scored_images` count, and their groups are the sampling units. If it is None, every row counts
    and every image is its own group.
    """
    outcomes = select_scored_rows(outcomes, scored_images)
    scores: dict[str, Score] = {}
    corruption_tables: dict[str, _CorruptionTables] = defaultdict(dict)
    for condition, table in outcomes.items():
        match condition.split("/"):
            case ["clean"] | ["shift", _]:
                scores |= _score_dataset(condition, table)
            case ["clean", "unmasked"] | ["shift", _, "unmasked"]:
                scores[f"{condition}/top1"] = _estimate_accuracy(table)
            case ["patch", _, _]:
                scores[f"{condition}/top1"] = _estimate_accuracy(table)
                scores[f"{condition}/confidence"] = _estimate_confidence(table)
            case ["corruption", corruption, severity] | ["shift", _, corruption, severity]:
                corruption_tables[condition.rsplit("/", 2)[0]][corruption, int(severity)] = table
    for prefix, tables in corruption_tables.items():
        scores |= _score_corruptions(prefix, tables)
        if prefix in mce_prefixes:
            scores |= _score_mce(prefix, tables, scores["clean/top1"])
    if "cue_conflict/shape" in outcomes:
        scores |= _score_shape_bias(outcomes["cue_conflict/shape"], outcomes["cue_conflict/texture"])
    return scores | dict(_score_redundancy(outcomes))


def find_corruption_metric(metric_names: Collection[str]) -> str | None:
    """Return the name in `metric_names` of the accuracy over all generated corruptions that were scored, if any."""
    candidates = ("corruption/mean/top1", MAIN_CORRUPTION_METRIC, "corruption/group/extra/top1")
    return next((name for name in candidates if name in metric_names), None)


def find_shift_metrics(metric_names: Collection[str]) -> list[str]:
    """Return the accuracies under shift in `metric_names`: that of each shift set, and that over the corruptions."""
    corruption_metric = find_corruption_metric(metric_names)
    return [
        name
        for name in metric_names
        if name == corruption_metric or (name.startswith("shift/") and name.split("/")[2:] == ["top1"])
    ]


def _estimate_accuracy(table: pa.Table) -> Score:
    return statistics.estimate_proportion(get_column(table, Column.CORRECT), group_ids=get_group_ids(table))


def _estimate_confidence(table: pa.Table) -> Score:
    confidences = get_column(table, Column.CONFIDENCE)
    return statistics.estimate_mean(confidences, is_fraction=True, group_ids=get_group_ids(table))


def _index_images(tables: Collection[pa.Table]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the sorted keys of the images in `tables`, the image index of each row, and the group id of each image."""
    row_keys = np.concatenate([get_column(table, Column.IMAGE_KEY) for table in tables])
    image_keys, image_indices = np.unique(row_keys, return_inverse=True)
    if (row_group_ids := get_group_ids(*tables)) is None:
        return image_keys, image_indices, None
    group_ids = np.empty(len(image_keys), row_group_ids.dtype)
    group_ids[image_indices] = row_group_ids
    return image_keys, image_indices, group_ids


def _estimate_pooled_accuracy(tables: Collection[pa.Table]) -> Score:
    """Estimate the accuracy over `tables`, which hold several conditions of the same images."""
    _, image_indices, group_ids = _index_images(tables)
    correct = np.concatenate([get_column(table, Column.CORRECT) for table in tables])
    successes, trials = np.bincount(image_indices, correct), np.bincount(image_indices)
    return statistics.estimate_proportion(successes, trials, group_ids=group_ids)


def _score_dataset(prefix: str, table: pa.Table) -> _NamedScores:
    correct, in_top5, labels, confidences = (
        get_column(table, column) for column in (Column.CORRECT, Column.IN_TOP5, Column.LABEL, Column.CONFIDENCE)
    )
    group_ids = get_group_ids(table)
    yield f"{prefix}/top1", _estimate_accuracy(table)
    yield f"{prefix}/top5", statistics.estimate_proportion(in_top5, group_ids=group_ids)
    yield f"{prefix}/balanced_accuracy", statistics.estimate_balanced_accuracy(correct, labels, group_ids=group_ids)
    yield f"{prefix}/ece", statistics.estimate_calibration_error(correct, confidences, group_ids=group_ids)
    yield f"{prefix}/confidence", _estimate_confidence(table)


def _score_corruptions(prefix: str, tables: _CorruptionTables) -> _NamedScores:
    scored_corruptions = {corruption for corruption, _ in tables}
    if prefix != "corruption":
        yield f"{prefix}/top1", _estimate_pooled_accuracy(tables.values())
    elif scored_corruptions.issuperset(NAMES):
        yield "corruption/mean/top1", _estimate_pooled_accuracy(tables.values())
    subsets = {"main": MAIN} | {f"group/{group}": corruptions for group, corruptions in GROUPS.items()}
    for subset_name, corruptions in (subsets | {corruption: (corruption,) for corruption in NAMES}).items():
        if scored_corruptions.issuperset(corruptions):
            subset_tables = [table for (corruption, _), table in tables.items() if corruption in corruptions]
            yield f"{prefix}/{subset_name}/top1", _estimate_pooled_accuracy(subset_tables)
    for severity in sorted({severity for _, severity in tables}):
        severity_tables = [table for (_, table_severity), table in tables.items() if table_severity == severity]
        yield f"{prefix}/severity/{severity}/top1", _estimate_pooled_accuracy(severity_tables)
    for (corruption, severity), table in tables.items():
        yield f"{prefix}/{corruption}/{severity}/top1", _estimate_accuracy(table)


def _score_mce(prefix: str, tables: _CorruptionTables, clean_accuracy: Score) -> _NamedScores:
    required_keys = [(corruption, severity) for corruption in MAIN for severity in SEVERITIES]
    if not tables.keys() >= set(required_keys):
        return
    image_keys, _, group_ids = _index_images([tables[key] for key in required_keys])

    def estimate_normalized_error(divisors: Mapping[str, float]) -> Score:
        values = np.zeros(len(image_keys))
        for corruption, severity in required_keys:
            table = tables[corruption, severity]
            errors = ~get_column(table, Column.CORRECT) * len(image_keys) / len(table)
            image_indices = np.searchsorted(image_keys, get_column(table, Column.IMAGE_KEY))
            values[image_indices] += errors / divisors[corruption] / len(required_keys)
        return statistics.estimate_mean(values, group_ids=group_ids)

    yield f"{prefix}/mce", estimate_normalized_error(ALEXNET_ERRORS)
    error_increases = {corruption: error - ALEXNET_CLEAN_ERROR for corruption, error in ALEXNET_ERRORS.items()}
    clean_error = dataclasses.replace(clean_accuracy, values=1 - clean_accuracy.values)
    clean_weight = -float(np.mean([1 / increase for increase in error_increases.values()]))
    terms = [(1.0, estimate_normalized_error(error_increases)), (clean_weight, clean_error)]
    yield f"{prefix}/relative_mce", statistics.estimate_weighted_sum(terms, is_fraction=False)


def _score_shape_bias(shape_table: pa.Table, texture_table: pa.Table) -> _NamedScores:
    matches_shape, matches_texture = (get_column(table, Column.CORRECT) for table in (shape_table, texture_table))
    yield "cue_conflict/shape/top1", _estimate_accuracy(shape_table)
    yield "cue_conflict/texture/top1", _estimate_accuracy(texture_table)
    categories = np.array(shape_table[Column.LABEL].to_pylist())
    row_masks = {"shape_bias": np.ones(len(shape_table), bool)}
    row_masks |= {f"shape_bias/{category}": categories == category for category in np.unique(categories)}
    for name, row_mask in row_masks.items():
        if (matches_either := (matches_shape | matches_texture)[row_mask]).any():
            group_ids = get_group_ids(shape_table.filter(row_mask))
            yield name, statistics.estimate_proportion(matches_shape[row_mask], matches_either, group_ids=group_ids)


def _score_redundancy(outcomes: Mapping[str, pa.Table]) -> _NamedScores:
    layer_values_by_measure = defaultdict(list)
    group_ids = None
    for condition, table in outcomes.items():
        if condition.startswith("redundancy/"):
            measure, values = condition.split("/")[1], get_column(table, Column.VALUE)
            if measure in WEIGHT_MEASURES:
                yield condition, statistics.create_constant_score(float(values.mean()))
            else:
                group_ids = get_group_ids(table)  # Every layer has the same images.
                yield condition, statistics.estimate_mean(values, group_ids=group_ids)
                layer_values_by_measure[measure].append(values)
    for measure, layer_values in layer_values_by_measure.items():
        yield f"redundancy/{measure}/mean", statistics.estimate_mean(np.mean(layer_values, axis=0), group_ids=group_ids)
