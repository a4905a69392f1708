"""The patch-based negative views of Qin et al. (2022, section 3).

Each function takes a batch (B, C, H, W) of any dtype on any device, and samples independently for each image. If `tile`
does not divide H or W, the remaining pixels at the bottom and right are unchanged.
"""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from vitproof.errors import InputError
from vitproof.runtime.device import to_device

__all__ = ["infill", "rotate", "shuffle"]

Generators = Generator | Sequence[Generator] | None


def shuffle(images: Tensor, tile: int, generator: Generators = None) -> Tensor:
    """Permute the tiles of each image uniformly at random.

    Args:
        images: Images of shape (B, C, H, W).
        tile: Tile size in pixels, from 1 to min(H, W).
        generator: One generator, or one per image, which makes each output independent of the rest of the batch.
            Defaults to the global generator.

    Returns:
        A new tensor with the shape, dtype and device of `images`.

    Raises:
        InputError: If `images` is not 4-dimensional, `tile` is out of range, or the number of generators is not B.
    """
    row_count, column_count = _compute_grid_shape(images, tile)
    permutations = _sample_uniform(len(images), row_count * column_count, generator).argsort(dim=1)
    return _gather_tiles(images, tile, permutations)


def rotate(images: Tensor, tile: int, generator: Generators = None) -> Tensor:
    """Rotate each tile independently by 0, 90, 180 or 270 degrees.

    Args:
        images: Images of shape (B, C, H, W).
        tile: Tile size in pixels, from 1 to min(H, W).
        generator: One generator, or one per image, which makes each output independent of the rest of the batch.
            Defaults to the global generator.

    Returns:
        A new tensor with the shape, dtype and device of `images`.

    Raises:
        InputError: If `images` is not 4-dimensional, `tile` is out of range, or the number of generators is not B.
    """
    row_count, column_count = _compute_grid_shape(images, tile)
    rotations = (_sample_uniform(len(images), row_count * column_count, generator) * 4).long().flatten()
    tiles = _extract_tiles(images, tile)
    rotated_tiles = torch.empty_like(tiles)
    for quarter_turns in range(4):
        tile_indices = to_device((rotations == quarter_turns).nonzero().flatten(), images.device)
        rotated_tiles[tile_indices] = tiles[tile_indices].rot90(quarter_turns, dims=(2, 3))
    return _replace_tiles(images, rotated_tiles)


def infill(images: Tensor, tile: int, rate: float, generator: Generators = None) -> Tensor:
    """Replace a central rectangle of tiles with random tiles from outside it.

    Args:
        images: Images of shape (B, C, H, W).
        tile: Tile size in pixels, from 1 to min(H, W).
        rate: Fraction of the tiles to replace, from 0 to 1. The rectangle is rounded to whole rows and columns.
        generator: One generator, or one per image, which makes each output independent of the rest of the batch.
            Defaults to the global generator.

    Returns:
        A new tensor with the shape, dtype and device of `images`.

    Raises:
        InputError: If `images` is not 4-dimensional, `tile` or `rate` is out of range, the rectangle covers every
            tile, or the number of generators is not B.
    """
    row_count, column_count = _compute_grid_shape(images, tile)
    if not 0 <= rate <= 1:
        raise InputError(f"The infill rate must be from 0 to 1, got {rate}.")
    is_central = torch.zeros(row_count, column_count, dtype=torch.bool)
    is_central[_compute_central_slice(row_count, rate), _compute_central_slice(column_count, rate)] = True
    central_indices = is_central.flatten().nonzero().flatten()
    outer_indices = (~is_central).flatten().nonzero().flatten()
    batch_size, central_count, outer_count = len(images), len(central_indices), len(outer_indices)
    if outer_count == 0:
        raise InputError(
            f"Infill with rate={rate} replaces all {row_count} x {column_count} tiles, so no source tile remains. "
            "Reduce the rate or the tile size."
        )

    # Concatenate complete permutations, so that no source tile repeats until all have been used.
    permutation_count = math.ceil(central_count / outer_count)
    sort_keys = _sample_uniform(batch_size, permutation_count * outer_count, generator)
    permutations = sort_keys.view(batch_size, permutation_count, outer_count).argsort(dim=2)
    source_indices = torch.arange(row_count * column_count).repeat(batch_size, 1)
    source_indices[:, central_indices] = outer_indices[permutations.flatten(1)[:, :central_count]]
    return _gather_tiles(images, tile, source_indices)


def _compute_central_slice(tile_count: int, area_fraction: float) -> slice:
    """Return one axis of a centered rectangle that covers `area_fraction` of the grid."""
    length = round(tile_count * math.sqrt(area_fraction))
    start = (tile_count - length) // 2
    return slice(start, start + length)


def _compute_grid_shape(images: Tensor, tile_size: int) -> tuple[int, int]:
    """Return the row and column counts of complete tiles. Raise InputError if `images` or `tile_size` is invalid."""
    if images.ndim != 4:
        raise InputError(f"images must have shape (B, C, H, W), got {tuple(images.shape)}.")
    height, width = images.shape[2:]
    if not 1 <= tile_size <= min(height, width):
        raise InputError(f"tile={tile_size} must be from 1 to {min(height, width)} for {height} x {width} px images.")
    return height // tile_size, width // tile_size


def _sample_uniform(batch_size: int, sample_count: int, generator: Generators) -> Tensor:
    """Sample a CPU tensor (batch_size, sample_count) from U[0, 1)."""
    if isinstance(generator, Sequence):
        if len(generator) != batch_size:
            raise InputError(f"Expected one generator per image, got {len(generator)} for {batch_size} images.")
        samples = [_sample_uniform(1, sample_count, image_generator) for image_generator in generator]
        return torch.cat(samples) if samples else torch.empty(0, sample_count)
    device = generator.device if generator else "cpu"
    return torch.rand(batch_size, sample_count, generator=generator, device=device).cpu()


def _gather_tiles(images: Tensor, tile_size: int, source_indices: Tensor) -> Tensor:
    """Return a copy of `images` in which tile j of image i is the input's tile `source_indices[i, j]`."""
    batch_size, tile_count = source_indices.shape
    flat_indices = (source_indices + tile_count * torch.arange(batch_size)[:, None]).flatten()
    tiles = _extract_tiles(images, tile_size).index_select(0, to_device(flat_indices, images.device))
    return _replace_tiles(images, tiles)


def _view_as_tiles(images: Tensor, tile_size: int) -> Tensor:
    """Return a view (B, rows, columns, C, tile_size, tile_size) of the complete tiles of `images`."""
    row_count, column_count = _compute_grid_shape(images, tile_size)
    cropped = images[..., : row_count * tile_size, : column_count * tile_size]
    return (
        cropped.unflatten(3, (column_count, tile_size)).unflatten(2, (row_count, tile_size)).permute(0, 2, 4, 1, 3, 5)
    )


def _extract_tiles(images: Tensor, tile_size: int) -> Tensor:
    """Return the tiles (B * rows * columns, C, tile_size, tile_size) of `images` in row-major order."""
    return _view_as_tiles(images, tile_size).flatten(0, 2)


def _replace_tiles(images: Tensor, tiles: Tensor) -> Tensor:
    """Return a copy of `images` with its tiles overwritten by `tiles`, in the layout of `_extract_tiles`."""
    outputs = images.clone()
    output_tiles = _view_as_tiles(outputs, tiles.shape[-1])
    output_tiles.copy_(tiles.reshape(output_tiles.shape))
    return outputs
