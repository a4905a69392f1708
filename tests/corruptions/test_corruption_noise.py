import numpy as np
import pytest
from corruption_samples import create_constant_images
from scipy import stats

from vitproof.corruptions import corrupt


@pytest.mark.parametrize(("name", "sigma"), [("gaussian_noise", 0.08 * 255), ("speckle_noise", 0.15 * 120)])
def test_gaussian_and_speckle_noise_are_normally_distributed(name, sigma):
    values = corrupt(create_constant_images(120), name, 1).flatten().numpy()
    empirical_cdf = np.bincount(values, minlength=256).cumsum() / len(values)
    np.testing.assert_allclose(empirical_cdf, stats.norm.cdf(np.arange(256) + 1, 120, sigma), atol=0.01)


@pytest.mark.parametrize("input_value", [0, 30, 255])
def test_shot_noise_is_poisson_distributed(input_value):
    values = corrupt(create_constant_images(input_value), "shot_noise", 3).flatten().numpy()
    empirical_cdf = [(values <= count * 255 // 12).mean() for count in range(12)]
    np.testing.assert_allclose(empirical_cdf, stats.poisson.cdf(range(12), input_value / 255 * 12), atol=0.01)


def test_impulse_noise_produces_0_and_255_with_equal_probability():
    values, counts = corrupt(create_constant_images(90), "impulse_noise", 5).unique(return_counts=True)
    assert values.tolist() == [0, 90, 255]
    np.testing.assert_allclose(counts / counts.sum(), [0.135, 0.73, 0.135], atol=0.01)
