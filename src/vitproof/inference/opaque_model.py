"""Inference with an `OpaqueClassifier`."""

from torch import Tensor

from vitproof.errors import DivergedError
from vitproof.inference.model import InferenceModel
from vitproof.models.opaque import OpaqueClassifier


class OpaqueModel(InferenceModel):
    """Passes batches to `classifier` on the CPU. Views are still computed on the device."""

    classifier: OpaqueClassifier

    def cast_weights(self) -> None:
        """Do nothing, because the model chooses its own precision."""

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return float32 logits (B, K) on the CPU for uint8 `images` (B, C, H, W).

        Raises:
            InputError: If the model fails, or a score is not finite.
        """
        logits = self.classifier.compute_logits(self.preprocessing.normalize(images.cpu().contiguous()))
        if not logits.isfinite().all():
            raise DivergedError(f"{self.classifier.name} returned scores that are not finite. Check --mean and --std.")
        return logits
