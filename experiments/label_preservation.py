"""Measure, without training, how often the crop and each primitive remove the evidence of a class or imitate another.

python experiments/label_preservation.py
"""

import colorsys
import random

import torch
from torch import Tensor

from vitproof.augment import primitives
from vitproof.config.schema import PrimitivesConfig
from vitproof.data.loading import sample_crop_box

IMAGE_SIZE = 96
DEFECT_SIZE = 4
DEFECT_CONTRAST = 60
BATCH_SIZE = 25
BATCH_COUNT = 20
CROP_COUNT = 20_000
HUE_COUNT = 12


def measure_crop_removal(min_area: float, is_at_border: bool) -> float:
    """Return the fraction of crops that exclude the center of a defect."""
    rng, margin, removed_count = random.Random(0), DEFECT_SIZE / 2, 0
    for _ in range(CROP_COUNT):
        x = margin if is_at_border else rng.uniform(margin, IMAGE_SIZE - margin)
        y = rng.uniform(margin, IMAGE_SIZE - margin)
        left, top, right, bottom = sample_crop_box(IMAGE_SIZE, IMAGE_SIZE, min_area, rng)
        removed_count += not (left <= x <= right and top <= y <= bottom)
    return removed_count / CROP_COUNT


def create_backgrounds() -> Tensor:
    """Create smooth gray uint8 images (B, 3, S, S)."""
    noise = torch.nn.functional.interpolate(torch.rand(BATCH_SIZE, 1, 6, 6), IMAGE_SIZE, mode="bicubic")
    return (90 + 76 * noise).byte().repeat(1, 3, 1, 1)


def transform_images(images: Tensor, seed: int, settings: dict[str, str]) -> Tensor:
    """Apply the primitive in `settings` to all `images`, and return float32 values from 0 to 255."""
    generator = torch.Generator().manual_seed(seed)
    return primitives(images, torch.zeros(len(images)), generator, share=1, repeat=0, **settings)[0].float()


def measure_defect_changes(settings: dict[str, str]) -> list[float]:
    """Return how often a defect keeps under a quarter of its contrast, and how often a sound image gains as much."""
    results = []
    for seed in range(BATCH_COUNT):
        sound_images = create_backgrounds()
        mixed_images = sound_images.clone()
        for image in mixed_images[::2]:
            top, left = torch.randint(IMAGE_SIZE - DEFECT_SIZE + 1, (2,)).tolist()
            image[:, top : top + DEFECT_SIZE, left : left + DEFECT_SIZE] -= DEFECT_CONTRAST
        differences = transform_images(mixed_images, seed, settings) - transform_images(sound_images, seed, settings)
        is_visible = differences.abs().amax((1, 2, 3)) >= DEFECT_CONTRAST / 4
        results.append([1 - is_visible[::2].float().mean(), is_visible[1::2].float().mean()])
    return torch.tensor(results).mean(0).tolist()


def measure_hue_changes(settings: dict[str, str]) -> list[float]:
    """Return how often a colored square keeps under a quarter of its chroma, and how often it gets another hue."""
    colors = torch.tensor([colorsys.hsv_to_rgb(index / HUE_COUNT, 0.65, 190) for index in range(HUE_COUNT)])
    chromas = colors - colors.mean(1, keepdim=True)
    results = []
    for seed in range(BATCH_COUNT):
        images, labels = create_backgrounds(), torch.randint(HUE_COUNT, (BATCH_SIZE,))
        images[..., 24:72, 24:72] = colors[labels, :, None, None].byte()
        output_colors = transform_images(images, seed, settings)[..., 32:64, 32:64].mean((2, 3))
        output_chromas = output_colors - output_colors.mean(1, keepdim=True)
        is_gray = output_chromas.norm(dim=1) < chromas[labels].norm(dim=1) / 4
        predictions = (output_chromas @ torch.nn.functional.normalize(chromas).T).argmax(1)
        results.append([is_gray.float().mean(), (~is_gray & (predictions != labels)).float().mean()])
    return torch.tensor(results).mean(0).tolist()


def main() -> None:
    for min_area in (0.5, 0.9):
        anywhere, at_border = (measure_crop_removal(min_area, is_at_border) for is_at_border in (False, True))
        print(f"min_crop_area={min_area} removes {anywhere:.0%} of defects, and {at_border:.0%} at the border")
    print("primitive, defect faded, defect added, color removed, other hue")
    variants = [{"kinds": kind} for kind in PrimitivesConfig().kinds]
    for settings in [*variants, {"kinds": "overlay", "overlay_source": "batch"}]:
        torch.manual_seed(0)
        fractions = measure_defect_changes(settings) + measure_hue_changes(settings)
        print(" ".join(settings.values()), *(f"{fraction:.0%}" for fraction in fractions), sep=", ")


if __name__ == "__main__":
    main()
