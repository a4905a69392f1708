"""Inputs and assertions for the corruption tests."""

import numpy as np
import pytest
import torch
from PIL import Image

CPU = torch.device("cpu")

# The last size is smaller than most of the kernels.
parametrize_filter_sizes = pytest.mark.parametrize("size", [(32, 32), (41, 23), (3, 5)])
parametrize_pillow_sizes = pytest.mark.parametrize("size", [(224, 224), (32, 32), (45, 70)])


def create_random_images(batch_size, height, width):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(0, 256, (batch_size, 3, height, width), dtype=torch.uint8, generator=generator)


def create_constant_images(value, size=128):
    return torch.full((1, 3, size, size), value, dtype=torch.uint8)


def to_pil_image(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def stack_pil_images(pil_images):
    return torch.from_numpy(np.stack([image.convert("RGB") for image in pil_images])).permute(0, 3, 1, 2)


def assert_close_after_truncation(actual, expected):
    """Assert that uint8 `actual` is floating-point `expected`, clipped and rounded down, within 0.01."""
    truncation_errors = np.clip(expected, 0, 255) - actual.numpy()
    assert truncation_errors.min() > -0.01
    assert truncation_errors.max() < 1.01
