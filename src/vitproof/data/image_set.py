"""The index of a dataset's images and labels."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from PIL import Image

from vitproof.data.decoding import RawImage, decode_image
from vitproof.data.packed_names import PackedNames, pack_names
from vitproof.errors import InputError
from vitproof.label_map import LabelMap, normalize_class_name
from vitproof.seeding import derive_seed

MAX_CLASSES = 100_000
SPLIT_BY_ALIAS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

type ImageReader = Callable[[int], RawImage]
"""Returns the image in a row of the underlying storage. It must be picklable, for data loader workers."""

type Splits = dict[str, Callable[[], ImageSet]]
"""A function for each split of a source ("train", "val", "test" or "all") that indexes the split on demand."""


@dataclass(frozen=True, eq=False)
class ImageSet:
    """An index of N labeled images. It holds no pixels, and no per-image Python object that a worker would copy.

    `scanning.filter_readable_images` sets the attributes from `content_hashes` to `skipped_images`, and
    `grouping.assign_groups` sets the last two.

    Attributes:
        origin: Description of the source, for messages and stored results.
        reader: Reader of the underlying storage.
        class_names: The distinct class names, sorted.
        rows: (N,) storage row of each image.
        labels: (N,) index into `class_names` of each image.
        names: File name of each image.
        metadata_columns: The source's other columns by name, from which groups can be read. Each is the result of
            `hash_column_values` for every storage row. A lookup may compute it on demand.
        use_reference_decoding: Whether to decode as the benchmarks' reference code does.
        is_thread_safe: Whether several threads may call `reader` concurrently.
        content_hashes: (N,) uint64 hash of each image's content. Per-image seeds and the pairing of images between
            audits depend on these hashes, not on paths.
        descriptors: (N,) records of `similarity.descriptors.DESCRIPTOR_DTYPE`.
        bit_depth: The depth by which deep images that state none are scaled, or None if the set has no such image.
        max_image_size: The largest width or height of any image, in pixels.
        skipped_images: "name: reason" for each unreadable image that was excluded.
        group_ids: (N,) uint64 id that related images have in common.
        group_source: How `group_ids` were determined.
    """

    origin: str
    reader: ImageReader
    class_names: tuple[str, ...]
    rows: np.ndarray
    labels: np.ndarray
    names: PackedNames
    metadata_columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    use_reference_decoding: bool = False
    is_thread_safe: bool = True
    content_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    descriptors: np.ndarray = field(default_factory=lambda: np.empty(0))
    bit_depth: int | None = None
    max_image_size: int = 0
    skipped_images: tuple[str, ...] = ()
    group_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    group_source: str | None = None

    @classmethod
    def from_label_names(
        cls, origin: str, reader: ImageReader, names: Iterable[str], label_names: Sequence[str]
    ) -> Self:
        """Index every row of a storage, given the file name and the class name of each row."""
        class_names, labels = encode_labels(label_names, origin)
        return cls.from_label_indices(origin, reader, PackedNames.from_buffer(pack_names(names)), class_names, labels)

    @classmethod
    def from_label_indices(
        cls, origin: str, reader: ImageReader, names: PackedNames, class_names: tuple[str, ...], labels: np.ndarray
    ) -> Self:
        """Index every row of a storage, given (N,) `labels` that index `class_names`. Raise InputError if N is 0."""
        if not len(labels):
            raise InputError(f"Found no images in {origin}.")
        return cls(origin, reader, class_names, np.arange(len(labels)), labels, names)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def group_count(self) -> int:
        """The number of distinct `group_ids`."""
        return len(np.unique(self.group_ids))

    def get_name(self, index: int) -> str:
        """Return the file name of image `index`, with bytes that are not UTF-8 escaped."""
        return self.names[index].decode(errors="backslashreplace")

    def decode_image(self, index: int, min_size: int) -> Image.Image:
        """Read and decode image `index`. A JPEG may be downscaled, but not below `min_size` in width or height.

        Raises:
            InputError: If the image has become unreadable since the scan.
        """
        try:
            raw_image = self.reader(int(self.rows[index]))
            return decode_image(raw_image, min_size, self.use_reference_decoding, self.bit_depth or 16)
        except InputError:
            raise
        except Exception as error:  # Decoders raise almost any exception type on a corrupt file.
            raise InputError(
                f"{self.origin}: {self.get_name(index)} cannot be read ({error}). "
                "If it changed while the command was running, run the command again."
            ) from error

    def select(self, selection: np.ndarray) -> Self:
        """Return the subset at `selection`, which is an array of indices or a boolean mask."""

        def select_if_set(values: np.ndarray) -> np.ndarray:
            return values[selection] if len(values) else values

        return dataclasses.replace(
            self,
            rows=self.rows[selection],
            labels=self.labels[selection],
            names=self.names[selection],
            content_hashes=select_if_set(self.content_hashes),
            descriptors=select_if_set(self.descriptors),
            group_ids=select_if_set(self.group_ids),
        )

    def with_min_bit_depth(self, bit_depth: int | None) -> Self:
        """Return a copy that scales deep images by at least `bit_depth`, which is that of a model or another split."""
        if self.bit_depth is None or bit_depth is None:
            return self
        return dataclasses.replace(self, bit_depth=max(self.bit_depth, bit_depth))

    def map_labels(self, label_map: LabelMap) -> np.ndarray:
        """Return the (N,) output index of each image's class. Raise InputError if `label_map` lacks a class."""
        return np.array(label_map.match_names(self.class_names, self.origin))[self.labels]

    def compute_fingerprint(self) -> str:
        """Return a hash of the content and labels of a scanned set that is independent of paths and order."""
        label_hashes = np.array([derive_seed(normalize_class_name(name)) for name in self.class_names], np.uint64)
        sample_hashes = np.sort(self.content_hashes ^ label_hashes[self.labels])
        return hashlib.blake2b(sample_hashes.tobytes(), digest_size=8).hexdigest()


def encode_labels(label_names: Iterable[str], origin: object) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the sorted distinct `label_names`, and the (N,) index of each of `label_names` among them.

    Raises:
        InputError: As soon as the class count exceeds `MAX_CLASSES`. The message names the dataset `origin`.
    """
    id_by_name: dict[str, int] = {}

    def add_class(name: str) -> int:
        check_class_count(len(id_by_name) + 1, origin)
        return id_by_name.setdefault(name, len(id_by_name))

    ids = np.fromiter((id_by_name[name] if name in id_by_name else add_class(name) for name in label_names), np.int64)
    class_names = tuple(sorted(id_by_name))
    index_by_id = np.argsort([id_by_name[name] for name in class_names])
    return class_names, index_by_id[ids]


def hash_column_values(values: Iterable[str]) -> np.ndarray:
    """Return an (N,) uint64 hash of each of `values` that is the same in every source, and 0 for an empty value."""
    hash_value = functools.cache(derive_seed)
    return np.fromiter((hash_value("column", value) if value else 0 for value in values), np.uint64)


def check_class_count(class_count: int, origin: object) -> None:
    """Raise InputError, naming the dataset `origin`, if `class_count` exceeds `MAX_CLASSES`."""
    if class_count > MAX_CLASSES:
        raise InputError(
            f"{origin} has more than {MAX_CLASSES:,} classes, which is the limit. "
            "Check that the labels are classes, not ids or captions."
        )
