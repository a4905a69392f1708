"""Conversion of Hugging Face ViT, DeiT and DINOv2 checkpoints to timm models, without executing their code."""

import dataclasses
from typing import Any

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.data import resolve_data_config
from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn

from vitproof.config.image_size import ImageSize
from vitproof.errors import InputError, format_truncated_list
from vitproof.models.huggingface.key_mapping import ACTIVATION_NAMES, convert_state_dict_to_timm
from vitproof.models.metadata import compute_crop_pct
from vitproof.models.repository import Repository
from vitproof.models.request import LoadedModule, LoadRequest
from vitproof.models.timm_models import describe_timm_model

PROCESSOR_CONFIG_FILE = "preprocessor_config.json"

# The size variant of each architecture is arbitrary, since the checkpoint's config overrides every dimension.
_TIMM_ARCHITECTURES = {
    "vit": "vit_base_patch16_224",
    "deit": "deit_base_distilled_patch16_224",
    "dinov2": "vit_base_patch14_dinov2",
}


def find_conversion_obstacle(config: dict[str, Any]) -> str | None:
    """Return the entry of a checkpoint's `config` that prevents its conversion, as "key=value", or None."""
    if config.get("model_type") not in _TIMM_ARCHITECTURES:
        key = "model_type"
    elif config.get("use_swiglu_ffn"):
        key = "use_swiglu_ffn"
    elif config.get("hidden_act") not in ACTIVATION_NAMES:
        key = "hidden_act"
    else:
        return None
    return f"{key}={config.get(key)!r}"


def convert_checkpoint(repository: Repository, config: dict[str, Any], request: LoadRequest) -> LoadedModule:
    """Create a timm model that computes the same logits as the checkpoint in `repository`, which has `config`.

    With `request.for_training`, omit the LayerNorm epsilon and DINOv2's classification head. timm's config.json can
    record neither, and a run must load in timm exactly as it was trained.

    Raises:
        InputError: If the preprocessing is unsupported, or if a file or a weight is missing.
    """
    processor_config = repository.read_json(PROCESSOR_CONFIG_FILE)
    data_config = _convert_processor_config(request.name, processor_config, config)
    model = _create_model(repository, config, data_config, request)
    metadata = describe_timm_model(model, request.name)
    if processor_config is None:
        hint = f"Or save its image processor as {PROCESSOR_CONFIG_FILE}."
        metadata = dataclasses.replace(metadata, mean=None, std=None, hint=hint)
    elif "pretrained_cfg" not in processor_config:
        metadata = dataclasses.replace(metadata, floors_crop_offset=True)
    return LoadedModule(model, metadata)


def _create_model(
    repository: Repository, config: dict[str, Any], data_config: dict[str, Any], request: LoadRequest
) -> nn.Module:
    name, pretrained, for_training = request.name, request.pretrained, request.for_training
    model_type = config["model_type"]
    state_dict = _load_timm_state_dict(repository) if pretrained else {}
    if model_type == "dinov2" and for_training:
        state_dict = {key: tensor for key, tensor in state_dict.items() if not key.startswith("head.")}
    class_count = len(state_dict.get("head.bias", ()))
    hidden_size = config["hidden_size"]
    model: Any = timm.create_model(
        _TIMM_ARCHITECTURES[model_type],
        pretrained_cfg_overlay=data_config | {"label_names": _get_class_names(config, class_count)},
        img_size=data_config["input_size"][1:],
        patch_size=config["patch_size"],
        embed_dim=hidden_size,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=config["mlp_ratio"] if model_type == "dinov2" else config["intermediate_size"] / hidden_size,
        qkv_bias=config.get("qkv_bias", True),
        act_layer=ACTIVATION_NAMES[config["hidden_act"]],
        num_classes=class_count,
        **{"in_chans": data_config["input_size"][0]} | request.model_arguments,
    )
    if not pretrained:
        return model

    if model_type == "deit" and class_count and "head_dist.bias" not in state_dict:
        # timm averages the logits of two heads, but this checkpoint has only the head of the class token.
        for parameter_name in ("weight", "bias"):
            state_dict[f"head_dist.{parameter_name}"] = torch.zeros_like(state_dict[f"head.{parameter_name}"])
            state_dict[f"head.{parameter_name}"] = 2 * state_dict[f"head.{parameter_name}"]
    if model_type == "dinov2" and class_count:
        model.attn_pool, model.pool_include_prefix = _ClassTokenAndMeanPool(), True
        model.head = nn.Linear(2 * hidden_size, class_count)
    patch_weight, channel_count = state_dict.get("patch_embed.proj.weight"), model.patch_embed.proj.in_channels
    if patch_weight is not None and patch_weight.shape[1] != channel_count:
        state_dict["patch_embed.proj.weight"] = adapt_input_conv(channel_count, patch_weight)
    state_dict["pos_embed"] = resample_abs_pos_embed(
        state_dict["pos_embed"],
        list(model.patch_embed.grid_size),
        [length // config["patch_size"] for length in ImageSize.parse(config["image_size"])],
        num_prefix_tokens=model.num_prefix_tokens,
        antialias=False,
    )
    if missing_keys := model.load_state_dict(state_dict, strict=False).missing_keys:
        raise InputError(
            f"{name} is missing weights that its config.json requires: {format_truncated_list(missing_keys, 3)}. "
            "Download or save the checkpoint again."
        )
    if not for_training:
        for module in model.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = config["layer_norm_eps"]
    return model


class _ClassTokenAndMeanPool(nn.Module):
    """The pooling of DINOv2's classification head."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Concatenate the class token and the mean patch token of `tokens` (B, N, D) to (B, 2 * D)."""
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)


def _load_timm_state_dict(repository: Repository) -> dict[str, Tensor]:
    """Load the single or sharded weight files of a checkpoint as a float32 state dictionary with timm's keys."""
    checkpoint = {key: tensor.float() for path in repository.fetch_weights() for key, tensor in load_file(path).items()}
    return convert_state_dict_to_timm(checkpoint)


def _get_class_names(config: dict[str, Any], class_count: int) -> list[str]:
    names_by_index = config.get("id2label", {})
    return [str(names_by_index.get(str(index), f"LABEL_{index}")) for index in range(class_count)]


def _convert_processor_config(name: str, config: dict[str, Any] | None, model_config: dict[str, Any]) -> dict[str, Any]:
    """Translate the image processor `config` of the checkpoint `name` to a timm data config.

    Without a `config`, the whole image is resized bilinearly to the size in `model_config`.
    """
    whole_image_config: dict[str, Any] = {
        "size": ImageSize.parse(model_config["image_size"])._asdict(),
        "do_center_crop": False,
        "resample": Image.Resampling.BILINEAR,
    }
    config = whole_image_config if config is None else config
    if "pretrained_cfg" in config:  # TimmWrapperImageProcessor applies timm's own transform.
        return resolve_data_config(config["pretrained_cfg"])
    model_type, channel_count = model_config["model_type"], model_config.get("num_channels", 3)
    resize_setting = config.get("size", model_config["image_size"])
    crop_setting = config.get("crop_size") if config.get("do_center_crop", model_type != "vit") else None
    resize_size = _parse_size(resize_setting, name)
    input_size = _parse_size(crop_setting or resize_setting, name)
    keeps_aspect_ratio = (
        "shortest_edge" in resize_setting if isinstance(resize_setting, dict) else model_type == "dinov2"
    )
    if keeps_aspect_ratio and not input_size.is_square:
        raise InputError(
            f"The {PROCESSOR_CONFIG_FILE} of {name} resizes the shortest edge before a crop of {input_size} px, "
            "which timm cannot express. Set its size to a height and a width."
        )
    if (crop_pct := compute_crop_pct(input_size, resize_size)) is None:
        raise InputError(
            f"The {PROCESSOR_CONFIG_FILE} of {name} resizes to {resize_size} px and crops {input_size} px, which timm "
            "cannot express. Give its size and crop_size the same aspect ratio."
        )

    mean, std = _parse_mean_and_std(config, channel_count)
    default_resampling = Image.Resampling.BILINEAR if model_type == "vit" else Image.Resampling.BICUBIC
    return {
        "input_size": (channel_count, *input_size),
        "mean": mean,
        "std": std,
        "interpolation": Image.Resampling(config.get("resample", default_resampling)).name.lower(),
        "crop_pct": crop_pct,
        "crop_mode": "center" if keeps_aspect_ratio else "squash",
    }


def _parse_mean_and_std(config: dict[str, Any], channel_count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the per-channel mean and standard deviation of an image processor `config`, on a scale from 0 to 1."""
    max_pixel_value = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    is_normalized = config.get("do_normalize", True)
    statistics = (config.get("image_mean", 0.5), config.get("image_std", 0.5)) if is_normalized else (0.0, 1.0)
    mean, std = (
        torch.tensor(statistic, dtype=torch.float64).expand(channel_count) / max_pixel_value for statistic in statistics
    )
    return tuple(mean.tolist()), tuple(std.tolist())


def _parse_size(size: int | list[int] | dict[str, int], name: str) -> ImageSize:
    """Return an image processor's `size`. Raise InputError if it has different bounds instead of a height and width."""
    if not isinstance(size, dict):
        return ImageSize.parse(size)
    if size.get("height") and size.get("width"):
        return ImageSize(size["height"], size["width"])
    lengths = {length for length in size.values() if length}
    if len(lengths) != 1:
        raise InputError(
            f"The {PROCESSOR_CONFIG_FILE} of {name} has the image size {size}, but vitproof requires a fixed size. "
            "Set a height and a width."
        )
    return ImageSize.parse(lengths.pop())
