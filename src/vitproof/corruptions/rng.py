"""Random number generation for a batch, with an independent stream per image."""

import math
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

BITS_PER_SAMPLE = 16
OUTCOME_COUNT = 1 << BITS_PER_SAMPLE


class BatchRng:
    """The random streams of B images, one per entry of `seeds`.

    A tensor on `device` uses 16 random bits per element, generated on the CPU so that they are device-independent.
    That resolution suffices for 8-bit images, and reduces sampling any distribution to a lookup in its quantile table.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.seeds = seeds
        self.device = device

    @cached_property
    def _generators(self) -> list[np.random.Generator]:
        return [np.random.Generator(np.random.PCG64(seed)) for seed in self.seeds]

    def sample_host_uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        """Sample a float64 array (B, *shape) from U[low, high), for per-image parameters such as an angle."""
        return np.stack([generator.uniform(low, high, shape) for generator in self._generators])

    def sample_bits(self, *shape: int) -> Tensor:
        """Sample an int32 tensor (B, *shape) uniformly from [0, OUTCOME_COUNT)."""
        sample_count = math.prod(shape)
        word_count = math.ceil(sample_count * BITS_PER_SAMPLE / 64)
        words = np.stack([generator.bit_generator.random_raw(word_count) for generator in self._generators])
        signed_samples = torch.from_numpy(words.view(np.int16)[:, :sample_count]).to(self.device)
        return signed_samples.int().add_(OUTCOME_COUNT // 2).reshape(len(self.seeds), *shape)

    def sample_integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Sample an int32 tensor (B, *shape) uniformly from [low, high), a range far smaller than OUTCOME_COUNT."""
        return self.sample_bits(*shape).mul_(high - low).bitwise_right_shift_(BITS_PER_SAMPLE).add_(low)

    def sample_uniform(self, *shape: int) -> Tensor:
        """Sample a float32 tensor (B, *shape) from U(-1, 1)."""
        return self.sample_bits(*shape).float().mul_(2 / OUTCOME_COUNT).add_(1 / OUTCOME_COUNT - 1)

    def sample_normal(self, *shape: int) -> Tensor:
        """Sample a float32 tensor (B, *shape) from N(0, 1)."""
        return gather_values(_build_normal_quantile_table(self.device), self.sample_bits(*shape))


def gather_values(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` for a one-dimensional `table`, several times faster on a CPU than advanced indexing."""
    return table.index_select(0, indices.flatten()).view(indices.shape)


def compute_bin_midpoints(bin_count: int) -> Tensor:
    """Return the midpoints (bin_count,) of equal-width bins of [0, 1], in float64 on the CPU."""
    return (torch.arange(bin_count, dtype=torch.float64, device="cpu") + 0.5) / bin_count


@cache
def _build_normal_quantile_table(device: torch.device) -> Tensor:
    return torch.special.ndtri(compute_bin_midpoints(OUTCOME_COUNT)).float().to(device)
