"""PyTorch `Dataset` instances, and torchvision datasets by name."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitproof.data.decoding import UnreadableImageError
from vitproof.data.image_set import ImageSet, Splits
from vitproof.errors import InputError
from vitproof.label_map import LabelIndex, resolve_class_list

_TRAIN_FLAG_ARGUMENTS = {"train": {"train": True}, "test": {"train": False}}
_SPLIT_NAME_ARGUMENTS = {"train": {"split": "train"}, "test": {"split": "test"}}
# The class in torchvision.datasets, and its keyword arguments for each split.
TORCHVISION_DATASETS: dict[str, tuple[str, dict[str, Any]]] = {
    "cifar10": ("CIFAR10", _TRAIN_FLAG_ARGUMENTS),
    "cifar100": ("CIFAR100", _TRAIN_FLAG_ARGUMENTS),
    "mnist": ("MNIST", _TRAIN_FLAG_ARGUMENTS),
    "fashion_mnist": ("FashionMNIST", _TRAIN_FLAG_ARGUMENTS),
    "stl10": ("STL10", _SPLIT_NAME_ARGUMENTS),
    "food101": ("Food101", _SPLIT_NAME_ARGUMENTS),
    "dtd": ("DTD", _SPLIT_NAME_ARGUMENTS | {"val": {"split": "val"}}),
    "oxford_pets": ("OxfordIIITPet", _SPLIT_NAME_ARGUMENTS | {"train": {"split": "trainval"}}),
    "imagenette": ("Imagenette", {split: {"split": split, "size": "320px"} for split in ("train", "val")}),
}


def open_torchvision_dataset(name: str) -> Splits:
    """Return the splits of `name`, a key of `TORCHVISION_DATASETS`. Indexing a split downloads it if necessary."""
    from torchvision import datasets  # Importing torchvision takes seconds, and other sources do not need it.

    class_name, arguments_by_split = TORCHVISION_DATASETS[name]
    root = Path(torch.hub.get_dir()).parent / "datasets"

    def read_split(split: str) -> ImageSet:
        try:
            dataset = getattr(datasets, class_name)(root, download=True, **arguments_by_split[split])
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot download {name} to {root}: {error}. Check the network, or pass a local directory."
            ) from None
        return read_dataset(dataset, f"{name} ({split})")

    return {split: functools.partial(read_split, split) for split in arguments_by_split}


def read_dataset(dataset: Any, origin: str | None = None) -> ImageSet:
    """Index a map-style dataset.

    Args:
        dataset: Its samples are (image, label) pairs or dictionaries with the keys "image" and "label". Its `wnids` or
            `classes` attribute, if present, names the integer labels.
        origin: Name of the set in messages and results. Defaults to the name of the dataset's type.

    Raises:
        InputError: If `dataset` is empty, or lacks `__len__` or `__getitem__`.
    """
    origin = origin or type(dataset).__name__
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"data must be a path, a name, or a Dataset with __len__ and __getitem__, not {origin}.")
    labels = getattr(dataset, "targets", None)
    if labels is None or getattr(dataset, "target_transform", None):
        labels = [_get_sample(dataset, index)[1] for index in range(len(dataset))]
    class_names = _get_class_names(dataset)
    label_names = [
        label if isinstance(label, str) else class_names[int(label)] if class_names else LabelIndex(int(label))
        for label in labels
    ]
    names = (f"#{index}" for index in range(len(label_names)))
    images = ImageSet.from_label_names(origin, _DatasetReader(dataset), names, label_names)
    return dataclasses.replace(images, is_thread_safe=False)


def _get_class_names(dataset: Any) -> Sequence[str] | None:
    if isinstance(dataset, torch.utils.data.Subset):
        return _get_class_names(dataset.dataset)
    if getattr(dataset, "target_transform", None):
        return None  # Transformed labels do not index `classes`.
    class_names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    return None if class_names is None else resolve_class_list(tuple(map(str, class_names)))


def _get_sample(dataset: Any, index: int) -> Sequence[Any]:
    """Return sample `index` of `dataset` as (image, label)."""
    sample = dataset[index]
    return (sample["image"], sample["label"]) if isinstance(sample, dict) else sample


@dataclass(frozen=True, eq=False)
class _DatasetReader:
    """Reads the images of `dataset`, and converts (C, H, W) tensors and (H, W[, C]) arrays to PIL images."""

    dataset: Any

    def __call__(self, row: int) -> Image.Image:
        image = _get_sample(self.dataset, row)[0]
        if isinstance(image, Image.Image):
            return image
        from torchvision.transforms.v2.functional import to_pil_image

        if not isinstance(image, torch.Tensor):
            image = torch.from_numpy(np.atleast_3d(image).copy()).permute(2, 0, 1)
        if image.is_floating_point():
            if image.min() < 0 or image.max() > 1:
                raise UnreadableImageError("already normalized; remove the Dataset's transform, the model supplies it")
            image = (image * 255).round().byte()
        return to_pil_image(image)
