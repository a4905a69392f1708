"""Agreement with the original ImageNet-C and CIFAR-C generators on real images."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
from corruption_samples import stack_pil_images
from PIL import Image

from vitproof.corruptions import NAMES, PROFILE_SIZE, SEVERITIES, corrupt


@pytest.fixture(scope="module")
def imagenet_paths(shared_directory):
    return sorted((shared_directory / "data/imagenet-val").glob("*/*"), key=lambda path: path.name)[:200]


@pytest.fixture(scope="module")
def images_by_profile(shared_directory, imagenet_paths):
    rows = pq.read_table(next((shared_directory / "data/cifar100").glob("test-*")))["img"][:500].to_pylist()
    return {
        "imagenet": stack_pil_images(Image.open(path).crop((1, 1, 225, 225)) for path in imagenet_paths).contiguous(),
        "cifar": stack_pil_images(Image.open(io.BytesIO(row["bytes"])) for row in rows).contiguous(),
    }


def load_reference_statistics(shared_directory, profile):
    return json.loads((shared_directory / f"reference/corruptions-{profile}.json").read_text())


def compute_statistics(clean_images, corrupted_images):
    batch_statistics = []
    for clean, corrupted in zip(clean_images.split(4), corrupted_images.split(4), strict=True):
        corrupted = corrupted.float()
        rmse = (corrupted - clean).square_().mean(dim=(1, 2, 3)).sqrt().mean()
        roughness = (corrupted.diff(dim=2).abs_().mean() + corrupted.diff(dim=3).abs_().mean()) / 2
        batch_statistics.append([rmse, corrupted.mean(), roughness])
    return dict(zip(("rmse", "mean", "roughness"), np.mean(batch_statistics, axis=0), strict=True))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("profile", PROFILE_SIZE)
def test_pixel_statistics_match_original_generators(shared_directory, images_by_profile, profile, name):
    images, relative_tolerance = images_by_profile[profile], 0.1 if name == "frost" else 0.05
    for severity, expected in zip(SEVERITIES, load_reference_statistics(shared_directory, profile)[name], strict=True):
        for statistic, actual in compute_statistics(images, corrupt(images, name, severity, profile=profile)).items():
            message = f"{statistic} at severity {severity}"
            assert actual == pytest.approx(expected[statistic], rel=relative_tolerance, abs=0.15), message


@pytest.mark.slow
def test_vit_accuracy_matches_original_generators(shared_directory, imagenet_paths, images_by_profile):
    model = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True).eval().bfloat16()
    wordnet_ids = timm.data.ImageNetInfo().label_names()
    labels = torch.tensor([wordnet_ids.index(path.parent.name) for path in imagenet_paths])

    @torch.inference_mode()
    def compute_accuracy(name, severity):
        batches = corrupt(images_by_profile["imagenet"], name, severity).split(10)
        logits = torch.cat([model((batch / 127.5 - 1).bfloat16()) for batch in batches])
        return (logits.argmax(dim=1) == labels).float().mean().item()

    reference = load_reference_statistics(shared_directory, "imagenet")
    expected = {name: np.mean([statistics["accuracy"] for statistics in reference[name]]) for name in NAMES}
    actual = {name: np.mean([compute_accuracy(name, severity) for severity in SEVERITIES]) for name in NAMES}
    for name in NAMES:
        print(f"{name:18} actual {actual[name]:.3f}, expected {expected[name]:.3f}")
    assert actual == pytest.approx(expected, abs=0.04)
    assert np.mean(list(actual.values())) == pytest.approx(0.524, abs=0.01)
