"""95% confidence intervals. Every metric is a mean of one value per image, so the same formulas apply to all.

The optional (N,) `group_ids` of an estimator make the group of related images the sampling unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from vitproof.analysis.design_effect import DesignEffect, ImageGroups, find_image_groups
from vitproof.artifacts.audit import Estimate

_CRITICAL_Z = 1.959963984540054
"""The 97.5% quantile of the standard normal distribution."""
_CALIBRATION_BIN_COUNT = 15


class _Stratum(NamedTuple):
    """The `groups` of one dataset within a score's values, and its resolution as a fraction of the score's."""

    groups: ImageGroups
    relative_resolution: float = 1.0


class _GroupDesign(NamedTuple):
    """The consecutive `strata` of a score's values, and the effective sample size if a group's images all agree."""

    strata: tuple[_Stratum, ...]
    effective_group_count: float


@dataclass(frozen=True, eq=False)
class Score:
    """A metric, with the per-image values from which paired differences are computed.

    Attributes:
        estimate: The value and its interval.
        values: One value per image, ordered by image key. Their mean and variance are those of the estimate.
        resolution: The change in an image's value when one prediction changes; 0 for a continuous metric.
        is_fraction: Whether the metric is bounded by 0 and 1.
        design: The groups of `values`, or None if every image is its own group.
    """

    estimate: Estimate
    values: np.ndarray
    resolution: float = 0.0
    is_fraction: bool = True
    design: _GroupDesign | None = None


class _VarianceComponent(NamedTuple):
    variance: float
    variance_of_variance: float


def estimate_proportion(
    successes: np.ndarray, trials: np.ndarray | None = None, *, group_ids: np.ndarray | None = None
) -> Score:
    """Estimate sum(`successes`) / sum(`trials`) from (N,) counts per image. By default, each image is one trial.

    The trials of one image are not independent, so the image, or its group, is the sampling unit.
    """
    trials = np.ones(len(successes)) if trials is None else trials
    proportion = successes.sum() / trials.sum()
    values = proportion + (successes - proportion * trials) / trials.mean()
    image_count, resolution = int((trials > 0).sum()), 1 / trials.mean()
    if groups := find_image_groups(group_ids):
        design, effect = _create_design(groups, trials), groups.estimate_design_effect(values, resolution)
        component = _create_component(effect.variance, effect.degrees_of_freedom)
        estimate = _compute_grouped_wilson_interval(proportion, [component], image_count, design, resolution)
        return Score(estimate, values, resolution, design=design)
    return Score(_compute_wilson_interval(proportion, values.var() / len(values), image_count), values, resolution)


def estimate_mean(values: np.ndarray, is_fraction: bool = False, *, group_ids: np.ndarray | None = None) -> Score:
    """Estimate the mean of the (N,) `values`. With `is_fraction`, the interval lies within [0, 1]."""
    values = values.astype(np.float64)
    bounds = (0, 1) if is_fraction else None
    design = _create_design(groups) if (groups := find_image_groups(group_ids)) else None
    components = _estimate_sampling_variance(values, design)
    if design and is_fraction:
        estimate = _compute_grouped_wilson_interval(values.mean(), components, len(values), design, resolution=0)
    else:
        estimate = _compute_t_interval(values.mean(), components, len(values), bounds, design)
    return Score(estimate, values, is_fraction=is_fraction, design=design)


def create_constant_score(value: float) -> Score:
    """Return the score of a `value` that does not depend on the images, so its interval has zero width."""
    return Score(Estimate(value=value, low=value, high=value, n=1), np.array([value]), is_fraction=False)


def estimate_balanced_accuracy(
    correct: np.ndarray, labels: np.ndarray, *, group_ids: np.ndarray | None = None
) -> Score:
    """Estimate the mean recall over the classes in `labels` (N,), from the boolean `correct` (N,)."""
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(class_indices, correct) / class_sizes
    value, class_count = recalls.mean(), len(class_sizes)
    weights = len(labels) / (class_count * class_sizes[class_indices])
    values = value + weights * (correct - value)
    if not (groups := find_image_groups(group_ids)):
        variance = (_estimate_class_variances(recalls, class_sizes) / class_sizes).sum() / class_count**2
        return Score(_compute_wilson_interval(value, variance, len(labels)), values, float(weights.mean()))

    # A class may have a single group, so all classes share one correlation.
    effect = groups.estimate_design_effect(correct.astype(np.float64), resolution=1)
    cells, cell_sizes = np.unique(groups.indices * class_count + class_indices, return_counts=True)
    mean_group_sizes = np.bincount(cells % class_count, cell_sizes**2) / class_sizes
    effective_sizes = class_sizes / (1 + effect.correlation * (mean_group_sizes - 1))
    deviations = np.sqrt(_estimate_class_variances(recalls, effective_sizes))[class_indices] * weights / len(labels)
    variance = (1 - effect.correlation) * (deviations**2).sum()
    variance += effect.correlation * (np.bincount(groups.indices, deviations) ** 2).sum()
    design, component = _create_design(groups, weights), _create_component(variance, effect.degrees_of_freedom)
    estimate = _compute_grouped_wilson_interval(value, [component], len(labels), design, resolution=1)
    return Score(estimate, values, float(weights.mean()), design=design)


def estimate_calibration_error(
    correct: np.ndarray, confidences: np.ndarray, *, group_ids: np.ndarray | None = None
) -> Score:
    """Estimate the expected calibration error of `correct` (N,) over 15 equal bins of `confidences` (Guo et al., 2017).

    Sampling noise biases this sum of absolute gaps upwards, so an interval centered on it would be too high. The
    interval instead inverts a simulated test: it contains each true error under which the measured error is not
    significant, assuming that the true gaps of the bins are proportional to the measured ones.
    """
    image_count, confidences = len(correct), confidences.astype(np.float64)
    bins = np.clip(np.ceil(confidences * _CALIBRATION_BIN_COUNT).astype(int) - 1, 0, _CALIBRATION_BIN_COUNT - 1)
    residuals = correct - confidences
    gaps = np.bincount(bins, residuals) / image_count
    value = float(np.abs(gaps).sum())

    # One pseudo-image per bin, at the model's confidence, keeps the variance of a bin without errors above zero.
    bin_sizes = np.bincount(bins)
    squared_residuals = np.bincount(bins, residuals**2 + confidences * (1 - confidences) / bin_sizes[bins])
    covariance = (np.diag(squared_residuals / image_count) - np.outer(gaps, gaps)) / image_count
    values, design, variance_per_error = np.sign(gaps)[bins] * residuals, None, 0.0
    if groups := find_image_groups(group_ids):
        design = _create_design(groups)
        if _is_single_group(design):
            return Score(Estimate(value=value, low=0.0, high=1.0, n=image_count), values, design=design)
        effect = groups.estimate_design_effect(residuals, resolution=1)
        covariance = _inflate_bin_covariance(covariance, bins, groups, effect)
        variance_per_error = effect.factor / image_count
    rng = np.random.default_rng(0)
    noise = rng.multivariate_normal(np.zeros(len(gaps)), covariance, 1000, check_valid="ignore")
    true_errors = np.linspace(0, min(value + 4 * math.sqrt(covariance.trace()) + 4 * variance_per_error, 1), 100)
    # A gap that was measured near zero may be as large as its standard error.
    relative_gaps = np.sign(gaps) * np.sqrt(gaps**2 + covariance.diagonal())
    relative_gaps /= max(np.abs(relative_gaps).sum(), 1e-18)
    # A true error above the measured one implies unseen mistakes, whose variance matters when groups are few.
    unseen_deviations = np.sqrt(np.maximum(true_errors - value, 0) * variance_per_error)
    sampled_errors = true_errors[:, None] + unseen_deviations[:, None] * rng.normal(size=len(noise))
    simulated_errors = np.abs(sampled_errors[:, :, None] * relative_gaps + noise).sum(axis=2)
    # The interval must contain the measured error, so the lower tail of a small true error is below 2.5%. The upper
    # tail takes the remainder of the 5%.
    lower_tails = np.minimum((simulated_errors < true_errors[:, None]).mean(axis=1), 0.025)
    ranks = np.round(np.stack([lower_tails, 0.95 + lower_tails]) * (len(noise) - 1)).astype(int)
    quantiles = np.sort(simulated_errors)[np.arange(len(true_errors)), ranks]
    lower_quantiles, upper_quantiles = np.maximum.accumulate(quantiles, axis=1)
    low, high = np.interp(value, upper_quantiles, true_errors), np.interp(value, lower_quantiles, true_errors)
    estimate = Estimate(value=value, low=min(float(low), value), high=max(float(high), value), n=image_count)
    return Score(estimate, values, design=design)


def estimate_weighted_sum(terms: Sequence[tuple[float, Score]], is_fraction: bool) -> Score:
    """Estimate the sum of the (weight, score) `terms`, whose scores are on independent sets of images."""
    image_count = sum(len(score.values) for _, score in terms)
    value = sum(weight * score.values.mean() for weight, score in terms)
    scaled_terms = [(weight * image_count / len(score.values), score) for weight, score in terms]
    values = value + np.concatenate([scale * (score.values - score.values.mean()) for scale, score in scaled_terms])
    resolution = max(abs(scale) * score.resolution for scale, score in scaled_terms)
    if not any(score.design for _, score in terms):
        if is_fraction:
            return Score(_compute_wilson_interval(value, values.var() / image_count, image_count), values, resolution)
        return Score(estimate_mean(values).estimate, values, resolution, is_fraction=False)

    strata, inverse_group_count = [], 0.0
    for (weight, score), (scale, _) in zip(terms, scaled_terms, strict=True):
        term_design = score.design or _create_design(ImageGroups.from_ids(np.arange(len(score.values))))
        ratio = abs(scale) * score.resolution / resolution if resolution else 0.0
        strata += [_Stratum(groups, ratio * relative) for groups, relative in term_design.strata]
        inverse_group_count += weight**2 / term_design.effective_group_count
    design = _GroupDesign(tuple(strata), sum(abs(weight) for weight, _ in terms) ** 2 / inverse_group_count)
    components = _estimate_sampling_variance(values, design, resolution, adds_disagreement=False)
    if is_fraction:
        estimate = _compute_grouped_wilson_interval(value, components, image_count, design, resolution)
    else:
        estimate = _compute_t_interval(value, components, image_count, None, design)
    return Score(estimate, values, resolution, is_fraction, design)


def aggregate_seeds(scores: Sequence[Score]) -> Estimate:
    """Estimate the mean of `scores` from runs that differ by seed. The interval covers both images and seeds."""
    first_score = scores[0]
    if len(scores) == 1:
        return first_score.estimate
    values, design = np.stack([score.values for score in scores]), first_score.design
    resolution, image_count = first_score.resolution / len(scores), first_score.estimate["n"]
    components = [
        *_estimate_sampling_variance(values.mean(axis=0), design, resolution),
        _estimate_seed_variance(design, values),
    ]
    if design and first_score.is_fraction:
        # Over a few groups, an accuracy near 0 or 1 is too skewed for a symmetric interval.
        mean = float(np.clip(values.mean(), 0, 1))
        return _compute_grouped_wilson_interval(mean, components, image_count, design, first_score.resolution)
    return _compute_t_interval(
        values.mean(), components, image_count, (0, 1) if first_score.is_fraction else None, design
    )


def estimate_difference(baseline: Sequence[Score], candidate: Sequence[Score]) -> Estimate:
    """Estimate `candidate` minus `baseline`, paired by image. Each has one score per seed, on the same groups."""
    baseline_values, candidate_values = (
        np.stack([score.values for score in scores]) for scores in (baseline, candidate)
    )
    differences, design = candidate_values.mean(axis=0) - baseline_values.mean(axis=0), baseline[0].design
    seed_count = min(len(baseline), len(candidate))
    # The seeds of a recipe tend to fail on the same groups, so averaging them removes less of a group's disagreement.
    resolution = baseline[0].resolution / (math.sqrt(seed_count) if design else seed_count)
    components = [
        *_estimate_sampling_variance(differences, design, resolution),
        _estimate_seed_variance(design, baseline_values, candidate_values),
    ]
    bounds = (-1, 1) if baseline[0].is_fraction else None
    return _compute_t_interval(differences.mean(), components, baseline[0].estimate["n"], bounds, design)


def _create_design(groups: ImageGroups, weights: np.ndarray | None = None) -> _GroupDesign:
    return _GroupDesign((_Stratum(groups),), groups.count_effective_groups(weights))


def _is_single_group(design: _GroupDesign | None) -> bool:
    return design is not None and design.effective_group_count < 1 + 1e-9


def _create_component(variance: float, degrees_of_freedom: float) -> _VarianceComponent:
    return _VarianceComponent(variance, 2 * variance**2 / degrees_of_freedom)


def _estimate_class_variances(recalls: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """Estimate the variance of one image's outcome in each class, from its recall and effective size."""
    # A small class can have no errors by chance, so its variance includes one pseudo-image at the mean recall.
    smoothed_recalls = (recalls * class_sizes + recalls.mean()) / (class_sizes + 1)
    return smoothed_recalls * (1 - smoothed_recalls) / (1 - class_sizes / (class_sizes + 1) ** 2)


def _inflate_bin_covariance(
    covariance: np.ndarray, bins: np.ndarray, groups: ImageGroups, effect: DesignEffect
) -> np.ndarray:
    """Return the `covariance` of the gaps of the calibration bins, for images that are correlated within `groups`."""
    deviations = np.sqrt(np.maximum(covariance.diagonal(), 0)[bins] / np.bincount(bins)[bins])
    totals = groups.sum_by_category(bins, deviations)
    covariance = (1 - effect.correlation) * covariance + effect.correlation * totals.T @ totals
    # The simulated noise is normal, so it is scaled to the quantile of the t distribution.
    return covariance * (stdtrit(effect.degrees_of_freedom, 0.975) / _CRITICAL_Z) ** 2


def _estimate_sampling_variance(
    values: np.ndarray, design: _GroupDesign | None, resolution: float = 0.0, adds_disagreement: bool = True
) -> list[_VarianceComponent]:
    """Estimate the variance of the mean of `values`, with one component per stratum of `design`."""
    image_count = len(values)
    # One extra disagreement (Agresti and Min, 2005): models that agree on every sampled image may still differ.
    min_variance = (resolution / image_count) ** 2 if adds_disagreement else 0.0
    if design is None:
        if image_count == 1:
            return [_VarianceComponent(min_variance, 0.0)]
        variance = values.var(ddof=1) / image_count
        return [_VarianceComponent(variance + min_variance, 2 * variance**2 / (image_count - 1))]

    components, start = [], 0
    for groups, relative_resolution in design.strata:
        size = len(groups.indices)
        effect = groups.estimate_design_effect(values[start : start + size], resolution * relative_resolution)
        variance = effect.variance * (size / image_count) ** 2
        if image_variance := min_variance * relative_resolution**2:
            # The extra disagreement extends to the correlated images of a group, with a weight that falls as groups
            # are seen to disagree. A constant weight over-covers.
            disagreement_count = variance / (image_variance * effect.factor**2)
            variance += image_variance * (1 + 2 * (effect.factor**2 - 1) / (1 + disagreement_count))
        components.append(_create_component(variance, effect.degrees_of_freedom))
        start += size
    return components


def _estimate_seed_variance(design: _GroupDesign | None, *value_arrays: np.ndarray) -> _VarianceComponent:
    """Estimate the variance that seeds add to the means of (seeds, images) arrays, beyond their residual variance."""
    variance = variance_of_variance = 0.0
    for values in value_arrays:
        seed_count = len(values)
        if seed_count == 1:
            continue
        between_seeds = values.mean(axis=1).var(ddof=1) / seed_count
        residuals = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
        residual_variance = sum(
            component.variance for row in residuals for component in _estimate_sampling_variance(row, design)
        )
        excess = between_seeds - residual_variance / ((seed_count - 1) * seed_count)
        variance += excess
        # Satterthwaite's between_seeds**2 over-covers when the seed effect is small, and excess**2 under-covers when
        # it is large.
        variance_of_variance += 2 * between_seeds * max(excess, 0.0) / (seed_count - 1)
    return _VarianceComponent(max(variance, 0.0), variance_of_variance)


def _combine_components(components: list[_VarianceComponent]) -> tuple[float, float]:
    """Return the total variance, and the 97.5% quantile of t at Satterthwaite's degrees of freedom."""
    variance, variance_of_variance = (sum(terms) for terms in zip(*components, strict=True))
    quantile = stdtrit(max(2 * variance**2 / variance_of_variance, 1), 0.975) if variance_of_variance else _CRITICAL_Z
    return variance, quantile


def _compute_t_interval(
    value: float,
    components: list[_VarianceComponent],
    image_count: int,
    bounds: tuple[int, int] | None,
    design: _GroupDesign | None,
) -> Estimate:
    """Return a t interval around `value` with Satterthwaite's degrees of freedom, clipped to `bounds`."""
    variance, quantile = _combine_components(components)
    half_width = math.sqrt(variance) * quantile
    low, high = value - half_width, value + half_width
    if bounds:
        is_informative = image_count > 1 and not _is_single_group(design)
        low, high = (max(low, bounds[0]), min(high, bounds[1])) if is_informative else bounds
    return Estimate(value=float(value), low=float(low), high=float(high), n=image_count)


def _compute_wilson_interval(proportion: float, variance: float, image_count: int) -> Estimate:
    """Return Wilson's interval at the number of independent trials that would give `proportion` this `variance`."""
    has_variance = variance > 1e-18 and 0 < proportion < 1
    effective_trials = proportion * (1 - proportion) / variance if has_variance else image_count
    return _solve_wilson_bounds(proportion, _CRITICAL_Z**2 / effective_trials, image_count)


def _compute_grouped_wilson_interval(
    proportion: float,
    components: list[_VarianceComponent],
    image_count: int,
    design: _GroupDesign,
    resolution: float,
) -> Estimate:
    """Return Wilson's interval at the effective sample size, with the quantile of t instead of the normal one."""
    if _is_single_group(design):
        return Estimate(value=float(proportion), low=0.0, high=1.0, n=image_count)
    variance, quantile = _combine_components(components)
    if variance > 1e-18 and 1e-12 < proportion < 1 - 1e-12:
        # Wilson's interval allows for unseen groups that fail entirely only if an image's value is binary. Otherwise
        # a term is added that vanishes as errors accumulate. Its weights were chosen by simulation.
        binary_variance, group_count = proportion * (1 - proportion), design.effective_group_count
        if resolution < 1:
            weight = 0.1 if resolution else 0.02
            variance += weight * binary_variance / group_count / (1 + group_count * binary_variance) ** 2
        effective_trials = binary_variance / variance
    else:
        effective_trials = design.effective_group_count
        quantile = stdtrit(max(sum(len(groups.sizes) - 1 for groups, _ in design.strata), 1), 0.975)
    return _solve_wilson_bounds(proportion, quantile**2 / effective_trials, image_count)


def _solve_wilson_bounds(proportion: float, z_squared_over_n: float, image_count: int) -> Estimate:
    center = (proportion + z_squared_over_n / 2) / (1 + z_squared_over_n)
    half_width = math.sqrt(z_squared_over_n * proportion * (1 - proportion) + z_squared_over_n**2 / 4) / (
        1 + z_squared_over_n
    )
    low, high = max(min(center - half_width, proportion), 0), min(max(center + half_width, proportion), 1)
    return Estimate(value=float(proportion), low=float(low), high=float(high), n=image_count)
