"""Small models and datasets for the tests."""

import functools
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from timm.layers import Attention
from timm.models._hub import save_for_hf

_VIT_ARGUMENTS = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 3}
FAMILIES = {
    "plain": ("vit_tiny_patch16_224", _VIT_ARGUMENTS),
    "distilled": ("deit_tiny_distilled_patch16_224", _VIT_ARGUMENTS),
    "registers": (
        "vit_tiny_patch16_224",
        _VIT_ARGUMENTS | {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.5},
    ),
    "average_pool": ("vit_tiny_patch16_224", _VIT_ARGUMENTS | {"global_pool": "avg", "class_token": False}),
    "attention_pool": ("vit_tiny_patch16_224", _VIT_ARGUMENTS | {"global_pool": "map", "class_token": False}),
    "pre_norm": ("vit_tiny_patch16_224", _VIT_ARGUMENTS | {"pre_norm": True, "qk_norm": True}),
    # The token grids of size 16 and 8 are shifted, and padded to a multiple of window_size.
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "patch_size": 2, "window_size": 3, "embed_dim": 12, "depths": (2, 2), "num_heads": (2, 4)},
    ),
}
# A rotary embedding requires a head width that is a multiple of 4.
_EVA_ARGUMENTS = _VIT_ARGUMENTS | {"depth": 2, "num_heads": 2}
PUBLISHED_FAMILIES = {
    "dinov2": ("vit_small_patch14_reg4_dinov2", _EVA_ARGUMENTS),
    "dinov3": ("vit_small_patch16_dinov3", _EVA_ARGUMENTS),
    "eva02": ("eva02_tiny_patch14_224", _EVA_ARGUMENTS),
    "clip": ("vit_base_patch16_clip_quickgelu_224", _EVA_ARGUMENTS),
    "siglip": ("vit_base_patch16_siglip_224", _EVA_ARGUMENTS),
    "beit": ("beit_base_patch16_224", _EVA_ARGUMENTS),
    "swinv2": ("swinv2_tiny_window8_256", FAMILIES["swin"][1]),
}
_VARIANTS = {
    "attention_backend": ("vit_tiny_patch16_224", _EVA_ARGUMENTS | {"attn_backend": "sdpa"}),
    "gated": ("vit_tiny_patch16_224", _EVA_ARGUMENTS | {"attn_layer": functools.partial(Attention, gated=True)}),
    "eva02_attention_backend": ("eva02_tiny_patch14_224", _EVA_ARGUMENTS | {"attn_backend": "flex"}),
    "eva02_unfused": ("eva02_base_patch16_clip_224", _EVA_ARGUMENTS),
    "eva02_post_norm": ("eva02_enormous_patch14_clip_224", _EVA_ARGUMENTS),
    "dinov3_token_pool": ("vit_small_plus_patch16_dinov3_qkvb", _EVA_ARGUMENTS | {"global_pool": "token"}),
    "mixed_rope": ("vit_small_patch16_rope_mixed_224", _EVA_ARGUMENTS),
    "grouped_queries": ("vit_base_patch16_sapiens2", _EVA_ARGUMENTS | {"num_kv_heads": 1}),
    "beit_token_pool": (
        "beit_base_patch16_224",
        _EVA_ARGUMENTS | {"global_pool": "token", "use_shared_rel_pos_bias": True, "use_abs_pos_emb": True},
    ),
    "siglip_naflex": ("naflexvit_base_patch16_siglip", _EVA_ARGUMENTS),
}
TRANSFORMER_FAMILIES = FAMILIES | PUBLISHED_FAMILIES | _VARIANTS
_CONVNEXT_ARGUMENTS = {"depths": (1, 1, 2, 1), "dims": (8, 12, 16, 24), "ls_init_value": 0.5}
_MODEL_SPECS = TRANSFORMER_FAMILIES | {"convnext": ("convnext_tiny", _CONVNEXT_ARGUMENTS)}
_COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def create_tiny_model(family, num_classes=5, **model_arguments):
    """Create a model of `family` with weights larger than timm's initial ones, so that attention is not uniform."""
    architecture, default_arguments = _MODEL_SPECS[family]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        model = timm.create_model(architecture, num_classes=num_classes, **default_arguments | model_arguments)
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and "patch_embed" not in name:
                parameter.normal_(std=0.2)
    return model


def save_model(model, directory, **config):
    save_for_hf(model, directory, model_config=config, safe_serialization=True)
    return directory


def create_image(label, rng, size=(40, 36)):
    """Create a noisy image in the color that `label` names, or in gray."""
    noise = rng.normal(0, 25, (size[1], size[0], 3))
    return Image.fromarray((np.array(_COLORS.get(label, (128, 128, 128))) + noise).clip(0, 255).astype(np.uint8))


def encode_image(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def create_textured_image(rng, size=(96, 72)):
    """Create an image of smooth random blobs, which has the structure that a perceptual hash needs."""
    return Image.fromarray(rng.integers(0, 256, (9, 9, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_textured_directories(root, image_count, seed=0):
    rng = np.random.default_rng(seed)
    for label in ("a", "b"):
        (root / label).mkdir(parents=True)
        for index in range(image_count):
            create_textured_image(rng).save(root / label / f"{index}.png")
    return root


def write_class_directories(root, image_counts, seed=0, size=(40, 36)):
    rng = np.random.default_rng(seed)
    for label, image_count in image_counts.items():
        (root / label).mkdir(parents=True)
        for index in range(image_count):
            create_image(label, rng, size).save(root / label / f"{index}.png")
    return root


def write_parquet(path, image_directory, names=("red", "green", "blue"), label=None):
    """Write the images of `image_directory` to `path` in the Hugging Face layout. `label` overrides every label."""
    files = sorted(image_directory.glob("*/*.png"))
    table = pa.table(
        {
            "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
            "label": [names.index(file.parent.name) if label is None else label for file in files],
        }
    )
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=7)
    return path


def snapshot_directory(directory):
    """Return the content of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
