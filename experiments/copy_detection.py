"""Measure how many edited copies are related to their original: python experiments/copy_detection.py SRC [SRC ...]

Each kind of copy is written for a tenth of the images of each set. "matched" is the fraction that `check` and audits
recognize across sets, and "grouped" the fraction that a split keeps with the original. A false pair is a match between
two originals, so the duplicates that a set really has count against it.
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitproof.data.grouping import assign_groups
from vitproof.data.image_set import ImageSet
from vitproof.data.scanning import filter_readable_images
from vitproof.data.similarity.perceptual_hash import find_copy_components
from vitproof.data.sources import open_source
from vitproof.data.splitting import subsample_stratified

MAX_IMAGE_COUNT = 2000


def resize_randomly(image: Image.Image, rng: random.Random) -> Image.Image:
    """Scale `image` by 1/4 to 2, to a short side of at least 32 pixels."""
    scale = max(2 ** rng.uniform(-2, 1), 32 / min(image.size))
    resampling = rng.choice([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
    return image.resize([round(length * scale) for length in image.size], resampling)


def crop_randomly(image: Image.Image, rng: random.Random) -> Image.Image:
    """Remove up to a tenth of `image` on each side."""
    return ImageOps.crop(image, tuple(round(rng.uniform(0, 0.1) * length) for length in image.size * 2))


# The edit, and the range of the JPEG quality at which its result is saved.
EDITS: dict[str, tuple[Callable[[Image.Image, random.Random], Image.Image], tuple[int, int]]] = {
    "re-encoded": (lambda image, _: image, (50, 95)),
    "resized": (resize_randomly, (75, 95)),
    "mirrored": (lambda image, _: ImageOps.mirror(image), (75, 95)),
    "cropped": (crop_randomly, (75, 95)),
}


def load_images(source: str | Path) -> ImageSet:
    splits = open_source(source)
    return filter_readable_images(subsample_stratified((splits.get("train") or splits["all"])(), MAX_IMAGE_COUNT))


def write_images(images: ImageSet, output_directory: Path) -> None:
    """Write `images` as INDEX.original.png, and their copies as INDEX.KIND.jpg, into class directories."""
    rng = random.Random(0)
    for index in range(len(images)):
        image, directory = images.decode_image(index, 512), output_directory / f"class {images.labels[index]}"
        directory.mkdir(exist_ok=True)
        image.save(directory / f"{index}.original.png", compress_level=1)
        for kind, (edit, quality_range) in EDITS.items():
            if rng.random() < 0.1:
                edit(image, rng).save(directory / f"{index}.{kind}.jpg", quality=rng.randint(*quality_range))


def count_pairs(values: np.ndarray) -> int:
    counts = np.unique(values, axis=0, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def measure_detection(source: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        write_images(load_images(source), Path(directory))
        images = assign_groups(filter_readable_images(open_source(directory)["all"]()), "auto")
    numbers, kinds = np.array([Path(images.get_name(index)).stem.split(".") for index in range(len(images))]).T
    is_original, numbers = kinds == "original", numbers.astype(int)
    originals = np.flatnonzero(is_original)[np.argsort(numbers[is_original])][numbers]
    copy_ids = find_copy_components(images.descriptors["perceptual_hash"])
    cells = [
        f"{kind} {np.mean((copy_ids == copy_ids[originals])[kinds == kind]):.1%} matched, "
        f"{np.mean((images.group_ids == images.group_ids[originals])[kinds == kind]):.1%} grouped"
        for kind in EDITS
    ]
    true_count = count_pairs(np.stack([copy_ids, numbers], axis=1))
    return f"{source}: {'; '.join(cells)}; {count_pairs(copy_ids[is_original])} false pairs, {true_count} true"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    for source in parser.parse_args().sources:
        print(measure_detection(source), flush=True)


if __name__ == "__main__":
    main()
