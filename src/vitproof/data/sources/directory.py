"""Image files in the layout `root/class/**/image`, and the directory traversal that other formats share."""

import contextlib
import itertools
import logging
import operator
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitproof.data import disk_cache
from vitproof.data.decoding import IMAGE_SUFFIXES, is_image_file
from vitproof.data.image_set import ImageSet, check_class_count, encode_labels
from vitproof.data.packed_names import PackedNames, pack_names
from vitproof.data.sources.metadata_columns import attach_columns
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_IGNORED_NAMES = frozenset({"__macosx", "__pycache__", "thumbs.db", "@eadir", "$recycle.bin"})
# Hidden entries that operating systems and tools create. Any other hidden entry is reported when it is skipped.
_SYSTEM_NAME = re.compile(
    r"\.(_.*|ds_store|git.*|hg|svn|dvc.*|ipynb_checkpoints|cache|huggingface|trash.*|spotlight-v100|fseventsd"
    r"|temporaryitems|appledouble|directory|thumbnails|idea|vscode|venv|keep|localized)|desktop\.ini",
    re.IGNORECASE,
)
_NUMERIC_CLASS_NAME = re.compile(r"\.\d")  # ".22 caliber" is a class, not a hidden directory.
_UNSUPPORTED_EXTENSIONS = (
    "dcm dicom ima nii nii.gz nrrd mha mhd svs ndpi czi nd2 fits exr hdr jxl psd tga pcx pbm pnm dds ico svg "
    "raw dng cr2 cr3 nef arw orf raf rw2 mp4 avi mov mkv"
)
_UNSUPPORTED_SUFFIXES = tuple(f".{extension}" for extension in _UNSUPPORTED_EXTENSIONS.split())
# str.endswith tests the suffixes in order, so the most frequent ones come first.
_ORDERED_SUFFIXES = tuple(sorted(IMAGE_SUFFIXES, key=lambda suffix: suffix not in (".jpg", ".jpeg", ".png")))
_MAX_IMAGES_IN_SHARD_DIRECTORY = 50


@dataclass(frozen=True, eq=False)
class FileReader:
    """A `CacheableReader` with one file per row. Each of `names` is absolute or relative to `root`."""

    root: Path
    names: PackedNames
    cache_key: str

    def __len__(self) -> int:
        return len(self.names)

    def __call__(self, row: int) -> bytes:
        return (self.root / os.fsdecode(self.names[row])).read_bytes()

    def get_signatures(self, rows: np.ndarray) -> np.ndarray:
        """Return the file signature of each of `rows`."""
        buffer = self.names.buffer
        names = (buffer[start : buffer.index(0, start)] for start in self.names.offsets[rows].tolist())
        return disk_cache.get_file_signatures(os.fsencode(self.root), names)


def read_class_directories(root: Path) -> ImageSet:
    """Index the images below each subdirectory of `root`, labeled with the subdirectory's name. Log what is skipped.

    Raises:
        InputError: If a directory is unreadable, if the name or the file format of a class is unsupported, or if no
            subdirectory contains an image.
    """
    name_buffers, counts_by_class, empty_names = [], {}, []
    skipped_paths: list[str] = []
    for directory in sorted(list_subdirectories(root), key=lambda directory: f"{directory.name}/"):
        skipped_count = len(skipped_paths)
        if paths := sorted(_walk_images(directory, f"{directory.name}/", _resolve_ancestors(directory), skipped_paths)):
            if (escaped_name := _escape_name(directory.name)) != directory.name:
                raise InputError(
                    f"The name of the class directory {_escape_name(root / escaped_name)} is not UTF-8. Rename it."
                )
            name_buffers.append(pack_names(paths))
            counts_by_class[directory.name] = len(paths)
        else:
            _check_unsupported_class(root, directory, skipped_paths[skipped_count:])
            empty_names.append(directory.name)
    hidden_names: list[str] = []
    file_names = [entry.name for entry in _list_entries(root, hidden_names) if not _is_directory(entry)]
    other_names = [name for name in file_names if not name.lower().endswith(_ORDERED_SUFFIXES)]
    unlabeled_count = len(file_names) - len(other_names)
    if unlabeled_count and not counts_by_class:
        raise InputError(
            f"The images in {root} have no labels. Move them to one directory per class, or list them in a CSV file."
        )
    if unlabeled_count:
        logger.warning(f"Ignoring {unlabeled_count} image(s) in {root} that are not in a class directory.")
    skipped_paths += [*other_names, *(name for name in hidden_names if not _NUMERIC_CLASS_NAME.match(name))]
    _log_skipped_entries(root, skipped_paths, empty_names)
    names = PackedNames.from_buffer(b"".join(name_buffers))
    class_names, directory_labels = encode_labels(counts_by_class, root)
    labels = np.repeat(directory_labels, list(counts_by_class.values()))
    reader = FileReader(root.absolute(), names, str(root.resolve()))
    return attach_columns(ImageSet.from_label_indices(str(root), reader, names, class_names, labels), {})


def create_unlabeled_set(origin: str, root: Path, names: Sequence[str]) -> ImageSet:
    """Index the files `names`, which are absolute or relative to `root`, under the single class "".

    Raises:
        InputError: If `names` is empty. The message names `origin`.
    """
    packed_names = PackedNames.from_buffer(pack_names(names))
    reader = FileReader(root.absolute(), packed_names, f"{origin} in {root.resolve()}")
    return ImageSet.from_label_indices(origin, reader, packed_names, ("",), np.zeros(len(names), np.int64))


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories of `directory`. Raise InputError if there are more than `MAX_CLASSES`."""
    with _scan_directory(directory) as entries:
        names = sorted(
            entry.name
            for entry in entries
            if _is_directory(entry) and (not is_ignored_file(entry.name) or _NUMERIC_CLASS_NAME.match(entry.name))
        )
    check_class_count(len(names), directory)
    return [directory / name for name in names]


def list_files(directory: Path) -> list[str]:
    """Return the sorted names of the files in `directory`, except ignored ones."""
    return [entry.name for entry in _list_entries(directory) if not _is_directory(entry)]


def contains_images(directory: Path) -> bool:
    """Return whether there is an image below `directory`. An unreadable directory has none."""
    with contextlib.suppress(InputError), _scan_directory(directory) as entries:
        if any(entry.name.lower().endswith(_ORDERED_SUFFIXES) and not is_ignored_file(entry.name) for entry in entries):
            return True
        return next(find_images(directory), None) is not None
    return False


def list_nested_directories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories of `directory` that contain images, or none if it has an image of its own."""
    paths = []
    with contextlib.suppress(InputError), _scan_directory(directory) as entries:
        for entry in (entry for entry in entries if not is_ignored_file(entry.name)):
            if _is_directory(entry):
                paths.append(directory / entry.name)
            elif is_image_file(directory / entry.name):
                return []
    return sorted(filter(contains_images, paths))


def find_images(directory: Path) -> Iterator[str]:
    """Yield the relative path of every image below `directory`. Follow symbolic links, visiting each target once."""
    return _walk_images(directory, "", _resolve_ancestors(directory), [])


def find_shards(root: Path) -> list[Path]:
    """Return the sorted paths of the Parquet and tar files in `root` and in its immediate subdirectories."""
    directories = [root, *filter(_may_contain_shards, list_subdirectories(root))]
    return sorted(
        Path(entry)
        for directory in directories
        for entry in _list_entries(directory)
        if entry.name.lower().endswith((".parquet", ".tar")) and not _is_directory(entry)
    )


def is_ignored_file(name: str) -> bool:
    """Return whether `name` is that of a hidden file, or of metadata that an operating system or a tool creates."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def _check_unsupported_class(root: Path, directory: Path, skipped_paths: list[str]) -> None:
    """Raise InputError if `directory`, which has no supported image, has images of another format."""
    for index, path in enumerate(skipped_paths):
        if path.lower().endswith(_UNSUPPORTED_SUFFIXES) or (index == 0 and _is_dicom(root / path)):
            raise InputError(
                _escape_name(f"The class directory {directory} has only unsupported files, such as {path}. ")
                + "Convert them to PNG, JPEG or TIFF, or move the directory out of the dataset."
            )


def _is_dicom(path: Path) -> bool:
    """Return whether `path` has the DICOM signature. Scanners write such files without a suffix."""
    if path.is_file():
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    return False


def _log_skipped_entries(root: Path, skipped_paths: list[str], empty_names: list[str]) -> None:
    if paths := [path for path in skipped_paths if not _SYSTEM_NAME.fullmatch(path.rpartition("/")[2])]:
        # Top-level entries come first, so that the message names a hidden directory that could be a class.
        examples = format_truncated_list(sorted(paths, key=lambda path: ("/" in path, path[0] != ".")), 5)
        logger.warning(_escape_name(f"Ignoring {len(paths):,} hidden or non-image file(s) in {root}: {examples}."))
    if empty_names:
        names = format_truncated_list(empty_names)
        logger.warning(_escape_name(f"These directories of {root} have no images, so are not classes: {names}."))


def _escape_name(name: str | Path) -> str:
    """Return `name` with the bytes that are not UTF-8 escaped."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def _may_contain_shards(directory: Path) -> bool:
    """Return whether `directory` is readable and has few images. Stop early, to avoid listing an entire dataset."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        image_entries = (entry for entry in entries if entry.name.lower().endswith(_ORDERED_SUFFIXES))
        return next(itertools.islice(image_entries, _MAX_IMAGES_IN_SHARD_DIRECTORY, None), None) is None
    return False


def _resolve_ancestors(directory: Path) -> set[Path]:
    """Return the ancestors of `directory`. Following a link to one would add the images of the other classes."""
    return {*directory.resolve().parents, *(parent.resolve() for parent in directory.absolute().parents)}


def _walk_images(directory: Path, prefix: str, visited: set[Path], skipped_paths: list[str]) -> Iterator[str]:
    """Yield `prefix` plus the relative path of each image below `directory`, skipping and updating `visited`.

    The paths of hidden entries and of other files are appended to `skipped_paths`.
    """
    if (resolved_directory := directory.resolve()) in visited:
        return
    visited.add(resolved_directory)
    hidden_names: list[str] = []
    for entry in _list_entries(directory, hidden_names):
        name = entry.name
        if _is_directory(entry):
            yield from _walk_images(directory / name, f"{prefix}{name}/", visited, skipped_paths)
        elif name.lower().endswith(_ORDERED_SUFFIXES) or is_image_file(directory / name):
            yield prefix + name
        else:
            skipped_paths.append(prefix + name)
    skipped_paths += (prefix + name for name in hidden_names)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symbolic link to itself.
        return False


def _list_entries(directory: Path, hidden_names: list[str] | None = None) -> list[os.DirEntry[str]]:
    """Return the sorted entries of `directory` that are not ignored. Append the hidden ones to `hidden_names`."""
    with _scan_directory(directory) as iterator:
        entries = sorted(iterator, key=operator.attrgetter("name"))
    # This is `is_ignored_file`, inlined because it runs for every image.
    visible_entries = [
        entry for entry in entries if (name := entry.name)[0] != "." and name.lower() not in _IGNORED_NAMES
    ]
    if hidden_names is not None and len(visible_entries) < len(entries):
        hidden_names += (entry.name for entry in entries if entry.name.startswith("."))
    return visible_entries


@contextlib.contextmanager
def _scan_directory(directory: Path) -> Iterator[Iterator[os.DirEntry[str]]]:
    try:
        with os.scandir(directory) as entries:
            yield entries
    except OSError as error:
        raise InputError(f"Cannot read {_escape_name(directory)}: {error.strerror}.") from None
