"""Published benchmarks in their original layouts: ImageNet-1k, -A, -R and -C, and CIFAR-C."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from vitproof.corruptions import GROUPS, NAMES
from vitproof.data.image_set import ImageSet
from vitproof.data.sources import DataSource, is_demo
from vitproof.data.sources.directory import list_subdirectories, read_class_directories
from vitproof.errors import InputError
from vitproof.label_map import LabelMap, get_imagenet_ids

CIFAR10_CLASS_NAMES = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100_CLASS_NAMES = (
    "apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can "
    "castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin "
    "elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster "
    "man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck "
    "pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk "
    "skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger "
    "tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm"
)

_CIFAR_IMAGE_SHAPE = (32, 32, 3)
_CIFAR_IMAGE_BYTES = 32 * 32 * 3
_SEVERITY_COUNT = 5


@dataclass(frozen=True)
class CorruptionBenchmark:
    """A dataset that provides the same images under several corruptions and severities.

    Attributes:
        origin: The root directory.
        layout: "ImageNet-C" or "CIFAR-C".
        image_sets: The images of each (corruption, severity).
    """

    origin: str
    layout: str
    image_sets: dict[tuple[str, int], ImageSet]


def identify_benchmark(images: ImageSet) -> str | None:
    """Return "ImageNet-A", "ImageNet-R" or "ImageNet-1k" if `images` has exactly its classes, and otherwise None."""
    class_names = set(images.class_names)
    for variant in ("a", "r"):
        if class_names == set(get_imagenet_ids(variant)):
            return f"ImageNet-{variant.upper()}"
    return "ImageNet-1k" if class_names in (set(get_imagenet_ids()), set(map(str, range(1000)))) else None


def requires_logit_mask(images: ImageSet, label_map: LabelMap) -> bool:
    """Return whether `images` is ImageNet-A or -R and `label_map` has logits other than the benchmark's 200."""
    return len(label_map.names) > len(images.class_names) == 200 and identify_benchmark(images) is not None


def read_corruption_benchmark(source: DataSource) -> CorruptionBenchmark | None:
    """Index `source` if it is a directory in the ImageNet-C or CIFAR-C layout, and otherwise return None.

    Raises:
        InputError: If `source` has one of these layouts but invalid content.
    """
    if not isinstance(source, str | os.PathLike) or is_demo(source) or not (root := Path(source).expanduser()).is_dir():
        return None
    if (root / "labels.npy").is_file():
        return CorruptionBenchmark(str(root), "CIFAR-C", _read_cifar_c(root))
    image_sets = _read_imagenet_c(root)
    return CorruptionBenchmark(str(root), "ImageNet-C", image_sets) if image_sets else None


def _read_imagenet_c(root: Path) -> dict[tuple[str, int], ImageSet]:
    """Index the directories `root/[group/]corruption/severity`."""
    group_directories = [directory for directory in list_subdirectories(root) if directory.name in GROUPS]
    return {
        (corruption_directory.name, int(severity_directory.name)): dataclasses.replace(
            read_class_directories(severity_directory), use_reference_decoding=True
        )
        for parent in (root, *group_directories)
        for corruption_directory in list_subdirectories(parent)
        if corruption_directory.name in NAMES
        for severity_directory in list_subdirectories(corruption_directory)
        if re.fullmatch("[1-5]", severity_directory.name)
    }


def _read_cifar_c(root: Path) -> dict[tuple[str, int], ImageSet]:
    """Index the files `root/corruption.npy`, each of which concatenates the images of all severities."""
    labels = _open_memmap(root / "labels.npy")
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or labels.min() < 0 or labels.max() > 99:
        raise InputError(f"{root / 'labels.npy'} must contain one CIFAR class index per image.")
    is_cifar100 = labels.max() > 9 or "100" in root.resolve().name
    class_names = (CIFAR100_CLASS_NAMES if is_cifar100 else CIFAR10_CLASS_NAMES).split()
    image_sets = {}
    for corruption in NAMES:
        if not (path := root / f"{corruption}.npy").is_file():
            continue
        images = _open_memmap(path)
        images_per_severity = len(images) // _SEVERITY_COUNT
        image_count = _SEVERITY_COUNT * images_per_severity
        if (
            images.dtype != np.uint8
            or images.shape != (image_count, *_CIFAR_IMAGE_SHAPE)
            or len(labels) not in (images_per_severity, image_count)
        ):
            raise InputError(f"{path} must be uint8 (N, 32, 32, 3), with one block per severity to match labels.npy.")
        for severity in range(1, _SEVERITY_COUNT + 1):
            start = (severity - 1) * images_per_severity
            severity_labels = labels[start % len(labels) :][:images_per_severity]
            image_sets[corruption, severity] = ImageSet.from_label_names(
                f"{path} (severity {severity})",
                _CifarArrayReader(path, images.offset + start * _CIFAR_IMAGE_BYTES),
                (f"#{row}" for row in range(images_per_severity)),
                [class_names[label] for label in severity_labels],
            )
    if not image_sets:
        raise InputError(f"{root} has labels.npy but no corruption file, such as fog.npy.")
    return image_sets


def _open_memmap(path: Path) -> np.memmap:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a plain NumPy array: {error}") from None
    if not array.flags.c_contiguous:
        raise InputError(f"{path} is stored in Fortran order. Save it again with numpy.ascontiguousarray.")
    return array


@dataclass(frozen=True)
class _CifarArrayReader:
    """Reads the consecutive uint8 CIFAR images that start at byte `offset` of `path`."""

    path: Path
    offset: int

    def __call__(self, row: int) -> Image.Image:
        values = np.fromfile(self.path, np.uint8, _CIFAR_IMAGE_BYTES, offset=self.offset + row * _CIFAR_IMAGE_BYTES)
        return Image.fromarray(values.reshape(_CIFAR_IMAGE_SHAPE))
