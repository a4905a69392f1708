import pytest
import timm
import torch
from samples import create_tiny_model

from vitproof import InputError, Objective


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("vit_tiny_patch16_224", "vit-small"),
        ("vit_large_patch16_224", "vit-base"),
        ("deit_small_distilled_patch16_224", "deit-small"),
        ("deit_base_patch16_224", "deit-base"),
        ("swin_tiny_patch4_window7_224", "swin-small"),
        ("swin_base_patch4_window7_224", "swin-base"),
        ("swinv2_base_window8_256", "swin-base"),
        ("eva02_small_patch14_224", "vit-small"),
        ("vit_base_patch16_dinov3", "vit-base"),
        ("convnext_tiny", "swin-small"),
    ],
)
def test_auto_resolves_to_nearest_preset(architecture, expected):
    with torch.device("meta"):
        assert Objective(timm.create_model(architecture, num_classes=5), "diverse").diversity_preset == expected


def test_auto_rejects_model_without_transformer_blocks():
    with pytest.raises(InputError, match=r"requires the blocks.*test_resnet"):
        Objective(timm.create_model("test_resnet"), "diverse")


def test_auto_enables_only_token_terms_on_convnext():
    expected = {"cross_entropy": 1, "diversity_mixing": 1e-3, "diversity_within": 0.9}
    assert Objective(create_tiny_model("convnext"), "diverse").term_weights == expected


@pytest.mark.parametrize(
    "setting", [{"attention": 1}, {"across": 1}, {"weights": 1}, {"preset": "swin-small"}], ids=str
)
def test_explicit_term_on_blocks_is_rejected_on_convnext(setting):
    with pytest.raises(InputError, match=r"term requires the blocks.*convnext_tiny"):
        Objective(create_tiny_model("convnext"), "diverse", diversity=setting)
