"""Label-preserving augmentation of uint8 image batches. No method applies an ImageNet-C corruption."""

from vitproof.augment.composition import primitives
from vitproof.augment.policies import augmix, randaugment

__all__ = ["augmix", "primitives", "randaugment"]
