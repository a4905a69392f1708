"""RandAugment and AugMix on batches, with operations sampled per image and torchvision's magnitude ranges."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Generator, Tensor

from vitproof.augment import operations as ops
from vitproof.errors import InputError
from vitproof.runtime.device import to_device

type Operation = Callable[[Tensor], Tensor]
"""An image operation with its magnitude and sign bound."""

type Chain = Sequence[Operation | None]
"""The operations applied to one image, in order. None is the identity."""

_RANDAUGMENT_LEVEL_COUNT = 31
_AUGMIX_LEVEL_COUNT = 10
_AUGMIX_MAX_DEPTH = 3
_CPU_CHUNK_NUMEL = 500_000


def randaugment(
    images: Tensor,
    operations: int = 2,
    magnitude: int = 9,
    generator: Generator | None = None,
    *,
    limit_by_aspect_ratio: bool = False,
) -> Tensor:
    """Apply RandAugment (Cubuk et al., 2020), with operations sampled independently for each image.

    Args:
        images: uint8 images of shape (B, C, H, W), RGB or grayscale, before normalization.
        operations: Number of operations applied to each image.
        magnitude: Magnitude of every operation, from 0 to 30.
        generator: CPU generator for all sampling. Defaults to the global generator.
        limit_by_aspect_ratio: Whether to reduce rotation and shear so that they move no more of an elongated image
            out of the frame than of a square one. By default, they are torchvision's.

    Returns:
        A new uint8 tensor of shape (B, C, H, W) on the device of `images`.

    Raises:
        InputError: If `images` has another dtype or shape, or `operations` or `magnitude` is out of range.
    """
    ops.check_images(images)
    _check_integer_range("RandAugment's operations", operations, 0)
    _check_integer_range("RandAugment's magnitude", magnitude, 0, _RANDAUGMENT_LEVEL_COUNT - 1)
    if images.numel() == 0:
        return images.clone()

    table = _build_operation_table(
        *images.shape[-2:],
        _RANDAUGMENT_LEVEL_COUNT,
        max_translation=150 / 331,
        max_bits=8,
        limit_by_aspect_ratio=limit_by_aspect_ratio,
    )
    table_with_identity = np.concatenate([table, np.full_like(table[:1], None)])
    chains = _sample_chains(table_with_identity[:, [magnitude]], len(images), operations, _create_numpy_rng(generator))
    return torch.stack(_apply_chains(images, chains.tolist()))


def augmix(
    images: Tensor,
    severity: int = 3,
    width: int = 3,
    depth: int | None = None,
    alpha: float = 1.0,
    generator: Generator | None = None,
    *,
    limit_by_aspect_ratio: bool = False,
) -> Tensor:
    """Apply AugMix (Hendrycks et al., 2020): mix each image with the outputs of `width` random operation chains.

    Args:
        images: uint8 images of shape (B, C, H, W), RGB or grayscale, before normalization.
        severity: Maximum magnitude of an operation, from 1 to 10.
        width: Number of chains per image.
        depth: Number of operations per chain. None samples 1 to 3 for each chain.
        alpha: Concentration of the Beta and Dirichlet distributions of the mixing weights.
        generator: CPU generator for all sampling. Defaults to the global generator.
        limit_by_aspect_ratio: Whether to reduce rotation and shear so that they move no more of an elongated image
            out of the frame than of a square one. By default, they are torchvision's.

    Returns:
        A new uint8 tensor of shape (B, C, H, W) on the device of `images`.

    Raises:
        InputError: If `images` has another dtype or shape, or `severity`, `width`, `depth` or `alpha` is out of range.
    """
    ops.check_images(images)
    _check_integer_range("AugMix's severity", severity, 1, _AUGMIX_LEVEL_COUNT)
    _check_integer_range("AugMix's width", width, 1)
    if depth is not None:
        _check_integer_range("AugMix's depth", depth, 1)
    if not 0 < alpha < math.inf:
        raise InputError(f"AugMix's alpha must be positive and finite, got {alpha!r}.")
    if images.numel() == 0:
        return images.clone()

    rng, batch_size = _create_numpy_rng(generator), len(images)
    table = _build_operation_table(
        *images.shape[-2:],
        _AUGMIX_LEVEL_COUNT,
        max_translation=1 / 3,
        max_bits=4,
        limit_by_aspect_ratio=limit_by_aspect_ratio,
    )
    chains = _sample_chains(table[:, :severity], batch_size * width, depth or _AUGMIX_MAX_DEPTH, rng)
    if depth is None:
        depths = rng.integers(1, _AUGMIX_MAX_DEPTH, size=(batch_size * width, 1), endpoint=True)
        chains[np.arange(_AUGMIX_MAX_DEPTH) >= depths] = None
    original_weights = rng.beta(alpha, alpha, size=(batch_size, 1))
    chain_weights = rng.dirichlet([alpha] * width, size=batch_size) * (1 - original_weights)

    originals = images.unbind()
    chain_outputs = _apply_chains([image for image in originals for _ in range(width)], chains.tolist())
    branches = [originals, *(chain_outputs[chain_index::width] for chain_index in range(width))]
    return _mix_branches(branches, np.hstack([original_weights, chain_weights]))


@lru_cache(maxsize=16)
def _build_operation_table(
    height: int, width: int, level_count: int, max_translation: float, max_bits: int, limit_by_aspect_ratio: bool
) -> np.ndarray:
    """Build an object array of `Operation`, indexed by (operation type, magnitude level, sign).

    `max_translation` is a fraction of the image size, and `max_bits` is the bit depth of `posterize` at level 0.
    """

    def compute_magnitudes(start: float, end: float) -> list[float]:
        return torch.linspace(start, end, level_count, dtype=torch.float32, device="cpu").tolist()

    def bind_both_signs(
        function: Callable[..., Tensor], keyword: str, values: Sequence[float]
    ) -> list[list[Operation]]:
        return [[partial(function, **{keyword: sign * value}) for sign in (1, -1)] for value in values]

    def repeat_for_both_signs(operations: Sequence[Operation]) -> list[list[Operation]]:
        return [[operation, operation] for operation in operations]

    aspect_ratio = width / height if limit_by_aspect_ratio else 1
    x_gain, y_gain = min(aspect_ratio, 1), min(1 / aspect_ratio, 1)
    x_offsets = [int(offset) for offset in compute_magnitudes(0, max_translation * width)]
    y_offsets = [int(offset) for offset in compute_magnitudes(0, max_translation * height)]
    bit_depths = [round(bits) for bits in compute_magnitudes(max_bits, max_bits - 4)]
    thresholds = [math.ceil(255 * np.float32(fraction)) for fraction in compute_magnitudes(1, 0)]
    return np.array(
        [
            bind_both_signs(ops.shear_x, "slope", compute_magnitudes(0, 0.3 * x_gain)),
            bind_both_signs(ops.shear_y, "slope", compute_magnitudes(0, 0.3 * y_gain)),
            bind_both_signs(ops.translate_x, "offset", x_offsets),
            bind_both_signs(ops.translate_y, "offset", y_offsets),
            bind_both_signs(ops.rotate, "degrees", compute_magnitudes(0, 30 * min(x_gain, y_gain))),
            repeat_for_both_signs([partial(ops.posterize, bits=bits) for bits in bit_depths]),
            repeat_for_both_signs([partial(ops.solarize, threshold=threshold) for threshold in thresholds]),
            repeat_for_both_signs([ops.autocontrast] * level_count),
            repeat_for_both_signs([ops.equalize] * level_count),
        ]
    )


def _create_numpy_rng(generator: Generator | None) -> np.random.Generator:
    """Seed a NumPy generator from `generator`, because torch's Beta and Dirichlet distributions accept none."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device="cpu")))


def _sample_chains(table: np.ndarray, chain_count: int, depth: int, rng: np.random.Generator) -> np.ndarray:
    """Sample an array (chain_count, depth) of operations uniformly from the entries of `table`."""
    return table.ravel()[rng.integers(table.size, size=(chain_count, depth))]


def _apply_chains(images: Tensor | Sequence[Tensor], chains: Sequence[Chain]) -> list[Tensor]:
    """Apply `chains[i]` to `images[i]` (C, H, W), batching the images that share an operation at each depth."""
    outputs = list(images)
    for operations in zip(*chains, strict=True):
        indices_by_operation = defaultdict(list)
        for index, operation in enumerate(operations):
            if operation is not None:
                indices_by_operation[operation].append(index)
        for operation, indices in indices_by_operation.items():
            for chunk in _split_into_chunks(len(indices), example_image=outputs[0]):
                batch = _stack_images([outputs[index] for index in indices[chunk]])
                for index, output in zip(indices[chunk], operation(batch).unbind(), strict=True):
                    outputs[index] = output
    return outputs


def _mix_branches(branches: Sequence[Sequence[Tensor]], weights: np.ndarray) -> Tensor:
    """Return the rounded uint8 sum (B, C, H, W) of L `branches` of B images each, weighted by `weights` (B, L)."""
    example_image = branches[0][0]
    device_weights = to_device(torch.from_numpy(weights).float(), example_image.device)
    mixed = example_image.new_empty((len(weights), *example_image.shape))
    for chunk in _split_into_chunks(len(weights), example_image):
        # Starting from 0.5 makes the final truncation round to the nearest integer.
        weighted_sum = torch.full_like(mixed[chunk], 0.5, dtype=torch.float32)
        for branch, branch_weights in zip(branches, device_weights[chunk].unbind(1), strict=True):
            weighted_sum.addcmul_(_stack_images(branch[chunk]).float(), branch_weights.view(-1, 1, 1, 1))
        mixed[chunk] = ops.truncate_to_uint8(weighted_sum)
    return mixed


def _stack_images(images: Sequence[Tensor]) -> Tensor:
    """Stack `images` (C, H, W) into a batch. Treat it as read-only: a single image is returned as a view."""
    return images[0].unsqueeze(0) if len(images) == 1 else torch.stack(list(images))


def _split_into_chunks(image_count: int, example_image: Tensor) -> list[slice]:
    """Split `range(image_count)` into cache-sized slices on a CPU, or into a single slice on an accelerator."""
    chunk_size = max(1, _CPU_CHUNK_NUMEL // example_image.numel()) if example_image.is_cpu else image_count
    return [slice(start, start + chunk_size) for start in range(0, image_count, chunk_size)]


def _check_integer_range(name: str, value: int, minimum: int, maximum: float = math.inf) -> None:
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        valid_range = f">= {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be an integer {valid_range}, got {value!r}.")
