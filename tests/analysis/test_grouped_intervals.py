"""Intervals whose sampling unit is the group of related images."""

import json

import numpy as np
import pytest
from audit_samples import IMAGE_COUNT, IMAGE_INDICES, create_keys, create_outcomes
from grouped_samples import GROUP_SIZES, GroupSimulation
from scipy import stats

from vitproof.analysis import statistics
from vitproof.analysis.metrics import score_outcomes
from vitproof.artifacts.scored_images import ScoredImages
from vitproof.corruptions import MAIN, SEVERITIES

PREFIXES = ("clean", "shift/c", "cue_conflict")


def create_all_outcomes(indices=IMAGE_INDICES):
    """Return outcomes for every kind of metric, in which blocks of 5 images agree."""
    rng = np.random.default_rng(0)
    difficulties = rng.random(IMAGE_COUNT // 5).repeat(5)
    conditions = ["clean", "patch/shuffle/8", "corruption/fog/1", "corruption/fog/2", "redundancy/head_distance/1"]
    conditions += [f"shift/c/{name}/{severity}" for name in MAIN for severity in SEVERITIES]
    correct_by_condition = {condition: difficulties < rng.uniform(0.4, 0.7) for condition in conditions}
    is_shape = IMAGE_INDICES // 5 % 2 == 0
    correct_by_condition |= {"cue_conflict/shape": is_shape, "cue_conflict/texture": ~is_shape}
    return {
        condition: create_outcomes(condition, correct, indices) for condition, correct in correct_by_condition.items()
    }


def estimate_metrics(outcomes, indices=None, group_ids=None):
    scored_images = None
    if indices is not None:
        scored_images = dict.fromkeys(PREFIXES, ScoredImages(create_keys(indices), create_keys(group_ids)))
    return {name: score.estimate for name, score in score_outcomes(outcomes, ["shift/c"], scored_images).items()}


def test_singleton_groups_score_exactly_the_selected_rows():
    indices = np.random.default_rng(0).permutation(IMAGE_COUNT)[:45]
    actual = estimate_metrics(create_all_outcomes(), indices, indices[::-1])
    assert actual == estimate_metrics(create_all_outcomes(np.sort(indices)))


def test_groups_widen_every_interval_and_keep_values_and_image_counts():
    outcomes = create_all_outcomes()
    ungrouped, grouped = estimate_metrics(outcomes), estimate_metrics(outcomes, IMAGE_INDICES, IMAGE_INDICES // 5)
    assert {"shift/c/mce", "shift/c/relative_mce", "shape_bias", "redundancy/head_distance/mean"} < grouped.keys()
    for name, before in ungrouped.items():
        after = grouped[name]
        assert (after["value"], after["n"]) == (pytest.approx(before["value"]), before["n"]), name
        assert after["high"] - after["low"] > 1.4 * (before["high"] - before["low"]), name


def test_weight_measures_are_kept_and_sets_without_scored_images_are_dropped():
    conditions = ("clean", "shift/night", "redundancy/effective_rank/1")
    outcomes = {condition: create_outcomes(condition, True) for condition in conditions}
    metrics = estimate_metrics(outcomes, [0], [0])
    assert metrics["redundancy/effective_rank/1"]["value"] == pytest.approx(0.295)
    assert not any(name.startswith("shift/") for name in metrics)


def test_single_group_gives_uninformative_finite_intervals():
    metrics = estimate_metrics(create_all_outcomes(), IMAGE_INDICES, np.zeros(IMAGE_COUNT))
    json.dumps(metrics, allow_nan=False)
    for name, estimate in metrics.items():
        assert estimate["low"] <= 0 and estimate["high"] >= 1, name
    score = statistics.estimate_proportion(np.ones(9), group_ids=np.zeros(9))
    assert statistics.estimate_difference([score] * 2, [score] * 2) == {"value": 0, "low": -1, "high": 1, "n": 9}


def test_mean_over_equal_groups_matches_t_interval_of_group_means():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(12, 1)) + rng.normal(size=(12, 15))
    estimate = statistics.estimate_mean(values.ravel(), group_ids=np.arange(12).repeat(15)).estimate
    expected = stats.ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    assert (estimate["low"], estimate["high"]) == pytest.approx(expected)


def test_few_errors_do_not_make_frames_count_as_independent():
    group_ids = np.arange(20).repeat(15)
    lower_bounds = [
        statistics.estimate_proportion(np.arange(300) >= error_count, group_ids=group_ids).estimate["low"]
        for error_count in (0, 1)
    ]
    assert lower_bounds[0] == pytest.approx(20 / (20 + stats.t.ppf(0.975, 19) ** 2))
    assert lower_bounds[1] < 0.9


@pytest.mark.parametrize(
    ("quantity", "design", "accuracy"),
    [
        *(("accuracy", "12 tracks", accuracy) for accuracy in (0.5, 0.8, 0.97)),
        *(("accuracy", design, 0.9) for design in ("20 tracks", "200 groups", "unequal")),
        ("pooled_accuracy", "12 tracks", 0.9),
        ("balanced_accuracy", "12 tracks", 0.8),
        ("balanced_accuracy", "one large", 0.8),
        ("shape_bias", "20 tracks", 0.5),
        ("confidence", "20 tracks", 0.9),
        ("calibration_error", "12 tracks", 0.9),
        ("mce", "20 tracks", 0.8),
        ("weighted_sum", "unequal", 0.8),
        ("seed_mean", "20 tracks", 0.8),
        ("difference", "20 tracks", 0.5),
        ("seed_difference", "200 groups", 0.9),
        ("error_ratio", "20 tracks", 0.9),
    ],
)
def test_interval_covers_true_value_with_correlated_groups(quantity, design, accuracy):
    simulation_count = 200 if quantity == "calibration_error" else 600
    assert 0.92 <= GroupSimulation(GROUP_SIZES[design]).measure_coverage(quantity, accuracy, simulation_count) <= 0.98


def test_accuracy_interval_covers_true_value_with_one_large_group():
    simulation = GroupSimulation(GROUP_SIZES["one large"], correlation=0.9)
    assert 0.92 <= simulation.measure_coverage("accuracy", 0.9, 1000) <= 0.99
