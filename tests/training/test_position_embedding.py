"""The learning rate of an untrained position embedding."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import vitproof
from vitproof.models.backbones.structure import has_untrained_position_embedding


def create_vit(image_size=32):
    torch.manual_seed(0)
    return timm.create_model("vit_tiny_patch16_224", num_classes=2, img_size=image_size, depth=2)


@pytest.fixture(scope="module")
def mirrored_directory(tmp_path_factory):
    """Images whose bright half, which ends on a patch boundary, is on the side that their class names."""
    directory, rng = tmp_path_factory.mktemp("mirrored"), np.random.default_rng(0)
    for class_name, columns in (("left", slice(16)), ("right", slice(16, None))):
        (directory / class_name).mkdir()
        for index in range(20):
            pixels = rng.integers(0, 100, (32, 32, 3), np.uint8)
            pixels[:, columns] += 150
            Image.fromarray(pixels).save(directory / class_name / f"{index}.png")
    return directory


def test_short_run_learns_classes_that_differ_only_in_position(tmp_path, mirrored_directory):
    run = vitproof.train(mirrored_directory, tmp_path, model=create_vit(), recipe="plain", epochs=40, workers=0)
    assert run.summary["validation"]["loss"] < 0.1


@pytest.mark.parametrize(
    ("settings", "expected"), [({"lr": 1e-4}, 50), ({"lr": 0.01}, 20), ({"optimizer.name": "sgd"}, 1)]
)
def test_scale_follows_the_length_of_the_schedule(tmp_path, mirrored_directory, settings, expected):
    model = create_vit()
    run = vitproof.train(mirrored_directory, tmp_path, model=model, recipe="plain", epochs=2, workers=0, **settings)
    assert run.record.recipe.optimizer.position_lr_scale == expected


def test_only_small_white_noise_counts_as_untrained():
    model = create_vit(image_size=64)
    assert has_untrained_position_embedding(model)
    noise = model.pos_embed.detach().clone()
    smooth_embedding = 0.02 * torch.sin(torch.arange(17)[:, None] * torch.linspace(0, 0.5, 192))
    for embedding in (10 * noise, smooth_embedding[None]):
        model.pos_embed.data = embedding
        assert not has_untrained_position_embedding(model)
    assert not has_untrained_position_embedding(timm.create_model("test_resnet"))
