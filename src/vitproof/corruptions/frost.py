"""Procedural textures of dendritic ice crystals, which replace the frost photographs of the original generator."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from vitproof.seeding import derive_seed

_TEXTURE_SIZE = 512
_LAYER_COUNT = 4
_SUBPIXEL_BITS = 4


class FrostTextureParameters(NamedTuple):
    """The parameters of one frost texture."""

    mean_color: tuple[int, int, int]  # RGB; also seeds the texture
    intensity_std: float  # on the [0, 255] scale
    dendrites_per_layer: int
    dendrite_length: float  # in pixels
    branch_degrees: float


# The mean colors range from dim to nearly white, like frost in front of dark and bright backgrounds.
FROST_TEXTURE_PARAMETERS = (
    FrostTextureParameters((80, 145, 165), 18, dendrites_per_layer=50, dendrite_length=170, branch_degrees=35),
    FrostTextureParameters((200, 205, 215), 21, dendrites_per_layer=90, dendrite_length=130, branch_degrees=25),
    FrostTextureParameters((195, 205, 215), 21, dendrites_per_layer=50, dendrite_length=170, branch_degrees=45),
    FrostTextureParameters((135, 150, 165), 27, dendrites_per_layer=150, dendrite_length=75, branch_degrees=60),
    FrostTextureParameters((110, 122, 138), 38, dendrites_per_layer=55, dendrite_length=130, branch_degrees=50),
)


@cache
def render_frost_texture(parameters: FrostTextureParameters) -> Tensor:
    """Render a uint8 CPU texture (3, 512, 512) that depends only on `parameters`."""
    rng = np.random.default_rng(derive_seed("frost", *parameters.mean_color))
    intensity = 0.2 + 0.05 * _sample_value_noise(rng, grid_size=6)
    for layer_index in range(_LAYER_COUNT):
        coverage = _rasterize_polylines(_sample_dendrites(rng, parameters))
        # Each layer occludes and shadows the previous ones, which gives the texture depth.
        shadow = np.roll(cv2.GaussianBlur(coverage, (0, 0), 2.5), (2, 2), axis=(0, 1))
        layer_intensity = (
            0.45
            + 0.5 * layer_index / (_LAYER_COUNT - 1)
            + 0.12 * _sample_value_noise(rng, grid_size=12)
            + 0.08 * _sample_value_noise(rng, grid_size=256)
        )
        intensity *= 1 - 0.45 * shadow
        intensity += coverage * (layer_intensity - intensity)
    intensity += 0.07 * _sample_value_noise(rng, grid_size=5) + 0.03 * _sample_value_noise(rng, grid_size=_TEXTURE_SIZE)
    deviations = parameters.intensity_std * (intensity - intensity.mean()) / intensity.std()
    return torch.from_numpy((np.array(parameters.mean_color)[:, None, None] + deviations).clip(0, 255).astype(np.uint8))


class _Segments(NamedTuple):
    """N line segments. Points are complex numbers x + iy, and angles are in radians."""

    origins: np.ndarray
    angles: np.ndarray
    lengths: np.ndarray

    def sample_arcs(self, rng: np.random.Generator, vertex_count: int, bend_std: float) -> np.ndarray:
        """Bend the segments by angles from N(0, bend_std^2) into polylines (N, vertex_count)."""
        fractions = np.linspace(0, 1, vertex_count)
        angles = self.angles[:, None] + rng.normal(0, bend_std, (len(self.origins), 1)) * fractions / 2
        return self.origins[:, None] + self.lengths[:, None] * fractions * np.exp(1j * angles)


def _sample_dendrites(rng: np.random.Generator, parameters: FrostTextureParameters) -> list[np.ndarray]:
    """Sample the primary, secondary and tertiary branches of one layer, each as polylines (N, vertex count)."""
    dendrite_count = parameters.dendrites_per_layer
    x, y = rng.uniform(-0.1 * _TEXTURE_SIZE, 1.1 * _TEXTURE_SIZE, (2, dendrite_count))
    lengths = parameters.dendrite_length * rng.uniform(0.4, 1.3, dendrite_count)
    segments = _Segments(x + 1j * y, rng.uniform(0, 2 * np.pi, dendrite_count), lengths)
    primary_branches = segments.sample_arcs(rng, vertex_count=18, bend_std=0.7)
    segments = _sample_side_branches(rng, primary_branches, parameters.branch_degrees, length_ratio=0.3)
    secondary_branches = segments.sample_arcs(rng, vertex_count=7, bend_std=0.25)
    segments = _sample_side_branches(rng, secondary_branches, parameters.branch_degrees, length_ratio=0.25)
    tertiary_branches = segments.sample_arcs(rng, vertex_count=2, bend_std=0)
    return [primary_branches, secondary_branches, tertiary_branches]


def _sample_side_branches(
    rng: np.random.Generator, parents: np.ndarray, degrees: float, length_ratio: float
) -> _Segments:
    """Sample branches at +/- `degrees` from every edge of the polylines `parents` (N, vertex count).

    Their lengths peak at about `length_ratio` times the length of the parent, and taper toward both of its ends.
    """
    edges = np.diff(parents)[..., None]
    edge_count = edges.shape[1]
    shape = (len(parents), edge_count, 2)
    envelope = np.sin(np.pi * np.linspace(0.05, 0.95, edge_count) ** 0.6)[:, None]
    origins = parents[:, :-1, None] + edges * rng.uniform(0, 0.7, shape)
    angles = np.angle(edges) + np.radians(degrees) * np.array([-1, 1]) + rng.normal(0, 0.07, shape)
    lengths = length_ratio * edge_count * np.abs(edges) * envelope * rng.uniform(0.5, 1.2, shape)
    is_visible = lengths > 2
    return _Segments(origins[is_visible], angles[is_visible], lengths[is_visible])


def _rasterize_polylines(polylines_by_order: list[np.ndarray]) -> np.ndarray:
    """Return the float32 coverage (512, 512) of three orders of branches. Higher orders have lower opacity."""
    canvas = np.zeros((_TEXTURE_SIZE, _TEXTURE_SIZE), np.uint8)
    for polylines, opacity in zip(reversed(polylines_by_order), (130, 200, 255), strict=True):
        vertices = (np.stack([polylines.real, polylines.imag], axis=2) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(canvas, list(vertices), False, (opacity,), lineType=cv2.LINE_AA, shift=_SUBPIXEL_BITS)
    return canvas.astype(np.float32) / 255


def _sample_value_noise(rng: np.random.Generator, grid_size: int) -> np.ndarray:
    """Sample standard normal noise (grid_size, grid_size) and upsample it bicubically to (512, 512)."""
    noise = rng.standard_normal((grid_size, grid_size), dtype=np.float32)
    return cv2.resize(noise, (_TEXTURE_SIZE, _TEXTURE_SIZE), interpolation=cv2.INTER_CUBIC)
