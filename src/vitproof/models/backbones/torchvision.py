"""The backbone of torchvision's classifiers."""

import copy
from typing import Any, override

from torch import Tensor, nn

from vitproof.models.backbones.base import LOGITS_ONLY, Backbone, BackboneOutput, FeatureRequest


class TorchvisionBackbone(Backbone):
    """Provides the head and the pre-logits of a torchvision classifier whose last layer is linear."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._head_name = list(dict(self.model.named_modules()))[-1]

    @classmethod
    @override
    def supports_model(cls, model: Any) -> bool:
        is_torchvision = type(model).__module__.startswith("torchvision.models.")
        return is_torchvision and isinstance(list(model.modules())[-1], nn.Linear)

    @property
    @override
    def has_features(self) -> bool:
        return True

    @override
    def __call__(self, images: Tensor, request: FeatureRequest = LOGITS_ONLY) -> BackboneOutput:
        if not request.features:
            return super().__call__(images)
        output = _copy_without_layer(self.model, self._head_name)(images)
        # In training mode, Inception and GoogLeNet also return the logits of their auxiliary heads.
        features = getattr(output, "logits", output)
        return BackboneOutput(self.get_class_head()(features), features)

    @override
    def get_heads(self) -> tuple[Any, ...]:
        return (self.model.get_submodule(self._head_name),)

    @override
    def reset_head(self, class_count: int) -> None:
        head = self.get_class_head()
        new_head = nn.Linear(head.in_features, class_count, bias=head.bias is not None).to(head.weight)
        self.model.set_submodule(self._head_name, new_head.train(head.training))


def _copy_without_layer(module: nn.Module, layer_name: str) -> nn.Module:
    """Return a copy of `module` that shares its weights, with an identity as the submodule `layer_name`."""
    if not layer_name:
        return nn.Identity()
    child_name, _, remaining_name = layer_name.partition(".")
    module_copy = copy.copy(module)
    child_copy = _copy_without_layer(module.get_submodule(child_name), remaining_name)
    module_copy._modules = module._modules | {child_name: child_copy}
    return module_copy
