"""The cue-conflict stimuli of Geirhos et al. (2019), which combine one category's shape with another's texture."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from vitproof.data.image_set import ImageSet
from vitproof.data.sources.directory import read_class_directories
from vitproof.errors import InputError

# The ImageNet-1k class indices of each category. A range "first-last" is inclusive.
_INDEX_RANGES_BY_CATEGORY = {
    "airplane": "404",
    "bear": "294-297",
    "bicycle": "444 671",
    "bird": "8 10-16 18-20 22-24 80-83 87-96 98-100 127-133 135-145",
    "boat": "472 554 625 814 914",
    "bottle": "440 720 737 898 899 901 907",
    "car": "436 511 817",
    "cat": "281-286",
    "chair": "423 559 765 857",
    "clock": "409 530 892",
    "dog": "152-191 193-203 205-226 228-241 243-250 252-257 259 261-263 265-268",
    "elephant": "385 386",
    "keyboard": "508 878",
    "knife": "499",
    "oven": "766",
    "truck": "555 569 656 675 717 734 864 867",
}
CUE_CONFLICT_CATEGORIES = tuple(_INDEX_RANGES_BY_CATEGORY)


def read_cue_conflict(directory: Path) -> ImageSet:
    """Index the stimuli in `directory` whose shape and texture categories differ.

    Raises:
        InputError: If a file name is not that of a stimulus, or if no stimulus has conflicting cues.
    """
    images = read_class_directories(directory)
    shape_labels, texture_labels = parse_cue_categories(images)
    has_conflict = shape_labels != texture_labels
    if not has_conflict.any():
        raise InputError(f"{directory} has no image whose shape and texture differ.")
    return dataclasses.replace(images, use_reference_decoding=True).select(has_conflict)


def parse_cue_categories(images: ImageSet) -> np.ndarray:
    """Return (2, N) indices into `CUE_CONFLICT_CATEGORIES`: the shape of each image, then its texture.

    Raises:
        InputError: If a file name does not have the form "cat1-clock2.png", with two known categories.
    """
    category_indices = []
    for name in map(images.get_name, range(len(images))):
        match = re.fullmatch(r"([a-z]+)\d+-([a-z]+)\d+", Path(name).stem)
        if match is None or not set(match.groups()) <= set(CUE_CONFLICT_CATEGORIES):
            raise InputError(f"{images.origin}/{name} is not named like a cue-conflict stimulus: cat/cat1-clock2.png.")
        category_indices.append([CUE_CONFLICT_CATEGORIES.index(category) for category in match.groups()])
    return np.array(category_indices).T


def get_cue_conflict_class_indices() -> list[list[int]]:
    """Return the ImageNet-1k class indices of each of `CUE_CONFLICT_CATEGORIES`."""
    return [
        [index for index_range in index_ranges.split() for index in _parse_index_range(index_range)]
        for index_ranges in _INDEX_RANGES_BY_CATEGORY.values()
    ]


def _parse_index_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)
