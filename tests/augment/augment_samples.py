"""Seeded inputs for the augmentation tests."""

import torch


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_uniform_images(batch_size=6, height=20, width=28):
    return torch.randint(256, (batch_size, 3, height, width), dtype=torch.uint8, generator=create_generator(1))


def create_skewed_images(batch_size=4, height=37, width=52):
    """Create uint8 images whose channels each have a different value range and a skewed histogram."""
    generator = create_generator()
    offsets, scales = torch.rand(2, batch_size, 3, 1, 1, generator=generator)
    skewed_values = torch.rand(batch_size, 3, height, width, generator=generator) ** 2
    return (100 * offsets + (55 + 100 * scales) * skewed_values).byte()
