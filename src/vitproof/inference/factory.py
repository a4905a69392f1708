"""Selection of the `InferenceModel` and the precision for each kind of classifier."""

from vitproof.config.schema import RuntimeConfig
from vitproof.errors import InputError
from vitproof.inference.model import InferenceModel
from vitproof.inference.opaque_model import OpaqueModel
from vitproof.inference.torch_model import TorchModel
from vitproof.models.base import BaseClassifier
from vitproof.models.classifier import Classifier
from vitproof.models.opaque import OpaqueClassifier
from vitproof.runtime.device import DeviceContext

NATIVE_PRECISION = "native precision"
"""The recorded precision of a model that chooses its own."""


def create_inference_model(
    classifier: BaseClassifier, device_context: DeviceContext, batch_size: int | None = None
) -> InferenceModel:
    """Return the model that runs `classifier`. By default, `batch_size` follows the input size."""
    if isinstance(classifier, OpaqueClassifier):
        return OpaqueModel(classifier, device_context, batch_size)
    assert isinstance(classifier, Classifier)
    return TorchModel(classifier, device_context, batch_size)


def resolve_precision(classifier: BaseClassifier, config: RuntimeConfig, device_context: DeviceContext) -> str:
    """Return the precision in which `classifier` runs. Raise InputError if `config.precision` cannot apply to it."""
    if not isinstance(classifier, OpaqueClassifier):
        return device_context.precision
    if config.precision in ("bf16", "fp16"):
        raise InputError(
            f"{classifier.name} is {classifier.description}, which sets its own precision. Omit --precision."
        )
    return NATIVE_PRECISION
