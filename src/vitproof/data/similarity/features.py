"""Appearance features of 8 x 8 thumbnails. All are invariant to horizontal flips, and tolerate small crops."""

from collections.abc import Callable

import numpy as np

from vitproof.data.similarity.descriptors import THUMBNAIL_SIZE
from vitproof.seeding import derive_seed

type FeatureFunction = Callable[[np.ndarray], np.ndarray]
"""Maps uint8 thumbnails (N, 8, 8, 3) to unit float32 features (N, D)."""

_FREQUENCY_COUNT = 64
# The widths of the Gaussian kernel on (log luminance, red - green, blue - yellow), and on positions from -1 to 1.
_COLOR_BANDWIDTHS = np.array([0.4, 0.1, 0.1], np.float32)
_POSITION_BANDWIDTH = 2 / 3
_CHROMA_WEIGHT = 2
_CHUNK_SIZE = 2048
_MAX_COMPONENTS = 64
# As a fraction of the total variance. It limits the gain of the directions that hold only noise.
_WHITENING_REGULARIZATION = 0.01


def compute_histogram_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return the distribution of colors, which is independent of where they are."""
    return _embed_colors(thumbnails, position_weight=0)


def compute_color_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return the joint distribution of colors and their approximate positions."""
    return _embed_colors(thumbnails, position_weight=1 / _POSITION_BANDWIDTH)


def compute_layout_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return the spatial pattern of luminance and color, independent of their means and of the contrast."""
    return _embed_pattern(_to_opponent_colors(thumbnails) * np.array([1, _CHROMA_WEIGHT, _CHROMA_WEIGHT], np.float32))


def compute_luminance_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return the spatial pattern of luminance alone, independent of its mean and of the contrast."""
    return _embed_pattern(_to_opponent_colors(thumbnails)[..., :1])


def fit_whitening(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the (D, K) projection that whitens the variation of `features` (N, D) within the classes `labels` (N,).

    After it, independent images of one class are nearly orthogonal, however similar they look.
    """
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    class_sums = np.zeros((len(class_sizes), features.shape[1]))
    np.add.at(class_sums, class_indices, features)
    residuals = features - (class_sums / class_sizes[:, None])[class_indices]
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    scales = np.sqrt(variances[-_MAX_COMPONENTS:].clip(0) + _WHITENING_REGULARIZATION * variances.sum() + 1e-12)
    return (directions[:, -_MAX_COMPONENTS:] / scales).astype(np.float32)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` (N, D) to unit length. A zero row stays zero."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)


def _to_opponent_colors(thumbnails: np.ndarray) -> np.ndarray:
    """Return log luminance and two log color ratios, in which a change of exposure shifts only the first."""
    mixing_matrix = np.array([[1 / 3, 1, -1 / 2], [1 / 3, -1, -1 / 2], [1 / 3, 0, 1]], np.float32)
    return np.log(thumbnails.astype(np.float32) + 8) @ mixing_matrix


def _embed_colors(thumbnails: np.ndarray, position_weight: float) -> np.ndarray:
    """Return the mean over pixels of random Fourier features (Rahimi and Recht, 2007) of color and position."""
    rng = np.random.default_rng(derive_seed("color features"))
    color_frequencies = rng.standard_normal((3, _FREQUENCY_COUNT), np.float32) / _COLOR_BANDWIDTHS[:, None]
    coordinates = np.linspace(-1, 1, THUMBNAIL_SIZE, dtype=np.float32)
    positions = np.stack(np.meshgrid(np.abs(coordinates), coordinates), axis=-1).reshape(-1, 2)
    position_phases = position_weight * positions @ rng.standard_normal((2, _FREQUENCY_COUNT), np.float32)
    features = []
    for start in range(0, len(thumbnails), _CHUNK_SIZE):
        colors = _to_opponent_colors(thumbnails[start : start + _CHUNK_SIZE]).reshape(-1, 3)
        phases = (colors @ color_frequencies).reshape(-1, *position_phases.shape) + position_phases
        features.append(np.hstack([np.cos(phases).mean(axis=1), np.sin(phases).mean(axis=1)]))
    return normalize_rows(np.concatenate(features))


def _embed_pattern(values: np.ndarray) -> np.ndarray:
    """Return the symmetric part of the centered `values` (N, 8, 8, C), and the magnitude of the antisymmetric part."""
    values = values - values.mean(axis=(1, 2), keepdims=True)
    left, right = values[:, :, : THUMBNAIL_SIZE // 2], values[:, :, : THUMBNAIL_SIZE // 2 - 1 : -1]
    return normalize_rows(np.concatenate([left + right, np.abs(left - right)], axis=2).reshape(len(values), -1))
