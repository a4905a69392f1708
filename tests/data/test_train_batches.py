import random

import numpy as np
import pytest
import torch
from data_samples import scan_source
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from vitproof.config.fields import create_legacy_config
from vitproof.config.image_size import ImageSize
from vitproof.config.schema import AugmentConfig
from vitproof.data.loading import TrainBatchDataset, sample_relative_box
from vitproof.data.sampler import StepBatchSampler
from vitproof.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(ImageSize(32, 32), (0.5,) * 3, (0.5,) * 3, "bicubic", crop_pct=1.0, crop_mode="squash")
WIDE_GRAY_PREPROCESSING = Preprocessing(ImageSize(16, 64), (0.5,), (0.5,), "bicubic", crop_pct=1.0, crop_mode="squash")


def load_training_views(image, path, augment_config, whole_image=True, preprocessing=PREPROCESSING):
    """Save `image` to `path`, and return its training views (40, C, H, W)."""
    path.parent.mkdir()
    image.save(path)
    labels = np.zeros(1, np.int64)
    sampler = StepBatchSampler(labels, 1, 1, 0, None)
    images = scan_source(path.parents[1])
    dataset = TrainBatchDataset(images, labels, sampler, np.arange(1), preprocessing, augment_config, whole_image)
    return torch.cat([dataset[step][0] for step in range(40)])


def create_image_with_red_corner(size):
    image = Image.new("RGB", size)
    image.paste("red", (0, 0, size[0] // 10, size[1] // 10))
    return image


@pytest.mark.parametrize("size", [(40, 40), (1800, 300), (300, 1800), (600, 20)], ids=str)
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_default_views_differ_and_keep_corner_unflipped(tmp_path, size, suffix):
    views = load_training_views(create_image_with_red_corner(size), tmp_path / f"a/0.{suffix}", AugmentConfig())
    assert views[:, 0, 0, 0].min() > 150
    assert views[:, 0, :, 16:].max() < 50
    assert len(views.unique(dim=0)) > 10


def test_legacy_views_omit_ends_of_elongated_image(tmp_path):
    image, config = create_image_with_red_corner((600, 100)), create_legacy_config(AugmentConfig)
    views = load_training_views(image, tmp_path / "a/0.png", config, whole_image=False)
    assert (views.amax((1, 2, 3)) == 0).float().mean() > 0.5


@pytest.mark.parametrize("preprocessing", [PREPROCESSING, WIDE_GRAY_PREPROCESSING])
def test_view_without_padding_equals_prediction_input(tmp_path, preprocessing):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 600, 3), np.uint8))
    views = load_training_views(
        image, tmp_path / "a/0.png", AugmentConfig(min_fill_area=1), preprocessing=preprocessing
    )
    assert (views == pil_to_tensor(preprocessing.resize_and_crop(image))).all()


@pytest.mark.parametrize("min_area", [0.08, 0.5, 1])
def test_relative_box_covers_min_area_at_aspect_ratio_of_image(min_area):
    rng = random.Random(0)
    boxes = np.array([sample_relative_box(600, 100, min_area, rng) for _ in range(500)]) / (600, 100, 600, 100)
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    assert 0 <= boxes.min() <= boxes.max() <= 1
    assert (widths * heights).min() == pytest.approx(min_area, abs=0.02)
    assert np.abs(np.log(widths / heights)).max() <= np.log(4 / 3) + 1e-9


def test_crops_for_rectangular_input_distort_by_at_most_four_thirds(tmp_path):
    # Diagonal ramp: the ratio of a view's horizontal and vertical gradients is the distortion of its aspect ratio.
    image = Image.fromarray(np.add.outer(np.arange(128), np.arange(128)).astype(np.uint8))
    config = AugmentConfig(min_crop_area=0.3, min_fill_area=1)
    views = load_training_views(image, tmp_path / "a/0.png", config, False, WIDE_GRAY_PREPROCESSING).float()
    assert views.shape == (40, 1, 16, 64)
    distortions = views.diff(dim=3).mean((1, 2, 3)) / views.diff(dim=2).mean((1, 2, 3))
    assert distortions.log().abs().max() < np.log(4 / 3) + 0.05
