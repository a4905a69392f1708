import itertools
from collections import Counter

import pytest
import torch

from vitproof import InputError, patches
from vitproof.config.schema import NegativeConfig
from vitproof.objective.negative import NegativeViewSampler

VIEW_FUNCTIONS = {
    "shuffle": patches.shuffle,
    "rotate": patches.rotate,
    "infill": lambda images, tile, generator=None: patches.infill(images, tile, 0.25, generator),
}


def create_index_images(batch_size, height, width):
    """Create images whose values are their flat indices, so that an output value identifies its source."""
    return torch.arange(batch_size * 3 * height * width, dtype=torch.float64).view(batch_size, 3, height, width)


def split_into_tiles(image, tile_size):
    """Return a view of each complete tile of `image` (C, H, W), by (row, column) index."""
    row_count, column_count = image.shape[1] // tile_size, image.shape[2] // tile_size
    return {
        (row, column): image[:, row * tile_size : (row + 1) * tile_size, column * tile_size : (column + 1) * tile_size]
        for row, column in itertools.product(range(row_count), range(column_count))
    }


def infer_tile_mapping(image, view, tile_size):
    """Map each tile index of `view` to its source index in `image` and its rotation in quarter turns."""
    sources_by_content = {
        tuple(tile.rot90(rotation, (1, 2)).flatten().tolist()): (index, rotation)
        for index, tile in split_into_tiles(image, tile_size).items()
        for rotation in range(4)
    }
    return {
        index: sources_by_content[tuple(tile.flatten().tolist())]
        for index, tile in split_into_tiles(view, tile_size).items()
    }


def apply_tile_mapping(image, mapping, tile_size):
    output, tiles = image.clone(), split_into_tiles(image, tile_size)
    for (row, column), (source_index, rotation) in mapping.items():
        top, left = row * tile_size, column * tile_size
        output[:, top : top + tile_size, left : left + tile_size] = tiles[source_index].rot90(rotation, (1, 2))
    return output


@pytest.mark.parametrize("name", VIEW_FUNCTIONS)
@pytest.mark.parametrize(("height", "width", "tile_size"), [(32, 32, 8), (24, 40, 8), (37, 29, 7), (12, 12, 2)])
def test_values_and_gradients_match_per_tile_reference(name, height, width, tile_size):
    images = create_index_images(3, height, width).requires_grad_()
    actual = VIEW_FUNCTIONS[name](images, tile_size)
    mappings = [infer_tile_mapping(image, view, tile_size) for image, view in zip(images, actual, strict=True)]
    expected = torch.stack(
        [apply_tile_mapping(image, mapping, tile_size) for image, mapping in zip(images, mappings, strict=True)]
    )
    assert torch.equal(actual, expected)
    assert torch.equal(images, create_index_images(3, height, width))
    assert not mappings[0] == mappings[1] == mappings[2]
    grad_outputs = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, images, grad_outputs), torch.autograd.grad(expected, images, grad_outputs)
    )
    for mapping in mappings:
        if name == "shuffle":
            assert sorted(mapping.values()) == [(index, 0) for index in mapping]
        if name == "rotate":
            assert all(source_index == index for index, (source_index, _) in mapping.items())


def test_infill_replaces_published_central_region_with_distinct_outer_tiles():
    images = create_index_images(1, 48, 48)
    mapping = infer_tile_mapping(images[0], patches.infill(images, 2, 0.25)[0], 2)
    central_indices = set(itertools.product(range(6, 18), repeat=2))
    assert {index for index, (source_index, _) in mapping.items() if source_index != index} == central_indices
    sources = {mapping[index] for index in central_indices}
    assert len(sources) == 144
    assert all(source_index not in central_indices and rotation == 0 for source_index, rotation in sources)


def test_infill_reuses_outer_tiles_evenly_at_high_rate():
    images = create_index_images(1, 20, 20)
    mapping = infer_tile_mapping(images[0], patches.infill(images, 2, 0.64)[0], 2)
    source_counts = Counter(source_index for index, (source_index, _) in mapping.items() if source_index != index)
    assert (len(source_counts), source_counts.total(), set(source_counts.values())) == (36, 64, {1, 2})


def test_permutations_and_rotations_are_uniformly_distributed():
    images = create_index_images(1, 2, 6).expand(3000, -1, -1, -1)
    for view_function, outcome_count in ((patches.shuffle, 6), (patches.rotate, 64)):
        _, actual_counts = view_function(images, 2).flatten(1).unique(dim=0, return_counts=True)
        expected_count = 3000 / outcome_count
        assert len(actual_counts) == outcome_count
        assert (actual_counts - expected_count).abs().max() < 4.5 * expected_count**0.5


@pytest.mark.parametrize("name", VIEW_FUNCTIONS)
def test_per_image_generators_make_output_independent_of_batch(name):
    images = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    actual = VIEW_FUNCTIONS[name](images, 8, [torch.Generator().manual_seed(seed) for seed in range(4)])
    expected = VIEW_FUNCTIONS[name](images[2:3], 8, torch.Generator().manual_seed(2))
    assert actual.dtype == torch.uint8
    assert torch.equal(actual[2:3], expected)


@pytest.mark.parametrize(
    "create_view",
    [
        lambda images: patches.shuffle(images, 0),
        lambda images: patches.rotate(images, 33),
        lambda images: patches.rotate(images[0], 8),
        lambda images: patches.infill(images, 8, 1.0),
        lambda images: patches.infill(images, 8, -0.1),
    ],
)
def test_invalid_argument_raises_input_error(create_view):
    with pytest.raises(InputError):
        create_view(torch.zeros(1, 3, 32, 32))


def test_view_type_and_tile_size_are_sampled_per_image():
    images = create_index_images(40, 16, 16)
    views = NegativeViewSampler(NegativeConfig(views=("shuffle", "rotate"), tiles=(2, 4)), 8)(images)
    actual = set()
    for image, view in zip(images, views, strict=True):
        for tile_size in (4, 2):
            try:
                mapping = infer_tile_mapping(image, view, tile_size)
            except KeyError:
                continue
            actual.add(("rotate" if any(rotation for _, rotation in mapping.values()) else "shuffle", tile_size))
            break
    assert actual == set(itertools.product(("shuffle", "rotate"), (2, 4)))


def test_empty_batch_accepts_empty_generator_list():
    images = torch.zeros(0, 3, 8, 16)
    assert patches.shuffle(images, 2, generator=[]).shape == images.shape
    assert patches.rotate(images, 2, generator=[]).shape == images.shape
    assert patches.infill(images, 2, 0.25, generator=[]).shape == images.shape
