"""The contract of `corrupt`, which all 19 corruptions satisfy."""

import numpy as np
import pytest
import torch
from corruption_samples import create_random_images, parametrize_filter_sizes
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from vitproof.corruptions import EXTRA, GROUPS, MAIN, NAMES, PROFILE_SIZE, SEVERITIES, corrupt
from vitproof.errors import InputError
from vitproof.seeding import derive_seed

DETERMINISTIC_NAMES = {
    *("defocus_blur", "zoom_blur", "gaussian_blur"),
    *("brightness", "contrast", "saturate", "pixelate", "jpeg_compression"),
}


def assert_images_close(actual, expected):
    # Rounding error can move a value across a threshold, so up to 1% of the values may differ by more than one level.
    assert ((actual.int() - expected.int()).abs() > 1).float().mean() < 0.01


def test_groups_partition_names():
    assert (len(MAIN), len(EXTRA)) == (15, 4)
    assert NAMES == MAIN + EXTRA == sum(GROUPS.values(), ())


@pytest.mark.parametrize("name", NAMES)
def test_corrupt_preserves_shape_and_does_not_mutate_input(name):
    for shape in [(0, 8, 8), (1, 1, 1), (2, 1, 9), (2, 7, 2), (1, 3, 3), (1, 37, 70), (1, 5, 530)]:
        images = create_random_images(*shape)
        for profile in PROFILE_SIZE:
            for severity in SEVERITIES:
                actual = corrupt(images, name, severity, profile=profile)
                assert (actual.shape, actual.dtype) == (images.shape, torch.uint8)
        assert torch.equal(images, create_random_images(*shape))


@pytest.mark.parametrize("profile", PROFILE_SIZE)
@pytest.mark.parametrize("name", NAMES)
def test_output_is_independent_of_batch_and_memory_format(name, profile):
    images, seeds = create_random_images(4, 33, 45), [7, -1, 2**70, 0]
    expected = corrupt(images, name, 3, seeds, profile)
    for indices in ([2], [3, 0], [1, 1, 2]):
        batch = images[indices].contiguous(memory_format=torch.channels_last)
        actual = corrupt(batch, name, 3, [seeds[index] for index in indices], profile)
        assert torch.equal(actual, expected[indices])


@pytest.mark.parametrize("name", NAMES)
def test_seed_affects_only_stochastic_corruptions(name):
    first_output, second_output = corrupt(create_random_images(1, 48, 48).expand(2, -1, -1, -1), name, 3)
    assert torch.equal(first_output, second_output) == (name in DETERMINISTIC_NAMES)


def test_scalar_array_and_tensor_seeds_are_equivalent():
    images, seeds = create_random_images(2, 8, 8), [derive_seed(5, 0), derive_seed(5, 1)]
    expected = corrupt(images, "shot_noise", 1, seeds)
    for seed in (5, np.int64(5), np.array(seeds), torch.tensor(seeds)):
        assert torch.equal(corrupt(images, "shot_noise", np.int64(1), seed), expected)


def test_corrupt_preserves_global_rng_state():
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1:3]
    for name in NAMES:
        corrupt(create_random_images(1, 16, 16), name, 2)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)


@pytest.mark.parametrize("name", NAMES)
def test_output_is_independent_of_autocast(name):
    images = create_random_images(1, 24, 24)
    with torch.autocast("cpu", torch.bfloat16):
        actual = corrupt(images, name, 4)
    assert torch.equal(actual, corrupt(images, name, 4))


@parametrize_filter_sizes
@pytest.mark.parametrize("name", ["gaussian_blur", "motion_blur", "zoom_blur", "glass_blur", "elastic_transform"])
def test_blurs_and_warps_preserve_constant_images(size, name):
    images = torch.tensor([1, 200, 255], dtype=torch.uint8)[None, :, None, None].expand(1, 3, *size)
    for severity in SEVERITIES:
        assert torch.equal(corrupt(images, name, severity), images)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"name": "gausian_noise"}, "Closest: gaussian_noise"),
        ({"name": None}, "Unknown corruption"),
        ({"severity": 0}, "1 to 5"),
        ({"severity": 6}, "1 to 5"),
        ({"severity": 2.0}, "1 to 5"),
        ({"profile": "cifar10"}, "imagenet or cifar"),
        ({"images": torch.zeros(2, 3, 8, 8)}, "float32"),
        ({"images": create_random_images(1, 8, 8)[0]}, r"\(3, 8, 8\)"),
        ({"images": create_random_images(2, 8, 8).permute(0, 2, 3, 1)}, r"\(2, 8, 8, 3\)"),
        ({"images": create_random_images(2, 0, 8)}, r"\(2, 3, 0, 8\)"),
        ({"images": np.zeros((2, 3, 8, 8), np.uint8)}, "ndarray"),
        ({"seed": [1]}, "1 seeds for 2 images"),
        ({"seed": 0.5}, "seed must be"),
        ({"frost_photos": []}, "empty"),
        ({"frost_photos": [torch.zeros(3, 8, 8)]}, "frost_photos must be"),
        ({"name": "jpeg_compression", "images": create_random_images(1, 1, 66_000)}, "65500 pixels"),
    ],
)
def test_invalid_argument_raises_input_error(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        corrupt(**{"images": create_random_images(2, 8, 8), "name": "frost", "severity": 1} | overrides)


@pytest.mark.parametrize("name", NAMES)
def test_chunked_output_matches_per_image_output(name, monkeypatch):
    images = create_random_images(5, 40, 52)
    per_image_outputs = [corrupt(images, name, severity) for severity in SEVERITIES]
    monkeypatch.setattr("vitproof.corruptions._compute_chunk_size", lambda images: 3)
    for severity, expected in zip(SEVERITIES, per_image_outputs, strict=True):
        assert_images_close(corrupt(images, name, severity), expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "jpeg_compression"])
def test_corrupt_makes_no_device_to_host_transfer(name):
    assert corrupt(create_random_images(2, 20, 24).to("meta"), name, 5).is_meta


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="requires an accelerator")
def test_accelerator_output_matches_cpu():
    images = create_random_images(3, 64, 80)
    device_images = images.to(torch.accelerator.current_accelerator())
    for name in NAMES:
        for severity in SEVERITIES:
            actual = corrupt(device_images, name, severity)
            assert actual.device == device_images.device
            assert_images_close(actual.cpu(), corrupt(images, name, severity))


@pytest.mark.parametrize("name", NAMES)
def test_grayscale_output_equals_rgb_output_converted_by_pillow(name):
    images = create_random_images(1, 24, 70)[:, :1]
    expected = pil_to_tensor(to_pil_image(corrupt(images.repeat(1, 3, 1, 1), name, 3)[0]).convert("L"))
    assert torch.equal(corrupt(images, name, 3)[0], expected)
