"""Detection of a data source's format, and dispatch to the reader of that format."""

import functools
import os
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from vitproof.data.image_set import ImageSet, Splits
from vitproof.data.sources import demo
from vitproof.data.sources.directory import find_images, find_shards
from vitproof.data.sources.directory_layout import open_image_directory
from vitproof.data.sources.parquet import PARQUET_FORMAT, has_image_column
from vitproof.data.sources.table_index import TABLE_SUFFIXES, open_table
from vitproof.data.sources.torch_dataset import TORCHVISION_DATASETS, open_torchvision_dataset, read_dataset
from vitproof.data.sources.webdataset import WEBDATASET_FORMAT, is_webdataset
from vitproof.data.sources.zip_archive import open_zip
from vitproof.errors import InputError, format_suggestions

DataSource = str | os.PathLike[str] | Dataset[Any]

_SHARD_FORMAT_BY_SUFFIX = {".parquet": PARQUET_FORMAT, ".tar": WEBDATASET_FORMAT}


def open_source(source: DataSource) -> Splits:
    """Return the splits of `source`, which is a path, a torchvision dataset name, "demo" or a `Dataset`.

    Raises:
        InputError: If `source` does not exist, or has an unsupported format or an ambiguous layout.
    """
    if not isinstance(source, str | os.PathLike):
        return {"all": functools.partial(read_dataset, source)}
    if is_demo(source):
        return demo.create_splits()
    path = Path(source).expanduser()
    if source == "":
        raise InputError("The data path is empty.")
    if path.is_dir():
        return _open_directory(path)
    if path.is_file():
        return _open_file(path)
    if (dataset_name := str(source).lower()) in TORCHVISION_DATASETS:
        return open_torchvision_dataset(dataset_name)
    known_names = [*(sibling.name for sibling in path.parent.glob("*")), *TORCHVISION_DATASETS, demo.NAME]
    hint = format_suggestions(path.name, known_names)
    raise InputError(f"{source} does not exist, and is not the name of a dataset.{hint}")


def is_demo(source: DataSource) -> bool:
    """Return whether `source` is "demo". That name takes precedence over a directory, which must be "./demo"."""
    return isinstance(source, str) and source == demo.NAME


def get_evaluation_split(splits: Splits) -> ImageSet:
    """Index the split that an audit evaluates: the first of "test", "val", "all" and "train" that is in `splits`."""
    return next(splits[split] for split in ("test", "val", "all", "train") if split in splits)()


def _open_file(path: Path) -> Splits:
    if shard_format := _SHARD_FORMAT_BY_SUFFIX.get(path.suffix.lower()):
        return {"all": functools.partial(shard_format.read_shards, str(path), [path])}
    if path.suffix.lower() in TABLE_SUFFIXES:
        return open_table(path)
    if path.suffix.lower() == ".zip":
        return open_zip(path, _open_directory)
    raise InputError(f"{path} is not a directory or a .csv, .json, .parquet, .tar or .zip file. Extract or convert it.")


def _open_directory(root: Path) -> Splits:
    shard_paths = find_shards(root)
    if parquet_paths := [path for path in shard_paths if path.suffix.lower() == ".parquet" and has_image_column(path)]:
        return PARQUET_FORMAT.open_shards(root, parquet_paths)
    tar_paths = [path for path in shard_paths if path.suffix.lower() == ".tar"]
    # If `root` has no image files, treat even invalid archives as shards, so that indexing reports the exact error.
    if tar_paths and (any(map(is_webdataset, tar_paths)) or next(find_images(root), None) is None):
        return WEBDATASET_FORMAT.open_shards(root, tar_paths)
    return open_image_directory(root)
