import numpy as np
import pytest
import torch
from corruption_samples import CPU, create_constant_images

from vitproof.corruptions import corrupt
from vitproof.corruptions.frost import FROST_TEXTURE_PARAMETERS, render_frost_texture
from vitproof.corruptions.rng import BatchRng
from vitproof.corruptions.weather import _sample_plasma_fractal


def test_plasma_fractal_matches_sequential_diamond_square():
    size, decay = 16, 1.7
    noise = iter(BatchRng([3], CPU).sample_uniform(size * size)[0, 1:].tolist())
    height_map, amplitude = np.zeros((size, size)), 100
    for step in (8, 4, 2, 1):
        square = [(-step, -step), (-step, step), (step, -step), (step, step)]
        diamond = [(-step, 0), (step, 0), (0, -step), (0, step)]
        for top, left, neighbor_offsets in [(step, step, square), (0, step, diamond), (step, 0, diamond)]:
            for y in range(top, size, 2 * step):
                for x in range(left, size, 2 * step):
                    neighbors = [height_map[(y + dy) % size, (x + dx) % size] for dy, dx in neighbor_offsets]
                    height_map[y, x] = np.mean(neighbors) + amplitude**2 * next(noise)
        amplitude /= decay
    expected = (height_map - height_map.min()) / np.ptp(height_map)
    np.testing.assert_allclose(_sample_plasma_fractal(BatchRng([3], CPU), 13, decay)[0], expected, atol=1e-5)


def test_frost_texture_is_deterministic():
    parameters = FROST_TEXTURE_PARAMETERS[0]
    assert torch.equal(render_frost_texture.__wrapped__(parameters), render_frost_texture(parameters))


@pytest.mark.parametrize(("profile", "frost_weight"), [("imagenet", 0.4), ("cifar", 0.2)])
def test_frost_photos_of_any_size_replace_generated_textures(profile, frost_weight):
    frost_photos = [create_constant_images(100, size=300)[0], create_constant_images(200, size=1)[0]]
    images = torch.zeros(16, 3, 20, 30, dtype=torch.uint8)
    actual = corrupt(images, "frost", 1, profile=profile, frost_photos=frost_photos)
    assert actual.unique().tolist() == [100 * frost_weight, 200 * frost_weight]


@pytest.mark.parametrize(("profile", "expected_slope"), [("imagenet", 0.4), ("cifar", 0.2 * 5)])
def test_cifar_profile_downsamples_frost_photos_by_five(profile, expected_slope):
    ramp = torch.arange(256, dtype=torch.uint8).expand(3, 256, 256)
    row = corrupt(create_constant_images(0, size=21), "frost", 1, profile=profile, frost_photos=[ramp])[0, 0, 0]
    assert row[20] - row[0] == 20 * expected_slope
