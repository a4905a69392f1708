"""Conversion of a timm ViT or distilled DeiT to a Hugging Face checkpoint."""

from typing import Any

import torch
from timm.layers import Mlp, get_act_layer
from timm.models.deit import VisionTransformerDistilled
from torch import Tensor, nn

from vitproof.errors import InputError, format_truncated_list
from vitproof.models.backbones import create_backbone
from vitproof.models.backbones.vit import VitBackbone
from vitproof.models.classifier import Classifier
from vitproof.models.huggingface.key_mapping import ACTIVATION_NAMES, convert_state_dict_from_timm
from vitproof.preprocessing import LUMA_WEIGHTS

_TRANSFORMERS_ARCHITECTURES = {"vit": "ViTForImageClassification", "deit": "DeiTForImageClassificationWithTeacher"}
_ACTIVATION_NAMES_BY_TYPE = {nn.GELU: "gelu"} | {
    get_act_layer(timm_name): checkpoint_name for checkpoint_name, timm_name in ACTIVATION_NAMES.items()
}


def convert_to_checkpoint(classifier: Classifier) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the contents of config.json and model.safetensors for `classifier`.

    The checkpoint always takes RGB, because `transformers.pipeline` converts every image to that. For a grayscale
    model, the patch embedding includes the conversion.

    Raises:
        InputError: If transformers has no equivalent of the model's architecture.
    """
    _require_convertible_model(classifier)
    model, class_names = classifier.model, classifier.label_map.display_names
    model_type = "deit" if isinstance(model, VisionTransformerDistilled) else "vit"
    block = model.blocks[0]
    config = {
        "model_type": model_type,
        "architectures": [_TRANSFORMERS_ARCHITECTURES[model_type]],
        "image_size": classifier.preprocessing.size.to_setting(),
        "patch_size": model.patch_embed.patch_size[0],
        "hidden_size": model.embed_dim,
        "num_hidden_layers": len(model.blocks),
        "num_attention_heads": block.attn.num_heads,
        "intermediate_size": block.mlp.fc1.out_features,
        "hidden_act": _ACTIVATION_NAMES_BY_TYPE[type(block.mlp.act)],
        "layer_norm_eps": model.norm.eps,
        "qkv_bias": block.attn.qkv.bias is not None,
        "id2label": dict(enumerate(class_names)),
        "label2id": {class_name: index for index, class_name in enumerate(class_names)},
    }
    if classifier.bit_depth:
        config["bit_depth"] = classifier.bit_depth
    state_dict = model.state_dict()
    if classifier.preprocessing.channel_count == 1:
        state_dict["patch_embed.proj.weight"] = state_dict["patch_embed.proj.weight"] * torch.tensor(LUMA_WEIGHTS).view(
            3, 1, 1
        )
    return config, convert_state_dict_from_timm(state_dict, model_type)


def _require_convertible_model(classifier: Classifier) -> None:
    backbone = create_backbone(classifier.model)
    if not isinstance(backbone, VitBackbone):
        reason = f"{backbone.name} is not a standard ViT or DeiT"
    elif unsupported_features := _find_unsupported_features(backbone):
        reason = f"ViTForImageClassification does not support {format_truncated_list(unsupported_features)}"
    else:
        return
    raise InputError(f"Cannot export {classifier.name} to transformers: {reason}. Use --format timm or onnx.")


def _find_unsupported_features(backbone: VitBackbone) -> list[str]:
    """Return a description of each architectural feature of `backbone` that `ViTForImageClassification` lacks."""
    model, block = backbone.model, backbone.get_blocks()[0]
    has_standard_mlp = type(block.mlp) is Mlp
    layers = [model.patch_embed.proj, block.attn.proj, *block.mlp.children()]
    optional_norms = (model.patch_embed.norm, model.fc_norm, block.attn.norm, getattr(block.mlp, "norm", None))
    feature_flags = {
        "register tokens": model.reg_token is not None,
        "layer scale": _is_enabled(block.ls1),
        "pooling over patch tokens": backbone.head_token_count is None,
        "tokens without a position embedding": model.no_embed_class or model.pos_embed is None,
        "a norm before the first block": _is_enabled(model.norm_pre),
        "query-key normalization": _is_enabled(block.attn.q_norm),
        "norms other than norm1, norm2 and the final norm": any(map(_is_enabled, optional_norms)),
        "a final norm other than LayerNorm": _is_enabled(model.norm) and not isinstance(model.norm, nn.LayerNorm),
        "a missing final norm": not _is_enabled(model.norm) and not _is_enabled(model.fc_norm),
        "layers without biases": any(getattr(layer, "bias", True) is None for layer in layers),
        "a gated MLP": not has_standard_mlp,
        "activations other than GELU and ReLU": (
            has_standard_mlp and type(block.mlp.act) not in _ACTIVATION_NAMES_BY_TYPE
        ),
    }
    return [description for description, is_present in feature_flags.items() if is_present]


def _is_enabled(layer: nn.Module | None) -> bool:
    return layer is not None and not isinstance(layer, nn.Identity)
