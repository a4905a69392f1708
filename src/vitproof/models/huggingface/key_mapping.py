"""The mapping of state dictionary keys and activation names between Hugging Face checkpoints and timm.

Each table maps a Hugging Face name to its timm name.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

ACTIVATION_NAMES = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}

# These are the keys in checkpoint files, which stay the same when transformers renames its module attributes.
_BACKBONE_KEYS = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "embeddings.distillation_token": "dist_token",
    "encoder.layer": "blocks",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}
_HEAD_KEYS = {"classifier": "head"}
_DISTILLED_HEAD_KEYS = {"cls_classifier": "head", "distillation_classifier": "head_dist"}
_QKV_NAMES = ("query", "key", "value")


def convert_state_dict_to_timm(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the keys of a Hugging Face `checkpoint`, and concatenate its query, key and value tensors into qkv."""
    replacements = _BACKBONE_KEYS | _HEAD_KEYS | _DISTILLED_HEAD_KEYS
    state_dict = {
        _rename_key(re.sub(r"^(vit|deit|dinov2)\.", "", key), replacements): tensor
        for key, tensor in checkpoint.items()
    }
    for query_key in [key for key in state_dict if ".query." in key]:
        tensors = [state_dict.pop(query_key.replace("query", name)) for name in _QKV_NAMES]
        state_dict[query_key.replace("query", "qkv")] = torch.cat(tensors)
    return state_dict


def convert_state_dict_from_timm(state_dict: Mapping[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """Rename the keys of a timm `state_dict`, and split its qkv tensors into query, key and value.

    `model_type` is "vit", or "deit" for a distilled model with two classification heads.
    """
    head_keys = _DISTILLED_HEAD_KEYS if model_type == "deit" else _HEAD_KEYS
    replacements = {timm_key: checkpoint_key for checkpoint_key, timm_key in (_BACKBONE_KEYS | head_keys).items()}
    checkpoint: dict[str, Tensor] = {}
    for timm_key, tensor in state_dict.items():
        prefix = "" if timm_key.startswith("head") else f"{model_type}."
        checkpoint_key = prefix + _rename_key(timm_key, replacements)
        if ".qkv." in checkpoint_key:
            for name, chunk in zip(_QKV_NAMES, tensor.chunk(3), strict=True):
                checkpoint[checkpoint_key.replace("qkv", name)] = chunk
        else:
            checkpoint[checkpoint_key] = tensor
    return checkpoint


def _rename_key(key: str, replacements: Mapping[str, str]) -> str:
    """Apply `replacements` to `key` at word boundaries, preferring the longest match."""
    alternatives = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(rf"\b({alternatives})\b", lambda match: replacements[match[0]], key)
