import math

import cv2
import numpy as np
import pytest
from corruption_samples import CPU, assert_close_after_truncation, create_random_images, parametrize_filter_sizes
from scipy import ndimage

from vitproof.corruptions import corrupt
from vitproof.corruptions.blur import _resolve_copy_sources
from vitproof.corruptions.rng import BatchRng


@parametrize_filter_sizes
def test_defocus_blur_matches_opencv_convolution(size):
    images = create_random_images(1, *size)
    disk = np.hypot(*np.mgrid[-10:11, -10:11]) <= 10
    kernel = cv2.GaussianBlur(disk / disk.sum(), (5, 5), 0.5)
    expected = [cv2.filter2D(channel, -1, kernel) for channel in images[0].double().numpy()]
    assert_close_after_truncation(corrupt(images, "defocus_blur", 5)[0], expected)


@parametrize_filter_sizes
def test_zoom_blur_matches_scipy(size):
    height, width = size
    images = create_random_images(1, height, width)
    layers = [images.double().numpy()]
    for factor in np.linspace(1, 1.3, 11):
        crop_height, crop_width = math.ceil(height / factor), math.ceil(width / factor)
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
        crop = layers[0][..., top : top + crop_height, left : left + crop_width]
        zoomed = ndimage.zoom(crop, (1, 1, factor, factor), order=1, mode="nearest")
        top, left = (np.array(zoomed.shape[2:]) - size) // 2
        layers.append(zoomed[..., top : top + height, left : left + width])
    assert_close_after_truncation(corrupt(images, "zoom_blur", 5), np.mean(layers, axis=0))


@pytest.mark.parametrize("max_offset", [1, 2, 4])
def test_glass_blur_sources_match_sequential_loop(max_offset):
    height, width = 40, 31
    rng = BatchRng([1, 2], CPU)
    offsets = rng.sample_integers(-max_offset, max_offset, 2, height - 2 * max_offset, width - 2 * max_offset)
    assert offsets.unique().tolist() == list(range(-max_offset, max_offset))
    expected = np.arange(2 * height * width).reshape(2, height, width)
    for image, image_offsets in zip(expected, offsets.numpy(), strict=True):
        for row in range(height - max_offset, max_offset, -1):
            for column in range(width - max_offset, max_offset, -1):
                row_offset, column_offset = image_offsets[:, row - max_offset - 1, column - max_offset - 1]
                image[row, column] = image[row + row_offset, column + column_offset]
    np.testing.assert_array_equal(_resolve_copy_sources(*offsets.unbind(1), max_offset), expected.ravel())
