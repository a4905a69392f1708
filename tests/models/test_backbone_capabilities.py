"""What `create_backbone` provides for models whose blocks it does not iterate over."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from vitproof import InputError
from vitproof.models.backbones import create_backbone
from vitproof.models.backbones.base import FeatureRequest
from vitproof.models.backbones.structure import find_layer_indices

TORCHVISION_MODELS = {
    "fc": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5),
    "heads.head": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5),
    "classifier.3": lambda: torchvision.models.mobilenet_v3_small(num_classes=5),
}


@pytest.mark.parametrize(
    ("architecture", "attention_width", "patch_size"),
    [
        ("eva02_base_patch14_224", 768, 14),
        ("vit_small_r26_s32_224", 384, 32),
        ("vit_large_patch14_xp_224", 1024, 14),
        ("vit_relpos_base_patch32_plus_rpn_256", 896, 32),
        ("xcit_nano_12_p8_224", 128, 8),
        ("naflexvit_base_patch16_gap", 768, 16),
        ("swinv2_cr_tiny_224", 768, None),
        ("pvt_v2_b0", 256, None),
        ("levit_128s", 384, None),
        ("resnet50_clip", None, None),
        ("convnext_atto", None, None),
    ],
)
def test_timm_width_and_patch_size_match_published_architecture(architecture, attention_width, patch_size):
    with torch.device("meta"):
        backbone = create_backbone(timm.create_model(architecture))
    assert (backbone.attention_width, backbone.patch_size) == (attention_width, patch_size)
    assert backbone.is_transformer == (attention_width is not None)


@pytest.mark.parametrize(
    ("architecture", "expected"), [("vit_b_32", (True, 32)), ("swin_t", (True, None)), ("resnet18", (False, None))]
)
def test_torchvision_transformers_are_recognized(architecture, expected):
    with torch.device("meta"):
        backbone = create_backbone(torchvision.models.get_model(architecture))
    assert (backbone.is_transformer, backbone.patch_size) == expected


@pytest.mark.parametrize("head_name", TORCHVISION_MODELS)
def test_torchvision_features_are_the_input_of_the_replaceable_head(head_name):
    model, images = TORCHVISION_MODELS[head_name]().eval(), torch.randn(2, 3, 32, 32)
    backbone = create_backbone(model)
    backbone.reset_head(7)
    output = backbone(images, FeatureRequest(features=True))
    head_inputs = []
    model.get_submodule(head_name).register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    assert output.logits.shape == (2, 7)
    assert torch.equal(output.logits, model(images))
    assert torch.equal(output.features, head_inputs[0])


def test_arbitrary_module_provides_logits_only():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 5)), torch.randn(2, 3, 4, 4)
    backbone = create_backbone(model)
    assert torch.equal(backbone(images).logits, model(images))
    assert not (backbone.has_features or backbone.has_tokens or backbone.has_blocks or backbone.get_heads())
    with pytest.raises(InputError, match="Cannot replace the head of Sequential"):
        backbone.reset_head(3)


def test_layer_indices_follow_torchvision_blocks():
    layer_indices = find_layer_indices(TORCHVISION_MODELS["heads.head"]())
    assert layer_indices["class_token"] == layer_indices["conv_proj.weight"] == 0
    assert layer_indices["encoder.pos_embedding"] == 0
    for block_index in range(2):
        assert {index for name, index in layer_indices.items() if f"layer_{block_index}." in name} == {block_index + 1}
    assert layer_indices["heads.head.weight"] == 2
