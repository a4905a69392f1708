"""The stored identity of a model: its preprocessing, and its fingerprint."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from vitproof.artifacts.record import Codec
from vitproof.config.image_size import ImageSize
from vitproof.preprocessing import Preprocessing

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"


def compute_model_fingerprint(
    class_names: tuple[str, ...], preprocessing: Preprocessing, weights: Iterable[Tensor]
) -> str:
    """Return a 16-digit hash of `class_names`, `preprocessing` and the bytes of `weights`.

    Audits and manifests store it, so the hashed header is part of the format.
    """
    fields = ", ".join(f"{key}={value!r}" for key, value in _encode_preprocessing(preprocessing).items())
    digest = hashlib.sha256(f"({class_names!r}, Preprocessing({fields}))".encode())
    for tensor in weights:
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def _encode_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    return {
        "size": preprocessing.size.to_setting(),
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_pct,
        "crop_mode": preprocessing.crop_mode,
    }


def _decode_preprocessing(content: Mapping[str, Any]) -> Preprocessing:
    return Preprocessing(
        size=ImageSize.parse(content["size"]),
        mean=tuple(content["mean"]),
        std=tuple(content["std"]),
        interpolation=content["interpolation"],
        crop_pct=content["crop_pct"],
        crop_mode=content["crop_mode"],
    )


PREPROCESSING_CODEC = Codec(_encode_preprocessing, _decode_preprocessing)
