"""A recipe's augmentation policy, followed by normalization."""

from torch import Generator, Tensor

from vitproof.augment.composition import apply_primitives
from vitproof.augment.policies import augmix, randaugment
from vitproof.config.schema import Recipe
from vitproof.preprocessing import Preprocessing


class AugmentationPipeline:
    """Turns cropped uint8 batches into model inputs, as `recipe` and `preprocessing` specify."""

    def __init__(self, recipe: Recipe, preprocessing: Preprocessing) -> None:
        self.augment_config, self.primitives_config = recipe.augment, recipe.primitives
        self.preprocessing = preprocessing

    def __call__(self, images: Tensor, labels: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Augment and normalize uint8 `images` (B, C, H, W) with `labels` (B,), sampling from the CPU `generator`.

        Returns:
            float32 images (B', C, H, W) and their labels (B',). B' exceeds B if the primitives repeat clean images.
        """
        config = self.augment_config
        if config.policy == "primitives":
            images, labels = apply_primitives(images, labels, self.primitives_config, generator)
        elif config.policy == "randaugment":
            images = randaugment(
                images, config.operations, config.magnitude, generator=generator, limit_by_aspect_ratio=True
            )
        elif config.policy == "augmix":
            images = augmix(images, config.severity, generator=generator, limit_by_aspect_ratio=True)
        return self.preprocessing.normalize(images), labels
