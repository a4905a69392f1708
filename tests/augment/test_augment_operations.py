import math

import pytest
import torch
from augment_samples import create_skewed_images
from PIL import ImageOps
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from vitproof.augment import operations


def apply_pillow_reference(function, images):
    return torch.stack([TF.pil_to_tensor(function(TF.to_pil_image(image))) for image in images])


@pytest.mark.parametrize("slope", [-0.2871, 0, 0.0913])
@pytest.mark.parametrize(("shear", "axis"), [(operations.shear_x, 0), (operations.shear_y, 1)])
def test_shear_matches_torchvision(shear, axis, slope):
    images, angles = create_skewed_images(), [0.0, 0.0]
    angles[axis] = math.degrees(math.atan(slope))
    expected = TF.affine(images, 0, [0, 0], 1, angles, InterpolationMode.NEAREST, center=[0, 0])
    assert torch.equal(shear(images, slope), expected)


@pytest.mark.parametrize("offset", [-11, 0, 5])
def test_translate_matches_torchvision(offset):
    images = create_skewed_images()
    expected_x, expected_y = (TF.affine(images, 0, offsets, 1, [0, 0]) for offsets in ([offset, 0], [0, offset]))
    assert torch.equal(operations.translate_x(images, offset), expected_x)
    assert torch.equal(operations.translate_y(images, offset), expected_y)


@pytest.mark.parametrize("degrees", [-29, 0, 9])
def test_rotate_matches_torchvision(degrees):
    images = create_skewed_images()
    expected = TF.rotate(images, degrees, InterpolationMode.NEAREST)
    assert torch.equal(operations.rotate(images, degrees), expected)


def test_posterize_and_solarize_match_torchvision_on_every_value():
    images = torch.arange(256).byte().view(1, 1, 16, 16).repeat(1, 3, 1, 1)
    for bits in range(9):
        assert torch.equal(operations.posterize(images, bits), TF.posterize(images, bits))
    for threshold in range(256):
        assert torch.equal(operations.solarize(images, threshold), TF.solarize(images, threshold))


def test_autocontrast_is_exact_for_every_value_range():
    value_ranges = torch.arange(1, 256).view(-1, 1, 1, 1)
    values = torch.arange(256).expand(255, 3, 1, 256).minimum(value_ranges)
    actual = operations.autocontrast((values + 255 - value_ranges).byte())
    assert torch.equal(actual, (values * 255 // value_ranges).byte())


def test_autocontrast_matches_pillow_within_one_level():
    images = create_skewed_images()
    expected = apply_pillow_reference(ImageOps.autocontrast, images)
    assert (operations.autocontrast(images).int() - expected).abs().max() <= 1


@pytest.mark.parametrize("size", [(37, 52), (16, 17), (5, 5)])
def test_equalize_matches_pillow(size):
    images = create_skewed_images(4, *size)
    assert torch.equal(operations.equalize(images), apply_pillow_reference(ImageOps.equalize, images))


@pytest.mark.parametrize("operation", [operations.autocontrast, operations.equalize])
@pytest.mark.parametrize("value", [0, 77, 255])
def test_histogram_operations_preserve_constant_channel(operation, value):
    images = create_skewed_images()
    images[:, 1] = value
    actual = operation(images)
    assert (actual[:, 1] == value).all()
    assert torch.equal(actual[:, 0], operation(create_skewed_images())[:, 0])
