"""Keyed seeds and generators, so that no random value depends on the values sampled before it.

The strings in a key select the random stream. Changing one changes validation splits, sample orders or audit inputs.
"""

import hashlib

import torch


def derive_seed(*key: int | str) -> int:
    """Return a 63-bit seed that depends only on `key`, in every process and on every platform.

    Args:
        *key: Integers and strings that identify the random stream, such as a base seed and an image index.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def create_generator(*key: int | str) -> torch.Generator:
    """Return a CPU generator seeded with `derive_seed(*key)`. Sampling on the CPU is device-independent."""
    return torch.Generator().manual_seed(derive_seed(*key))
