"""WebDataset tar shards, indexed by byte offset and read without extraction."""

import contextlib
import dataclasses
import functools
import itertools
import json
import tarfile
from array import array
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vitproof.data import disk_cache
from vitproof.data.decoding import IMAGE_SUFFIXES
from vitproof.data.sources.directory import is_ignored_file
from vitproof.data.sources.shards import (
    Shard,
    ShardFormat,
    build_shard_index,
    hash_scalars,
    load_shard_index,
    read_byte_range,
)
from vitproof.errors import InputError, format_truncated_list
from vitproof.label_map import resolve_class_list
from vitproof.seeding import derive_seed

# In descending order of priority. A .txt member is a caption if the sample has another label.
_LABEL_EXTENSIONS = (".cls", ".json", ".txt")
_JSON_LABEL_KEYS = ("label", "cls", "class", "category")
_MAX_LABEL_BYTES = 1_000_000
_MAX_DETECTION_SAMPLES = 20
_MAX_METADATA_FIELDS = 1000
_CLASS_LIST_FILE = "classnames.txt"


@dataclass(frozen=True)
class _Sample:
    image_member: tarfile.TarInfo
    label: str | None
    json_range: tuple[int, int]
    field_names: list[str]


def is_webdataset(path: Path) -> bool:
    """Return whether the archive `path` starts with labeled images, which an archive of class directories does not."""
    with contextlib.suppress(InputError):
        return _has_labels(path)
    return False


def _has_labels(path: Path) -> bool:
    with contextlib.closing(_iterate_samples(path, _MAX_DETECTION_SAMPLES)) as samples:
        return any(sample.label for sample in samples)


def _load_shard(path: Path) -> Shard:
    signature = disk_cache.get_file_signature(path)
    index = load_shard_index("tar", path, signature, _build_index)
    reader, read_column = _TarMemberReader(path, index["byte_ranges"]), functools.partial(_hash_field, path, signature)
    shard = Shard.from_index(signature, index, reader, read_column)
    return dataclasses.replace(shard, class_names=_apply_class_list(shard.class_names, path))


def _apply_class_list(labels: list[str], path: Path) -> list[str]:
    """Replace the indices `labels` by the lines of the classnames.txt beside the shard `path` or one level above."""
    candidates = (directory / _CLASS_LIST_FILE for directory in (path.parent, path.parent.resolve().parent))
    list_path = next(filter(Path.is_file, candidates), None)
    if list_path is None or not all(map(str.isdecimal, labels)):
        return labels
    try:
        lines = list_path.read_text("utf-8-sig").rstrip().split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {list_path} as UTF-8 text: {error}") from None
    names = resolve_class_list(tuple(map(str.strip, lines)), keep_matching_lemmas=False)
    if unnamed_labels := [label for label in labels if int(label) >= len(names) or not names[int(label)]]:
        raise InputError(
            f"{list_path} has no name for the labels {format_truncated_list(unnamed_labels)} of {path}. "
            "It must have one class name per line, starting with that of label 0."
        )
    return [names[int(label)] for label in labels]


def _hash_field(path: Path, signature: int, field_name: str) -> np.ndarray:
    """Return `hash_scalars` of the field `field_name` of each sample's .json member. The last result is cached."""

    def compute_hashes() -> disk_cache.Arrays:
        json_ranges = load_shard_index("tar", path, signature, _build_index)["json_ranges"].tolist()
        with path.open("rb") as file:
            return {"hashes": hash_scalars(_read_scalar_fields(file, *entry).get(field_name) for entry in json_ranges)}

    return disk_cache.load_or_compute("tar-field", path, derive_seed(signature, field_name), compute_hashes)["hashes"]


def _read_scalar_fields(file: Any, offset: int, size: int) -> dict[str, object]:
    """Return the scalar fields of the JSON object at `offset` of `file`, or {} if there is no valid object."""
    file.seek(offset)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(file.read(size)), dict):
            return {name: value for name, value in fields.items() if isinstance(value, str | int | float)}
    return {}


def _build_index(path: Path) -> disk_cache.Arrays:
    names, byte_ranges, json_ranges = [], array("q"), array("q")
    field_names: dict[str, None] = {}

    # A generator, so that `build_shard_index` enforces the class limit before the entire archive has been read.
    def iterate_labels() -> Iterator[str]:
        for sample in _iterate_samples(path):
            if not sample.label:
                raise InputError(
                    f"{path}: {sample.image_member.name} has no label. Add an adjacent .cls, .json or .txt member of "
                    "the same name (tar --sort=name), or extract the archive if it contains class directories."
                )
            names.append(sample.image_member.name.replace("\0", ""))
            byte_ranges.extend((sample.image_member.offset_data, sample.image_member.size))
            json_ranges.extend(sample.json_range)
            if len(field_names) < _MAX_METADATA_FIELDS:
                field_names.update(dict.fromkeys(sample.field_names))
            yield sample.label

    return build_shard_index(path, names, iterate_labels(), field_names) | {
        "byte_ranges": np.array(byte_ranges).reshape(-1, 2),
        "json_ranges": np.array(json_ranges).reshape(-1, 2),
    }


def _iterate_samples(path: Path, max_samples: int | None = None) -> Generator[_Sample, None, None]:
    """Yield a sample for each group of adjacent members that have the same key and include an image."""
    try:
        with tarfile.open(path, "r:") as archive:
            groups = itertools.groupby(_iterate_members(archive, path), lambda member: _split_member_name(member)[0])
            for key, group in itertools.islice(groups, max_samples):
                members = [(_split_member_name(member)[1], member) for member in group]
                if image_member := _select_image_member(members, f"{path}: {key}"):
                    yield _read_sample(image_member, dict(members), archive, path)
    except (OSError, tarfile.TarError) as error:
        raise InputError(f"Cannot read {path}: {error}. It must be a complete, uncompressed tar file.") from None


def _iterate_members(archive: tarfile.TarFile, path: Path) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would retain every header in memory.
        if member.isdir() or any(is_ignored_file(part) for part in member.name.split("/") if part not in (".", "..")):
            continue
        if not member.isfile() or member.issparse():
            raise InputError(f"{path}: {member.name} is not a regular file. Use tar --dereference --hard-dereference.")
        yield member
    # tarfile treats a corrupt or missing header as the end of the archive, so verify the end-of-archive block.
    if read_byte_range(path, archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"corrupt or truncated at byte {archive.offset:,}")


def _split_member_name(member: tarfile.TarInfo) -> tuple[str, str]:
    """Return the sample key and the lowercase extension: ("dir/a", ".mask.png") for "dir/a.mask.PNG"."""
    directory, slash, name = member.name.rpartition("/")
    stem, dot, extension = name.partition(".")
    return directory + slash + stem, dot + extension.lower()


def _select_image_member(members: list[tuple[str, tarfile.TarInfo]], sample_name: str) -> tarfile.TarInfo | None:
    """Return the image among the (extension, member) pairs `members`, preferring "a.jpg" to "a.mask.png"."""
    image_members = [member for extension, member in members if extension in IMAGE_SUFFIXES] or [
        member for extension, member in members if extension[extension.rfind(".") :] in IMAGE_SUFFIXES
    ]
    if len(image_members) > 1:
        names = format_truncated_list((member.name for member in image_members), 3)
        raise InputError(f"{sample_name} has several images ({names}). Keep one.")
    if not image_members and any(extension == ".cls" for extension, _ in members):
        raise InputError(f"{sample_name} has a label but no adjacent image. Create the archive with tar --sort=name.")
    return image_members[0] if image_members else None


def _read_sample(
    image_member: tarfile.TarInfo,
    members_by_extension: dict[str, tarfile.TarInfo],
    archive: tarfile.TarFile,
    path: Path,
) -> _Sample:
    label = _read_label(members_by_extension, archive, path)
    json_member = members_by_extension.get(".json")
    if json_member is None or json_member.size > _MAX_LABEL_BYTES:
        return _Sample(image_member, label, (0, 0), [])
    json_range = (json_member.offset_data, json_member.size)
    fields = _read_scalar_fields(archive.fileobj, *json_range)
    label_key = None if ".cls" in members_by_extension else next(filter(fields.__contains__, _JSON_LABEL_KEYS), None)
    return _Sample(image_member, label, json_range, [name for name in fields if name != label_key])


def _read_label(members_by_extension: dict[str, tarfile.TarInfo], archive: tarfile.TarFile, path: Path) -> str | None:
    """Return the class name of a sample, or None if it has no label or the label -1."""
    for extension in _LABEL_EXTENSIONS:
        if not (member := members_by_extension.get(extension)):
            continue
        if member.size > _MAX_LABEL_BYTES:
            raise InputError(f"{path}: {member.name} exceeds the limit of {_MAX_LABEL_BYTES:,} bytes for a label.")
        archive.fileobj.seek(member.offset_data)
        try:
            text = archive.fileobj.read(member.size).decode("utf-8-sig")
            value = json.loads(text) if extension == ".json" else text
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: cannot read a label from {member.name}: {error}") from None
        if isinstance(value, dict):
            value = next((value[key] for key in _JSON_LABEL_KEYS if key in value), None)
        if value is None:
            continue
        if not isinstance(value, str | int) or "\n" in (label := str(value).strip()):
            raise InputError(f"{path}: {member.name} must contain one class name or index.")
        return None if label == "-1" else label
    return None


@dataclass(frozen=True, eq=False)
class _TarMemberReader:
    """Reads members of the archive `path`. `byte_ranges` is (N, 2): the offset and the size of each row."""

    path: Path
    byte_ranges: np.ndarray

    def __call__(self, row: int) -> bytes:
        return read_byte_range(self.path, *self.byte_ranges[row].tolist())


WEBDATASET_FORMAT = ShardFormat(_has_labels, _load_shard)
