"""Wrappers that run an unmodified classifier and return its intermediate activations."""

from torch import nn

from vitproof.models.backbones.base import Backbone, get_uncompiled_model
from vitproof.models.backbones.convnext import ConvNextBackbone
from vitproof.models.backbones.swin import SwinBackbone, SwinV2Backbone
from vitproof.models.backbones.torchvision import TorchvisionBackbone
from vitproof.models.backbones.vit import BeitBackbone, EvaBackbone, NaFlexBackbone, VitBackbone

_BACKBONE_TYPES: tuple[type[Backbone], ...] = (
    VitBackbone,
    EvaBackbone,
    BeitBackbone,
    NaFlexBackbone,
    SwinBackbone,
    SwinV2Backbone,
    ConvNextBackbone,
    TorchvisionBackbone,
)


def create_backbone(model: nn.Module) -> Backbone:
    """Wrap `model` in the backbone of its architecture, or in the generic `Backbone` if there is none."""
    for backbone_type in _BACKBONE_TYPES:
        if backbone_type.supports_model(get_uncompiled_model(model)):
            return backbone_type(model)
    return Backbone(model)
