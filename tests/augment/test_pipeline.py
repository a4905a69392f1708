import pytest
import torch
from augment_samples import create_generator, create_uniform_images
from torchvision.transforms.v2 import functional as TF

from vitproof import augment
from vitproof.augment.pipeline import AugmentationPipeline
from vitproof.config.image_size import ImageSize
from vitproof.config.recipes import resolve_recipe
from vitproof.preprocessing import Preprocessing

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PREPROCESSING = Preprocessing(ImageSize(24, 24), MEAN, STD, "bicubic", crop_pct=1.0, crop_mode="center")


@pytest.fixture
def images():
    return create_uniform_images(batch_size=8, height=24, width=24)


@pytest.fixture
def labels():
    return torch.arange(8)


def apply_pipeline(recipe_name, settings, images, labels):
    pipeline = AugmentationPipeline(resolve_recipe(recipe_name, settings), PREPROCESSING)
    return pipeline(images, labels, create_generator())


def normalize_with_torchvision(images):
    return TF.normalize(images / 255, MEAN, STD)


def test_plain_recipe_only_normalizes(images, labels):
    actual = apply_pipeline("plain", {}, images, labels)
    torch.testing.assert_close(actual, (normalize_with_torchvision(images), labels))


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        ("randaugment", {}),
        ("randaugment", {"operations": 3, "magnitude": 20}),
        ("augmix", {}),
        ("augmix", {"severity": 8}),
    ],
)
def test_policy_matches_public_function_followed_by_normalization(images, labels, policy, settings):
    actual = apply_pipeline(policy, {"augment": settings}, images, labels)
    expected_images = getattr(augment, policy)(images, generator=create_generator(), **settings)
    torch.testing.assert_close(actual, (normalize_with_torchvision(expected_images), labels))


@pytest.mark.parametrize(
    "settings", [{}, {"kinds": ["warp", "curve"], "share": 1.0, "repeat": 0.5, "depth": 1.5, "strength": 2.0}]
)
def test_robust_recipe_matches_primitives_followed_by_normalization(images, labels, settings):
    actual = apply_pipeline("robust", {"primitives": settings}, images, labels)
    expected_images, expected_labels = augment.primitives(images, labels, create_generator(), **settings)
    torch.testing.assert_close(actual, (normalize_with_torchvision(expected_images), expected_labels))


@pytest.mark.parametrize("recipe_name", ["plain", "randaugment", "augmix", "robust"])
def test_pipeline_does_not_modify_images_or_global_rng_state(images, labels, recipe_name):
    expected_images, expected_rng_state = images.clone(), torch.get_rng_state()
    apply_pipeline(recipe_name, {}, images, labels)
    assert torch.equal(images, expected_images)
    assert torch.equal(torch.get_rng_state(), expected_rng_state)


@pytest.mark.parametrize("size", [(16, 256), (256, 16)], ids=str)
def test_randaugment_keeps_as_much_of_elongated_image_as_of_square(size):
    def measure_min_visible_fraction(height, width):
        images = torch.full((200, 3, height, width), 100, dtype=torch.uint8)
        outputs, _ = apply_pipeline("randaugment", {"augment.operations": 1}, images, torch.zeros(200))
        return (outputs[:, 0] > -2).float().mean((1, 2)).min()

    assert measure_min_visible_fraction(*size) >= measure_min_visible_fraction(64, 64) - 0.02
