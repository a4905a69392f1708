"""Simulated scores on correlated groups. Run this file to print the coverage of every interval in every design."""

import numpy as np
from scipy.special import ndtr, ndtri

from vitproof.analysis import statistics
from vitproof.analysis.comparison import _estimate_error_ratio

GROUP_SIZES = {
    "12 tracks": [15] * 12,
    "20 tracks": list(range(6, 26)),
    "200 groups": [5] * 200,
    "unequal": np.ceil(np.exp(np.linspace(0, 2.2, 50) ** 2)).astype(int).tolist(),
    "one large": [30] + [1] * 170,
}


class GroupSimulation:
    """A probit model in which the latent values of two images of a group have `correlation`.

    Each `simulate_*` method returns an estimate and its true value.
    """

    def __init__(self, group_sizes, correlation=0.8):
        self.group_ids = np.repeat(np.arange(len(group_sizes)), group_sizes)
        self.group_count, self.correlation, self.rng = len(group_sizes), correlation, np.random.default_rng(0)

    def measure_coverage(self, quantity, accuracy, simulation_count):
        results = [getattr(self, f"simulate_{quantity}")(accuracy) for _ in range(simulation_count)]
        return np.mean([estimate["low"] <= expected <= estimate["high"] for estimate, expected in results])

    def sample_latent_values(self):
        group_effects, noise = self.rng.normal(size=self.group_count), self.rng.normal(size=len(self.group_ids))
        return self.correlation**0.5 * group_effects[self.group_ids] + (1 - self.correlation) ** 0.5 * noise

    def score_model(self, difficulties, accuracy, trial_count=1):
        """Score a model whose own errors, beyond the shared `difficulties`, are correlated within groups too."""
        latent_values = 0.8 * difficulties + 0.6 * self.sample_latent_values()
        if trial_count == 1:
            return statistics.estimate_proportion(latent_values < ndtri(accuracy), group_ids=self.group_ids)
        successes = self.rng.binomial(trial_count, ndtr((ndtri(accuracy) - 0.8 * latent_values) / 0.6))
        trials = np.full(len(successes), trial_count)
        return statistics.estimate_proportion(successes, trials, group_ids=self.group_ids)

    def simulate_accuracy(self, accuracy):
        return self.score_model(self.sample_latent_values(), accuracy).estimate, accuracy

    def simulate_pooled_accuracy(self, accuracy):
        return self.score_model(self.sample_latent_values(), accuracy, 19).estimate, accuracy

    def simulate_balanced_accuracy(self, accuracy):
        correct, labels = self.sample_latent_values() < ndtri(accuracy), self.group_ids % 20
        return statistics.estimate_balanced_accuracy(correct, labels, group_ids=self.group_ids).estimate, accuracy

    def simulate_shape_bias(self, accuracy):
        trials = self.sample_latent_values() < 0.5
        trials[0] |= not trials.any()
        successes = trials & (self.sample_latent_values() < ndtri(accuracy))
        return statistics.estimate_proportion(successes, trials, group_ids=self.group_ids).estimate, accuracy

    def sample_confidences(self, mean):
        """Sample confidences between 0.2 and 1."""
        return 0.2 + 0.8 * ndtr(ndtri((mean - 0.2) / 0.8) * 1.5**0.5 + 0.5**0.5 * self.sample_latent_values())

    def simulate_confidence(self, accuracy):
        score = statistics.estimate_mean(self.sample_confidences(accuracy), is_fraction=True, group_ids=self.group_ids)
        return score.estimate, accuracy

    def simulate_calibration_error(self, accuracy):
        confidences = self.sample_confidences(accuracy)
        correct = ndtr(self.sample_latent_values()) < 0.85 * confidences
        score = statistics.estimate_calibration_error(correct, confidences, group_ids=self.group_ids)
        return score.estimate, 0.15 * accuracy

    def simulate_mce(self, accuracy):
        errors = (1 - self.score_model(self.sample_latent_values(), accuracy - 0.2, 75).values) / 0.8
        return statistics.estimate_mean(errors, group_ids=self.group_ids).estimate, (1.2 - accuracy) / 0.8

    def simulate_weighted_sum(self, accuracy):
        independent_score = statistics.estimate_proportion(self.rng.random(100) < 0.7)
        terms = [(0.5, self.score_model(self.sample_latent_values(), accuracy)), (0.5, independent_score)]
        return statistics.estimate_weighted_sum(terms, is_fraction=True).estimate, (accuracy + 0.7) / 2

    def score_seeds(self, difficulties, accuracy):
        offsets = self.rng.normal(0, 0.1, 3)
        return [self.score_model(difficulties, ndtr(ndtri(accuracy) * 1.01**0.5 + offset)) for offset in offsets]

    def simulate_seed_mean(self, accuracy):
        return statistics.aggregate_seeds(self.score_seeds(self.sample_latent_values(), accuracy)), accuracy

    def simulate_difference(self, accuracy):
        difficulties = self.sample_latent_values()
        baseline, candidate = ([self.score_model(difficulties, value)] for value in (accuracy - 0.07, accuracy))
        return statistics.estimate_difference(baseline, candidate), 0.07

    def simulate_seed_difference(self, accuracy):
        difficulties = self.sample_latent_values()
        baseline, candidate = (self.score_seeds(difficulties, value) for value in (accuracy - 0.07, accuracy))
        return statistics.estimate_difference(baseline, candidate), 0.07

    def simulate_error_ratio(self, accuracy):
        difficulties = self.sample_latent_values()
        baseline, candidate = ([self.score_model(difficulties, accuracy - loss, 15)] for loss in (0.2, 0.15))
        return _estimate_error_ratio(baseline, candidate), (1.15 - accuracy) / (1.2 - accuracy)


QUANTITIES = [name.removeprefix("simulate_") for name in vars(GroupSimulation) if name.startswith("simulate_")]

if __name__ == "__main__":
    print(f"{'accuracy 0.5, 0.8, 0.9, 0.97':30}", *(f"{name:22}" for name in GROUP_SIZES))
    for quantity in QUANTITIES:
        simulation_count = 200 if quantity == "calibration_error" else 1000
        cells = [
            " ".join(
                f"{100 * GroupSimulation(sizes).measure_coverage(quantity, accuracy, simulation_count):.1f}"
                for accuracy in (0.5, 0.8, 0.9, 0.97)
            )
            for sizes in GROUP_SIZES.values()
        ]
        print(f"{quantity:30}", *(f"{cell:22}" for cell in cells), flush=True)
