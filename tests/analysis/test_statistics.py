"""Confidence intervals: agreement with SciPy, and coverage in simulations with a known true value."""

import numpy as np
import pytest
from scipy import stats

from vitproof.analysis import statistics


def measure_coverage(simulate_estimate, true_value, simulation_count=1500):
    """Return the fraction of the intervals from `simulate_estimate(rng)` that contain `true_value`."""
    rng = np.random.default_rng(0)
    estimates = [simulate_estimate(rng) for _ in range(simulation_count)]
    return np.mean([estimate["low"] <= true_value <= estimate["high"] for estimate in estimates])


def simulate_accuracy_score(rng, difficulties, true_accuracy, trials_per_image=1):
    """Simulate a probit model in which the standard normal `difficulties` (N,) correlate all trials of an image."""
    image_count = len(difficulties)
    latent_values = 0.8 * difficulties[:, None] + 0.6 * rng.normal(size=(image_count, trials_per_image))
    successes = (latent_values < stats.norm.ppf(true_accuracy)).sum(axis=1)
    return statistics.estimate_proportion(successes, np.full(image_count, trials_per_image))


def get_interval(estimate):
    return estimate["low"], estimate["high"]


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 10), (7, 10), (10, 10), (654, 800), (1, 1)])
def test_proportion_interval_matches_wilson_interval(success_count, trial_count):
    actual = get_interval(statistics.estimate_proportion(np.arange(trial_count) < success_count).estimate)
    expected = stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    assert actual == pytest.approx(expected)


def test_mean_interval_matches_one_sample_t_interval():
    values = np.random.default_rng(0).random(12)
    actual = get_interval(statistics.estimate_mean(values).estimate)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert actual == pytest.approx(expected)


def test_difference_interval_matches_paired_t_interval():
    baseline_values, candidate_values = np.random.default_rng(0).random((2, 12))
    baseline, candidate = statistics.estimate_mean(baseline_values), statistics.estimate_mean(candidate_values)
    actual = get_interval(statistics.estimate_difference([baseline], [candidate]))
    expected = stats.ttest_rel(candidate_values, baseline_values).confidence_interval()
    assert actual == pytest.approx(expected)


def test_difference_interval_of_constant_scores_over_seeds_matches_welch_interval():
    baseline_values, candidate_values = [0.3, 0.35, 0.41], [0.42, 0.4, 0.47, 0.6]
    baseline = [statistics.create_constant_score(value) for value in baseline_values]
    candidate = [statistics.create_constant_score(value) for value in candidate_values]
    actual = get_interval(statistics.estimate_difference(baseline, candidate))
    expected = stats.ttest_ind(candidate_values, baseline_values, equal_var=False).confidence_interval()
    assert actual == pytest.approx(expected)


def test_balanced_accuracy_and_calibration_error_match_their_definitions():
    rng = np.random.default_rng(0)
    confidences, labels = rng.uniform(0.2, 1, 300), rng.choice([2, 5, 9], 300, p=[0.8, 0.15, 0.05])
    correct = rng.random(300) < confidences**2
    bin_masks = [(confidences > index / 15) & (confidences <= (index + 1) / 15) for index in range(15)]
    calibration_error = sum(
        mask.mean() * abs(correct[mask].mean() - confidences[mask].mean()) for mask in bin_masks if mask.any()
    )
    mean_recall = np.mean([correct[labels == label].mean() for label in (2, 5, 9)])
    for actual, expected in (
        (statistics.estimate_calibration_error(correct, confidences), calibration_error),
        (statistics.estimate_balanced_accuracy(correct, labels), mean_recall),
    ):
        assert actual.estimate["value"] == pytest.approx(expected) == actual.values.mean()


@pytest.mark.parametrize(
    ("image_count", "true_accuracy", "trials_per_image"), [(200, 0.8, 1), (800, 0.97, 1), (60, 0.5, 1), (200, 0.55, 19)]
)
def test_accuracy_interval_has_nominal_coverage(image_count, true_accuracy, trials_per_image):
    def simulate_estimate(rng):
        return simulate_accuracy_score(rng, rng.normal(size=image_count), true_accuracy, trials_per_image).estimate

    assert 0.93 <= measure_coverage(simulate_estimate, true_accuracy) <= 0.97


def test_mean_confidence_interval_has_nominal_coverage():
    def simulate_estimate(rng):
        return statistics.estimate_mean(rng.beta(4, 1, 200), is_fraction=True).estimate

    assert 0.93 <= measure_coverage(simulate_estimate, true_value=0.8) <= 0.97


@pytest.mark.parametrize("class_sizes", [[300, 60, 30, 15], [40] * 10, [1] * 150 + [3] * 50])
def test_balanced_accuracy_interval_has_nominal_coverage(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    true_recalls = np.linspace(0.9, 0.6, len(class_sizes))

    def simulate_estimate(rng):
        return statistics.estimate_balanced_accuracy(rng.random(len(labels)) < true_recalls[labels], labels).estimate

    assert 0.93 <= measure_coverage(simulate_estimate, true_recalls.mean()) <= 0.97


@pytest.mark.parametrize(("image_count", "overconfidence"), [(300, 0.03), (800, 0.1), (300, 0.2)])
def test_calibration_error_interval_has_nominal_coverage(image_count, overconfidence):
    def simulate_estimate(rng):
        confidences = rng.beta(4, 1, image_count)
        correct = rng.random(image_count) < confidences * (1 - overconfidence)
        return statistics.estimate_calibration_error(correct, confidences).estimate

    assert 0.93 <= measure_coverage(simulate_estimate, 0.8 * overconfidence, simulation_count=800) <= 0.97


@pytest.mark.parametrize(
    ("image_count", "baseline_accuracy", "candidate_accuracy", "trials_per_image"),
    [(200, 0.8, 0.8, 1), (334, 0.94, 0.96, 1), (800, 0.4, 0.5, 1), (200, 0.5, 0.55, 19)],
)
def test_paired_difference_interval_has_nominal_coverage(
    image_count, baseline_accuracy, candidate_accuracy, trials_per_image
):
    def simulate_estimate(rng):
        difficulties = rng.normal(size=image_count)
        baseline = simulate_accuracy_score(rng, difficulties, baseline_accuracy, trials_per_image)
        candidate = simulate_accuracy_score(rng, difficulties, candidate_accuracy, trials_per_image)
        return statistics.estimate_difference([baseline], [candidate])

    assert 0.93 <= measure_coverage(simulate_estimate, candidate_accuracy - baseline_accuracy) <= 0.97


@pytest.mark.parametrize(("seed_count", "seed_std"), [(3, 0.04), (3, 0.01), (5, 0.04), (8, 0.02)])
def test_difference_interval_over_seeds_has_nominal_coverage(seed_count, seed_std):
    def simulate_estimate(rng):
        difficulties = rng.normal(size=500)
        baseline, candidate = (
            [simulate_accuracy_score(rng, difficulties, rng.normal(mean_accuracy, seed_std)) for _ in range(seed_count)]
            for mean_accuracy in (0.4, 0.43)
        )
        return statistics.estimate_difference(baseline, candidate)

    assert 0.93 <= measure_coverage(simulate_estimate, true_value=0.03) <= 0.97


def test_difference_interval_of_mean_over_datasets_has_nominal_coverage():
    def simulate_mean_score(rng, datasets, accuracy_gain):
        terms = [
            (0.5, simulate_accuracy_score(rng, difficulties, true_accuracy + accuracy_gain, trials_per_image))
            for difficulties, true_accuracy, trials_per_image in datasets
        ]
        return statistics.estimate_weighted_sum(terms, is_fraction=True)

    def simulate_estimate(rng):
        datasets = [(rng.normal(size=100), 0.3, 1), (rng.normal(size=400), 0.7, 19)]
        baseline = simulate_mean_score(rng, datasets, accuracy_gain=0)
        candidate = simulate_mean_score(rng, datasets, accuracy_gain=0.04)
        return statistics.estimate_difference([baseline], [candidate])

    assert 0.93 <= measure_coverage(simulate_estimate, true_value=0.04) <= 0.97
