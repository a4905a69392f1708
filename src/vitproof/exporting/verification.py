"""The reference inputs and logits against which an export is verified."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from vitproof.errors import InputError
from vitproof.models.backbones import create_backbone
from vitproof.models.classifier import Classifier

# Relative to the largest absolute logit. Float32 kernels with different summation orders differ by about 1e-6.
_RELATIVE_TOLERANCE = 1e-3
# The (width, height) of each reference image, in multiples of the model's input size.
_IMAGE_SCALES = ((1.5, 1.5), (2.0, 1.5), (1.5, 2.5))


class ExportMismatchError(Exception):
    """An export cannot reproduce the model. The message is a clause that states the reason."""


@dataclass(frozen=True)
class ReferenceOutputs:
    """Synthetic images, and the inputs and logits that a classifier computes for them.

    Attributes:
        images: RGB images of upsampled noise, at three aspect ratios. For a grayscale model, they are gray.
        inputs: The preprocessed `images`, of shape (B, C, H, W).
        logits: The classifier's logits for `inputs`, of shape (B, K).
    """

    images: list[Image.Image]
    inputs: Tensor
    logits: Tensor

    @classmethod
    def from_classifier(cls, classifier: Classifier) -> Self:
        """Generate the images and run `classifier` on them. Raise InputError if a logit is infinite or NaN."""
        preprocessing, rng = classifier.preprocessing, np.random.default_rng(0)
        image_sizes = [
            (round(width_scale * preprocessing.size.width), round(height_scale * preprocessing.size.height))
            for width_scale, height_scale in _IMAGE_SCALES
        ]
        images = [Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize(size) for size in image_sizes]
        images = [preprocessing.convert_image(image).convert("RGB") for image in images]
        images_uint8 = torch.stack([pil_to_tensor(preprocessing.resize_and_crop(image)) for image in images])
        inputs = preprocessing.normalize(images_uint8)
        with torch.no_grad():
            logits = create_backbone(classifier.model)(inputs).logits
        if not logits.isfinite().all():
            raise InputError(
                f"The logits of {classifier.name} are not finite, so its weights have diverged. "
                "Train it again with a lower --lr."
            )
        return cls(images, inputs, logits)

    def verify_logits(self, logits: Tensor) -> float:
        """Return the maximum absolute difference between an export's `logits` (B, K) and the reference logits.

        Raises:
            ExportMismatchError: If the difference is NaN or exceeds the tolerance.
        """
        max_difference = (logits - self.logits).abs().max().item()
        tolerance = _RELATIVE_TOLERANCE * self.logits.abs().max().item()
        if not max_difference <= tolerance:
            raise ExportMismatchError(
                f"its logits differ from the model's by up to {max_difference:.2g}, "
                f"and the tolerance is {tolerance:.2g}"
            )
        return max_difference
