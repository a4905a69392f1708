"""The variance of a mean over images that come in groups of related images."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class DesignEffect(NamedTuple):
    """The sampling variance of a mean over groups.

    Attributes:
        variance: The variance of the mean.
        degrees_of_freedom: The degrees of freedom of `variance`.
        correlation: The correlation of two images of one group, from 0 to 1.
        factor: The ratio of the variance at `correlation` to that of independent images (Kish's design effect).
    """

    variance: float
    degrees_of_freedom: float
    correlation: float
    factor: float


@dataclass(frozen=True, eq=False)
class ImageGroups:
    """The (N,) group index of each image, and the (G,) number of images in each group."""

    indices: np.ndarray
    sizes: np.ndarray

    @classmethod
    def from_ids(cls, group_ids: np.ndarray) -> Self:
        """Group the images that have equal (N,) `group_ids`."""
        _, indices, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
        return cls(indices, sizes)

    @property
    def has_related_images(self) -> bool:
        """Whether any group has several images."""
        return len(self.sizes) < len(self.indices)

    def count_effective_groups(self, weights: np.ndarray | None = None) -> float:
        """Return the effective sample size if the images of a group all agree. `weights` (N,) default to equal ones."""
        group_weights = np.bincount(self.indices, weights).astype(np.float64)
        return float(group_weights.sum() ** 2 / (group_weights**2).sum())

    def estimate_design_effect(self, values: np.ndarray, resolution: float = 0.0) -> DesignEffect:
        """Estimate the variance of the mean of `values` (N,), which change by `resolution` with one prediction.

        It is the larger of two estimates. Random-effects ANOVA assumes that all images have the same variance. The
        bias-reduced sandwich estimate (CR2) does not, but is too low when a dominant group lies near the mean.
        """
        sizes, image_count, group_count = self.sizes, len(values), len(self.sizes)
        if group_count == 1:
            # The variance between groups is unobserved, so it is taken to be as large as the scale of the values.
            variance = values.var() + (resolution or values.mean()) ** 2
            return DesignEffect(float(variance), 1.0, 1.0, float(image_count))
        if not self.has_related_images:
            return DesignEffect(float(values.var(ddof=1) / image_count), image_count - 1.0, 0.0, 1.0)

        residuals = values - values.mean()
        totals, leverages = np.bincount(self.indices, residuals), sizes / image_count
        mean_size = float(sizes @ leverages)  # The size of the group of a random image.
        within_variance = ((residuals - (totals / sizes)[self.indices]) ** 2).sum() / (image_count - group_count)
        between_squares = (totals**2 / sizes).sum() - (group_count - 1) * within_variance
        between_variance = max(between_squares / (image_count - mean_size), 0.0)
        image_variance = within_variance + between_variance
        sandwich_variance = (totals**2 / (1 - leverages)).sum() / image_count**2

        correlation = 1.0
        if image_variance > 1e-24:
            correlation = between_variance / image_variance
            if resolution:
                # A few isolated errors do not show that errors are independent, so one pseudo-error has correlation 1.
                error_count = image_variance * sizes[sizes > 1].sum() / resolution**2
                correlation += (1 - correlation) / (1 + error_count)
            sandwich_correlation = (sandwich_variance * image_count / image_variance - 1) / (mean_size - 1)
            correlation = min(max(correlation, sandwich_correlation), 1.0)
        factor = 1 + correlation * (mean_size - 1)
        # Satterthwaite's approximation, from each group's expected term in the sum of squares between groups.
        terms = (1 - leverages) * (1 + correlation * (sizes - 1))
        degrees_of_freedom = min(terms.sum() ** 2 / (terms**2).sum(), group_count - 1)
        variance = max(image_variance * factor / image_count, sandwich_variance)
        return DesignEffect(float(variance), float(degrees_of_freedom), float(correlation), float(factor))

    def sum_by_category(self, categories: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the (G, C) sums of `values` (N,) by group and by index in `categories` (N,)."""
        shape = len(self.sizes), int(categories.max()) + 1
        return np.bincount(self.indices * shape[1] + categories, values, shape[0] * shape[1]).reshape(shape)


def find_image_groups(group_ids: np.ndarray | None) -> ImageGroups | None:
    """Return the groups of the (N,) `group_ids`, or None if there are no ids or every image is its own group."""
    groups = None if group_ids is None else ImageGroups.from_ids(group_ids)
    return groups if groups and groups.has_related_images else None
