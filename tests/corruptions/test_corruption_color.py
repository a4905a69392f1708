import colorsys

import numpy as np
import pytest
import torch
from corruption_samples import assert_close_after_truncation, create_random_images

from vitproof.corruptions import corrupt


@pytest.mark.parametrize(
    ("name", "severity", "transform_hsv"),
    [
        ("brightness", 3, lambda h, s, v: (h, s, min(1, v + 0.3))),
        ("saturate", 1, lambda h, s, v: (h, 0.3 * s, v)),
        ("saturate", 4, lambda h, s, v: (h, min(1, 5 * s + 0.1), v)),
    ],
)
def test_hsv_corruptions_match_colorsys(name, severity, transform_hsv):
    images = create_random_images(1, 1, 500)
    images[..., :4] = torch.tensor([0, 1, 128, 255])
    rgb_values = images[0, :, 0].T.numpy() / 255
    expected = [colorsys.hsv_to_rgb(*transform_hsv(*colorsys.rgb_to_hsv(*rgb))) for rgb in rgb_values]
    assert_close_after_truncation(corrupt(images, name, severity)[0, :, 0].T, 255 * np.array(expected))
