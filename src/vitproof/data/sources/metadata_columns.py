"""Lazily computed `ImageSet.metadata_columns`, and the column that Roboflow's file names imply."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from vitproof.data.image_set import ImageSet, hash_column_values

type ColumnLoaders = dict[str, Callable[[], np.ndarray]]
"""A picklable function for each column name that returns the column's hash for every storage row."""

_ROBOFLOW_NAME = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")


class LazyColumns(Mapping[str, np.ndarray]):
    """A mapping that loads a column at each lookup, so that unused columns cost neither time nor memory."""

    def __init__(self, loaders: ColumnLoaders) -> None:
        self._loaders = loaders

    def __getitem__(self, name: str) -> np.ndarray:
        return self._loaders[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


def attach_columns(images: ImageSet, loaders: ColumnLoaders) -> ImageSet:
    """Return `images`, which must cover its storage, with `loaders` as columns, and "source_image" if it applies."""
    if b".rf." in images.names.buffer and any(map(_ROBOFLOW_NAME.search, map(images.get_name, range(len(images))))):
        loaders = {"source_image": functools.partial(_hash_source_images, images)} | loaders
    return dataclasses.replace(images, metadata_columns=LazyColumns(loaders))


def _hash_source_images(images: ImageSet) -> np.ndarray:
    """Hash the class and the stem of each Roboflow name. Unrelated images of two classes often share a stem."""
    matches = (_ROBOFLOW_NAME.search(images.get_name(index)) for index in range(len(images)))
    return hash_column_values(
        f"{images.class_names[label]}/{match[1]}" if match else ""
        for match, label in zip(matches, images.labels.tolist(), strict=True)
    )
