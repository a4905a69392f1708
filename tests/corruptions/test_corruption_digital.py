import io

import cv2
import numpy as np
import pytest
import torch
from corruption_samples import (
    CPU,
    assert_close_after_truncation,
    create_random_images,
    parametrize_pillow_sizes,
    stack_pil_images,
    to_pil_image,
)
from PIL import Image
from scipy import ndimage

from vitproof.corruptions import corrupt
from vitproof.corruptions.rng import BatchRng
from vitproof.seeding import derive_seed


def test_elastic_transform_matches_opencv_and_scipy():
    height, width = 30, 36
    images = create_random_images(1, height, width)
    rng = BatchRng([derive_seed(9, "elastic_transform", 5)], CPU)
    control_points = np.float32([[28, 25], [28, 5], [8, 5]])
    displaced_points = np.float32(control_points + rng.sample_host_uniform(-0.03 * 32, 0.03 * 32, 3, 2)[0])
    inverse_affine = cv2.getAffineTransform(displaced_points, control_points)
    y, x = np.mgrid[:height, :width]
    source_x, source_y = np.tensordot(inverse_affine, [x, y, np.ones_like(x)], 1)
    noise = rng.sample_uniform(2, height, width)[0].numpy()
    dx, dy = 0.1 * 32 * ndimage.gaussian_filter(noise, 0.03 * 32, truncate=3, axes=(1, 2))
    output = corrupt(images, "elastic_transform", 5, [9], "cifar")[0]
    for actual, channel in zip(output, images[0].double().numpy(), strict=True):
        warped = ndimage.map_coordinates(channel, [source_y, source_x], order=1, mode="mirror")
        expected = ndimage.map_coordinates(warped, [y + dy, x + dx], order=1, mode="reflect")
        assert_close_after_truncation(actual, expected)


@parametrize_pillow_sizes
@pytest.mark.parametrize(("profile", "severity", "quality"), [("imagenet", 5, 7), ("cifar", 1, 80)])
def test_jpeg_compression_matches_pillow(size, profile, severity, quality):
    images, buffer = create_random_images(1, *size), io.BytesIO()
    to_pil_image(images[0]).save(buffer, "JPEG", quality=quality)
    expected = stack_pil_images([Image.open(buffer)])
    assert torch.equal(corrupt(images, "jpeg_compression", severity, profile=profile), expected)
