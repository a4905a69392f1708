"""Zip archives, which are extracted to the cache once and then read as directories."""

import contextlib
import functools
import lzma
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
from filelock import FileLock

from vitproof.data import disk_cache
from vitproof.data.image_set import ImageSet, Splits
from vitproof.data.sources.directory import contains_images, list_files, list_subdirectories
from vitproof.data.sources.directory_tables import find_label_tables
from vitproof.data.sources.split_names import parse_unqualified_split
from vitproof.errors import InputError
from vitproof.runtime.console import show_progress

MAX_EXTRACTED_BYTES = 100 * 10**9
MAX_MEMBER_COUNT = 5_000_000
# The compression ratio is limited only above this size: small archives of uncompressed images may exceed it.
_RATIO_EXEMPT_BYTES = 10**9
_MAX_COMPRESSION_RATIO = 100


def open_zip(path: Path, open_directory: Callable[[Path], Splits]) -> Splits:
    """Extract `path` unless it is cached, and return the result of `open_directory` for its content.

    Origins and errors name the archive, not the cache.

    Raises:
        InputError: If the archive is corrupt, encrypted or too large, or has a member outside its root.
    """
    root = content_directory = _extract_to_cache(path)
    # Archiving a directory adds a level. A directory of images is not such a level: it may be a class or a split.
    while len(children := list_subdirectories(content_directory)) == 1 and not _has_data_files(content_directory):
        is_class = not list_subdirectories(children[0]) and not _has_tables(children[0])
        if parse_unqualified_split(children[0].name) or (is_class and contains_images(children[0])):
            break
        content_directory = children[0]

    @contextlib.contextmanager
    def rewrite_error_paths() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(str(error).replace(str(root), str(path))) from None

    def read_split(read: Callable[[], ImageSet]) -> ImageSet:
        with rewrite_error_paths():
            images = read()
        return replace(images, origin=images.origin.replace(str(root), str(path)))

    with rewrite_error_paths():
        return {split: functools.partial(read_split, read) for split, read in open_directory(content_directory).items()}


def _has_tables(directory: Path) -> bool:
    return any(name.lower().endswith((".csv", ".tsv", ".json", ".jsonl")) for name in list_files(directory))


def _has_data_files(directory: Path) -> bool:
    return bool(find_label_tables(directory)) or any(
        name.lower().endswith((".parquet", ".tar")) for name in list_files(directory)
    )


def _extract_to_cache(path: Path) -> Path:
    """Return the directory with the members of `path`. Extract again if the archive or the file count has changed."""
    entry_path, signature = disk_cache.get_entry_path("zip", path.resolve()), disk_cache.get_file_signature(path)
    directory = entry_path.with_suffix(".extracted")
    try:
        entry_path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry_path.parent.mkdir(exist_ok=True)
        with FileLock(entry_path.with_suffix(".lock")):
            entry = disk_cache.load_arrays(entry_path, signature)
            if entry is None or entry["file_count"] != _count_files(directory):
                # The entry is written last, so an interrupted extraction is repeated.
                entry_path.unlink(missing_ok=True)
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                try:
                    _extract_members(path, directory)
                except BaseException:
                    shutil.rmtree(directory, ignore_errors=True)
                    raise
                disk_cache.save_arrays(entry_path, signature, {"file_count": np.array(_count_files(directory))})
    except UnicodeDecodeError:
        raise InputError(f"{path} has member names that are not UTF-8. Extract it, and pass the directory.") from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError) as error:
        raise InputError(f"Cannot extract {path}: {error}. Extract it manually, and pass the directory.") from None
    return directory


def _count_files(directory: Path) -> int:
    return sum(len(file_names) for _, _, file_names in os.walk(directory))


def _extract_members(path: Path, directory: Path) -> None:
    """Write each member as a regular file. zipfile never reads past the declared size of a member."""
    with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
        members = archive.infolist()
        total_bytes = sum(member.file_size for member in members)
        ratio_limit = max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
        max_bytes = min(MAX_EXTRACTED_BYTES, ratio_limit, shutil.disk_usage(directory).free)
        if total_bytes > max_bytes or len(members) > MAX_MEMBER_COUNT:
            raise InputError(
                f"{path} expands to {total_bytes:,} bytes in {len(members):,} files; the limits are {max_bytes:,} "
                f"bytes and {MAX_MEMBER_COUNT:,} files. Extract it manually, and pass the directory."
            )
        with show_progress(f"extracting {path}", len(members)) as advance:
            for member in members:
                # PureWindowsPath parses both kinds of slash, and drive letters.
                if (name := PureWindowsPath(member.filename)).anchor or ".." in name.parts:
                    raise InputError(f"{path} has the member '{member.filename}', which is outside its root.")
                if member.flag_bits & 1:
                    raise InputError(f"{path} is encrypted. Extract it, and pass the directory.")
                target = directory.joinpath(*name.parts)
                if member.filename.endswith(("/", "\\")):
                    target.mkdir(parents=True, exist_ok=True)
                else:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, target.open("xb") as file:
                        shutil.copyfileobj(source, file)
                advance(1)
