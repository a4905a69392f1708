"""Synthetic JPEG files and randomly initialized models, so that the benchmarks need no download."""

import io
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from timm.models._hub import save_for_hf

CLASS_NAMES = [f"class{index}" for index in range(8)]


def generate_jpeg(seed: int, size: tuple[int, int]) -> bytes:
    """Encode low-frequency color plus pixel noise. At 500 x 375 px, the file size is typical of ImageNet."""
    rng = np.random.default_rng(seed)
    background = Image.fromarray(rng.integers(20, 236, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
    image = np.asarray(background) + rng.integers(0, 20, (size[1], size[0], 1), np.uint8)
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue()


def write_images(directory: Path, image_count: int, size: tuple[int, int] = (500, 375)) -> Path:
    """Write `image_count` JPEG files of `size` (width, height) to class directories below `directory`."""
    encoded_images = [generate_jpeg(seed, size) for seed in range(min(image_count, 8 if size[0] > 1000 else 64))]
    for index in range(image_count):
        path = directory / CLASS_NAMES[index % len(CLASS_NAMES)] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        # Decoders ignore trailing bytes, which give each file a distinct content hash.
        path.write_bytes(encoded_images[index % len(encoded_images)] + f"{directory.name}{index}".encode())
    return directory


def write_model(directory: Path, model_name: str, image_size: int | None = None) -> Path:
    """Save the timm model `model_name` to `directory`, with random weights and a head for CLASS_NAMES."""
    model = timm.create_model(model_name, num_classes=len(CLASS_NAMES))
    if image_size and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(image_size, image_size))
    data_config = {"input_size": (3, image_size, image_size)} if image_size else None
    save_for_hf(model, directory, {"label_names": CLASS_NAMES}, safe_serialization=True, data_config=data_config)
    return directory
