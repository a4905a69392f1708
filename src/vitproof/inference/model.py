"""The interface between the evaluator and a model."""

from abc import ABC, abstractmethod

from torch import Tensor

from vitproof.label_map import LabelMap
from vitproof.models.base import BaseClassifier
from vitproof.preprocessing import Preprocessing
from vitproof.runtime.device import DeviceContext

# At 224 px. A CPU is fastest when the activations fit its cache, and an accelerator when the batch saturates it.
_CPU_BATCH_SIZE = 16
_ACCELERATOR_BATCH_SIZE = 128
_MAX_DEFAULT_BATCH_SIZE = 256


class InferenceModel(ABC):
    """Runs `classifier` on batches of `batch_size` images. By default, `batch_size` follows the input size."""

    def __init__(
        self, classifier: BaseClassifier, device_context: DeviceContext, batch_size: int | None = None
    ) -> None:
        self.classifier, self.device_context = classifier, device_context
        self.batch_size = batch_size or get_default_batch_size(classifier.preprocessing, device_context)

    @property
    def label_map(self) -> LabelMap:
        """The class name of each output."""
        return self.classifier.label_map

    @property
    def preprocessing(self) -> Preprocessing:
        """The evaluation transform, including the input size."""
        return self.classifier.preprocessing

    @abstractmethod
    def cast_weights(self) -> None:
        """Cast the weights in place to the precision of `device_context`, where that leaves the outputs unchanged."""

    @abstractmethod
    def compute_logits(self, images: Tensor) -> Tensor:
        """Return float32 logits (B, K) on the CPU for resized and cropped uint8 `images` (B, C, H, W)."""


def get_default_batch_size(preprocessing: Preprocessing, device_context: DeviceContext) -> int:
    """Return a batch size that suits the input size of `preprocessing` on the device of `device_context`."""
    reference_batch_size = _CPU_BATCH_SIZE if device_context.device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
    return min(max(round(reference_batch_size * 224**2 / preprocessing.size.area), 1), _MAX_DEFAULT_BATCH_SIZE)
