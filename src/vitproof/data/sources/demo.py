"""A synthetic dataset in which the class is a shape, and each class is correlated with one texture."""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from vitproof.data.image_set import ImageSet, Splits
from vitproof.seeding import derive_seed

NAME = "demo"
MODEL = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
IMAGE_SIZE = 96
EPOCHS = 5
SHIFT_NAME = "swapped-textures"

_SHAPES = ("circle", "cross", "heart", "square", "star", "triangle")
_CLASS_TEXTURE_PROBABILITY = 0.95
_CHANNEL_RANGES = ((0, 80), (110, 200), (205, 255))  # Dark texture color, light texture color, background color.


def create_splits() -> Splits:
    """Return the "train" and "val" splits, in which most images have the texture of their class."""
    return {
        "train": functools.partial(_generate_image_set, "train", 100, _CLASS_TEXTURE_PROBABILITY),
        "val": functools.partial(_generate_image_set, "val", 40, _CLASS_TEXTURE_PROBABILITY),
    }


def generate_shift_set() -> ImageSet:
    """Return a set in which every image has the texture of another class."""
    return _generate_image_set(SHIFT_NAME, images_per_class=40, class_texture_probability=0.0)


def _generate_image_set(split: str, images_per_class: int, class_texture_probability: float) -> ImageSet:
    label_names = list(_SHAPES) * images_per_class
    names = [f"{label_name}/{row}" for row, label_name in enumerate(label_names)]
    renderer = _ImageRenderer(split, class_texture_probability)
    return ImageSet.from_label_names(f"synthetic demo images ({split})", renderer, names, label_names)


@dataclass(frozen=True)
class _ImageRenderer:
    """An image reader that renders each image deterministically from `split` and the row index."""

    split: str
    class_texture_probability: float

    def __call__(self, row: int) -> Image.Image:
        rng = random.Random(derive_seed(NAME, self.split, row))
        label = row % len(_SHAPES)
        has_class_texture = rng.random() < self.class_texture_probability
        texture_index = label if has_class_texture else (label + rng.randrange(1, len(_SHAPES))) % len(_SHAPES)
        dark_color, light_color, background_color = (
            np.array([rng.uniform(low, high) for _ in range(3)]) for low, high in _CHANNEL_RANGES
        )
        foreground = dark_color + _render_texture(texture_index, rng)[..., None] * (light_color - dark_color)
        image = background_color + _render_mask(_SHAPES[label], rng)[..., None] * (foreground - background_color)
        return Image.fromarray(image.astype(np.uint8))


def _render_texture(texture_index: int, rng: random.Random) -> np.ndarray:
    """Return an (IMAGE_SIZE, IMAGE_SIZE) texture in [0, 1] with a random period and phase."""
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] * 2 * math.pi / rng.uniform(7, 10) + rng.uniform(0, 2 * math.pi)
    pattern_functions = (
        lambda: np.sin(y),
        lambda: np.sin(x),
        lambda: np.sin(x) * np.sin(y),
        lambda: 0.7 - np.sin(x) - np.sin(y),
        lambda: np.sin((x + y) / 2),
        lambda: np.random.default_rng(rng.getrandbits(32)).normal(size=x.shape) / 3,
    )
    return np.clip(0.5 + 1.5 * pattern_functions[texture_index](), 0, 1)


def _render_mask(shape: str, rng: random.Random) -> np.ndarray:
    """Return an antialiased (IMAGE_SIZE, IMAGE_SIZE) mask in [0, 1] with a random center, scale and rotation."""
    mask = Image.new("L", (2 * IMAGE_SIZE, 2 * IMAGE_SIZE))
    center = complex(rng.uniform(0.88, 1.12), rng.uniform(0.88, 1.12))
    scale, angle = rng.uniform(0.6, 0.8), rng.uniform(-0.4, 0.4)
    vertices = IMAGE_SIZE * (center + _get_shape_vertices(shape) * scale * np.exp(1j * angle))
    ImageDraw.Draw(mask).polygon([(vertex.real, vertex.imag) for vertex in vertices], fill=255)
    return np.asarray(mask.reduce(2)) / 255


def _get_shape_vertices(shape: str) -> np.ndarray:
    """Return the vertices of `shape` as complex numbers, centered on 0 and with a radius of about 1."""
    if shape == "cross":
        return (_create_regular_polygon(4)[:, None] * np.array([1 - 0.35j, 1 + 0.35j, 0.35 + 0.35j])).ravel()
    if shape == "star":
        return _create_regular_polygon(10) * np.tile([1.1, 0.5], 5)
    if shape == "heart":
        angle = np.linspace(0, 2 * np.pi, 48)
        return np.sin(angle) ** 3 - 1j * (0.8 * np.cos(angle) - 0.35 * np.cos(2 * angle) - 0.12 * np.cos(3 * angle))
    return {
        "circle": 0.9 * _create_regular_polygon(48),
        "square": _create_regular_polygon(4) * (1 + 1j) * 0.75,
        "triangle": 1.1 * _create_regular_polygon(3),
    }[shape]


def _create_regular_polygon(vertex_count: int) -> np.ndarray:
    return -1j * np.exp(2j * np.pi * np.arange(vertex_count) / vertex_count)
