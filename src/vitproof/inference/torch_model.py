"""Inference with a `Classifier`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vitproof.errors import DivergedError
from vitproof.inference.model import InferenceModel
from vitproof.models.adapter import ModuleAdapter
from vitproof.models.backbones import create_backbone
from vitproof.models.backbones.base import FeatureRequest
from vitproof.models.classifier import Classifier
from vitproof.runtime.device import DeviceContext, to_device


class TorchModel(InferenceModel):
    """Moves `classifier` to the device, and runs it there."""

    classifier: Classifier

    def __init__(self, classifier: Classifier, device_context: DeviceContext, batch_size: int | None = None) -> None:
        super().__init__(classifier, device_context, batch_size)
        self.backbone = create_backbone(classifier.model.to(device_context.device))

    def cast_weights(self) -> None:
        """Cast in place the weights that autocast would otherwise cast in every call. The outputs are unchanged."""
        if isinstance(self.classifier.model, ModuleAdapter):
            return  # Its code may use the weights outside autocast.
        for module in self.classifier.model.modules():
            if type(module) in (nn.Linear, nn.Conv2d):
                module.to(self.device_context.dtype)

    @contextmanager
    def prepare_inputs(self, images: Tensor) -> Iterator[Tensor]:
        """Yield uint8 `images` (B, C, H, W) normalized and on the device, under autocast and without gradients."""
        inputs = self.preprocessing.normalize(to_device(images, self.device_context.device))
        with torch.no_grad(), self.device_context.autocast():
            yield inputs

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the float32 pre-logits (B, D) of `images` (B, C, H, W), on the CPU."""
        with self.prepare_inputs(images) as inputs:
            features = self.backbone(inputs, FeatureRequest(features=True)).features
        assert features is not None
        return features.float().cpu()

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return float32 logits (B, K) on the CPU for uint8 `images` (B, C, H, W).

        Raises:
            DivergedError: If a logit is not finite.
        """
        with self.prepare_inputs(images) as inputs:
            if not self.backbone.stages:
                inputs = inputs.contiguous(memory_format=torch.channels_last)
            logits = self.backbone(inputs).logits.float().cpu()
        if not logits.isfinite().all():
            is_fp16 = self.device_context.precision == "fp16"
            hint = "Try --precision fp32." if is_fp16 else "If it is being trained, lower --lr."
            raise DivergedError(f"{self.classifier.name} returned logits that are not finite. {hint}")
        return logits
