import math
from typing import get_args

import numpy as np
import pytest
import torch
from augment_samples import create_generator, create_uniform_images
from scipy import ndimage

from vitproof.augment import distortions
from vitproof.config.schema import Primitive

PRIMITIVE_KINDS = get_args(Primitive)


def apply_primitive(kind, images, strength=1.0):
    strengths = torch.full((len(images), 1, 1, 1), strength)
    return distortions.PRIMITIVE_FUNCTIONS[kind](images.clone(), strengths, create_generator())


@pytest.mark.parametrize("kind", PRIMITIVE_KINDS)
def test_zero_strength_is_identity(kind):
    images = create_uniform_images() / 255
    torch.testing.assert_close(apply_primitive(kind, images, strength=0.0), images, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", PRIMITIVE_KINDS)
def test_images_are_transformed_independently(kind):
    images = create_uniform_images(1).expand(4, -1, -1, -1) / 255
    outputs = apply_primitive(kind, images)
    assert len(outputs.unique(dim=0)) == 4
    torch.testing.assert_close(apply_primitive(kind, torch.cat([images[:1], 1 - images[1:]]))[0], outputs[0])


@pytest.mark.parametrize("kind", PRIMITIVE_KINDS)
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 3, 50), (1, 3, 64, 64)])
@pytest.mark.parametrize("value", [0, 255])
def test_output_is_finite_for_constant_and_small_images(kind, shape, value):
    assert apply_primitive(kind, torch.full(shape, value / 255), strength=4.0).isfinite().all()


@pytest.mark.parametrize("in_channels", [1, 3])
def test_grouped_convolution_matches_scipy_per_image(in_channels):
    images, kernels = create_uniform_images(2) / 255, torch.randn(2, 3, in_channels, 3, 3)
    outputs = distortions._convolve_per_image(images, kernels, create_generator())
    for image, image_kernels, actual in zip(images, kernels, outputs, strict=True):
        for channel_index in range(3):
            input_channels = image if in_channels == 3 else image[channel_index : channel_index + 1]
            expected = sum(
                ndimage.correlate(channel, kernel, mode="nearest")
                for channel, kernel in zip(input_channels, image_kernels[channel_index], strict=True)
            )
            np.testing.assert_allclose(actual[channel_index], expected, atol=1e-5)


def test_ripple_matches_sum_of_plane_waves():
    generator = create_generator()
    relative_frequencies, directions, phases = torch.rand(3, 3, 3, generator=generator)
    frequencies = 10 * 0.25 ** torch.rand((), generator=generator) * relative_frequencies
    y, x = torch.meshgrid(torch.linspace(0, 1, 20), torch.linspace(0, 1, 28), indexing="ij")
    projections = y[..., None, None] * (math.pi * directions).sin() + x[..., None, None] * (math.pi * directions).cos()
    expected = 0.12 * (2 * math.pi * (frequencies * projections + phases)).sin().sum(-1).permute(2, 0, 1)
    torch.testing.assert_close(apply_primitive("ripple", torch.zeros(1, 3, 20, 28))[0], expected, atol=1e-4, rtol=0)


def test_warp_preserves_border_pixels():
    images = create_uniform_images() / 255
    actual = apply_primitive("warp", images)
    torch.testing.assert_close(actual[..., [0, -1]], images[..., [0, -1]], atol=1e-3, rtol=0)
    torch.testing.assert_close(actual[..., [0, -1], :], images[..., [0, -1], :], atol=1e-3, rtol=0)


def test_curve_is_pointwise():
    images = create_uniform_images() / 255
    torch.testing.assert_close(apply_primitive("curve", images.flip(2, 3)), apply_primitive("curve", images).flip(2, 3))


def test_outline_equals_background_except_at_edges():
    images = torch.zeros(8, 3, 24, 24)
    images[..., 12:] = 1
    actual = apply_primitive("outline", images)
    backgrounds = actual[..., :1].round()
    assert set(backgrounds.unique().tolist()) == {0, 1}
    is_edge_column = (actual - backgrounds).abs().amax((0, 1, 2)) > 0.01
    assert is_edge_column.nonzero().flatten().tolist() == [11, 12]


def test_overlay_weight_is_at_most_half():
    images = torch.stack([torch.ones(3, 4, 4), torch.zeros(3, 4, 4)])
    assert distortions.overlay_images(images, torch.full((2, 1, 1, 1), 4.0), None)[0].min() >= 0.5


@pytest.mark.parametrize("width", [27, 28])
def test_overlay_blends_half_of_noise_with_amplitude_spectrum_of_image(width):
    images = create_uniform_images(width=width) / 255
    noise = 2 * apply_primitive("overlay", images, strength=4.0) - images
    torch.testing.assert_close(torch.fft.fft2(noise).abs(), torch.fft.fft2(images).abs(), atol=1e-3, rtol=0)
    assert (noise - images).abs().mean() > 0.1


@pytest.mark.parametrize("kind", ["warp", "filter", "smooth", "outline", "overlay"])
def test_grayscale_output_equals_each_channel_of_gray_rgb_output(kind):
    images = create_uniform_images()[:, :1] / 255
    expected = apply_primitive(kind, images.repeat(1, 3, 1, 1))
    torch.testing.assert_close(apply_primitive(kind, images).expand_as(expected), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["curve", "ripple", "remix"])
def test_color_primitive_changes_grayscale_image_in_proportion_to_strength(kind):
    images = create_uniform_images()[:, :1] / 255
    weak_change, strong_change = (apply_primitive(kind, images, strength) - images for strength in (0.25, 0.5))
    assert weak_change.shape == images.shape
    assert weak_change.abs().mean() > 0.005
    torch.testing.assert_close(strong_change, 2 * weak_change, atol=1e-4, rtol=0)
