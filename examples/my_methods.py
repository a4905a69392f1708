"""A custom negative view and a custom diversity measure, referenced by examples/my_recipe.yaml."""

import torch

from vitproof import diversity, patches


def shuffle_and_rotate(images, tile, generator=None):
    """Shuffle and rotate the tiles of normalized `images` (B, 3, H, W), and return the same shape."""
    return patches.rotate(patches.shuffle(images, tile, generator), tile, generator)


def worst_pair(vectors):
    """Return the maximum pairwise cosine similarity (...) within each set of `vectors` (..., N, D)."""
    unit_vectors = diversity.unit(vectors)
    return torch.triu(unit_vectors @ unit_vectors.mT, diagonal=1).amax(dim=(-2, -1))
