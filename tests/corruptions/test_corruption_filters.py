import math

import numpy as np
import pytest
from corruption_samples import (
    create_random_images,
    parametrize_filter_sizes,
    parametrize_pillow_sizes,
    stack_pil_images,
    to_pil_image,
)
from PIL import Image
from scipy import ndimage

from vitproof.corruptions import filters


@parametrize_filter_sizes
@pytest.mark.parametrize(
    ("padding_mode", "scipy_mode"), [("edge", "nearest"), ("symmetric", "reflect"), ("reflect", "mirror")]
)
@pytest.mark.parametrize("sigma", [0.05, 0.7, 20])
def test_gaussian_filter_matches_scipy(size, sigma, padding_mode, scipy_mode):
    images = create_random_images(2, *size).float()
    expected = ndimage.gaussian_filter(images.numpy(), sigma, mode=scipy_mode, truncate=3, axes=(2, 3))
    np.testing.assert_allclose(filters.apply_gaussian_filter(images, sigma, 3, padding_mode), expected, atol=1e-3)


@parametrize_filter_sizes
def test_motion_filter_matches_weighted_sum_of_shifts(size):
    images, degrees = create_random_images(3, *size).float(), np.array([-44.0, 12.0, -100.0])
    weights = np.exp(-(np.arange(21) ** 2) / (2 * 8**2))
    outputs = filters.apply_motion_filter(images, 10, 8, degrees)
    for actual, image, angle in zip(outputs, images.numpy(), np.radians(degrees), strict=True):
        shifts = [(0, -round(i * math.sin(angle)), -round(i * math.cos(angle))) for i in range(21)]
        shifted_images = [ndimage.shift(image, shift, order=0, mode="nearest") for shift in shifts]
        np.testing.assert_allclose(actual, np.average(shifted_images, axis=0, weights=weights), atol=1e-3)


@parametrize_pillow_sizes
@pytest.mark.parametrize("scale", [0.95, 0.9, 0.85, 0.75, 0.65, 0.6, 0.5, 0.4, 0.3, 0.25])
def test_box_resampling_matches_pillow(size, scale):
    images = create_random_images(1, *size)
    # Transpose, because Pillow resizes the width first and vitproof the height, and both round after each axis.
    downsampled = to_pil_image(images[0].mT).resize([int(length * scale) for length in size], Image.Resampling.BOX)
    expected = stack_pil_images([downsampled.resize(size, Image.Resampling.BOX)]).mT
    errors = filters.downsample_and_upsample(images, scale).int() - expected
    assert errors.abs().max() <= 1
    assert abs(errors.float().mean()) < 0.1
