"""Resolution of the ids, bare file names and Label Studio URLs in a table to the image files below its directory."""

import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

from vitproof.data.decoding import IMAGE_SUFFIXES
from vitproof.data.packed_names import PackedNames, pack_names
from vitproof.data.sources.directory import is_ignored_file
from vitproof.data.sources.split_names import parse_path_split, parse_split_name
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_PROBE_COUNT = 100
_MAX_SEARCH_DEPTH = 4
_MAX_SEARCH_DIRECTORIES = 20_000
_URL = re.compile(r"(?:\w+://[^/]+)?/data/(?:upload/\d+/|local-files/?\?d=)(.+)|\w+://[^/]+/([^?]+).*")
# Label Studio prefixes the name of an uploaded file with a random id, and replaces its spaces with underscores.
_UPLOAD_NAME = re.compile(r"[0-9a-f]{8}-(.+)")


def resolve_image_paths(table_path: Path, names: PackedNames, split: str) -> PackedNames:
    """Return `names` if they are paths relative to `table_path`, and otherwise the files that they identify.

    A name without a file is returned unchanged, so that the scan reports it.

    Args:
        table_path: The table that lists `names`.
        names: The path cells of one split.
        split: That split, or "all". It selects among directories such as train/ and test/ that share file names.

    Raises:
        InputError: If a name matches several files, or if the names are URLs without local copies.
    """
    root = table_path.parent
    probes = (names[index] for index in range(0, len(names), 1 + len(names) // _PROBE_COUNT))
    if any(os.path.isfile(root / os.fsdecode(name)) for name in probes):  # noqa: PTH113 - never raises OSError
        return names
    cells = [names[index].decode() for index in range(len(names))]
    files_by_key = _index_files(root)
    matches = [_match_files(cell, files_by_key) for cell in cells]
    if not any(matches):
        if _URL.fullmatch(cells[0]):
            raise InputError(f"{table_path} lists URLs such as {cells[0]}. Copy the images to {root} or below it.")
        return names

    named_split = parse_split_name(table_path.stem)[0] if split == "all" else split
    if named_split or any(len(files) > 1 for files in matches):
        matches = _exclude_other_splits(matches, named_split or "train")
    cell_by_file: dict[str, str] = {}
    for cell, files in zip(cells, matches, strict=True):
        if len(files) > 1:
            names_text = format_truncated_list(sorted(files), 3)
            raise InputError(f"{table_path}: '{cell}' matches {names_text}. Write each path relative to {root}.")
        if files and (first_cell := cell_by_file.setdefault(files[0], cell)) != cell:
            raise InputError(f"{table_path}: '{first_cell}' and '{cell}' both match {files[0]}. Write the full paths.")
    directories = sorted({file.rpartition("/")[0] for file in cell_by_file})
    logger.info(f"The images of {table_path} are in {format_truncated_list((root / name for name in directories), 3)}.")
    paths = (files[0] if files else cell for cell, files in zip(cells, matches, strict=True))
    return PackedNames.from_buffer(pack_names(paths, "utf-8"))


def _index_files(root: Path) -> dict[str, list[str]]:
    """Return the relative paths of the images below `root` by file name and by stem. Empty if `root` is too large."""
    files_by_key, visited = defaultdict(list), set()
    for directory, subdirectory_names, file_names in os.walk(root, followlinks=True):
        if (resolved_directory := Path(directory).resolve()) in visited:
            subdirectory_names.clear()
            continue
        visited.add(resolved_directory)
        if len(visited) > _MAX_SEARCH_DIRECTORIES:
            return {}
        parts = Path(directory).relative_to(root).parts
        is_deepest = len(parts) == _MAX_SEARCH_DEPTH
        subdirectory_names[:] = [] if is_deepest else sorted(n for n in subdirectory_names if not is_ignored_file(n))
        prefix = "".join(f"{part}/" for part in parts)
        for name in file_names:
            stem, _, extension = name.rpartition(".")
            if f".{extension.lower()}" in IMAGE_SUFFIXES:
                files_by_key[name].append(file := prefix + name)
                files_by_key[stem].append(file)
                if " " in name:
                    files_by_key[_get_upload_key(name)].append(file)
    return files_by_key


def _match_files(cell: str, files_by_key: dict[str, list[str]]) -> list[str]:
    """Return the files whose path ends with `cell`, with or without a suffix, or with whose path `cell` ends."""
    url_match = _URL.fullmatch(cell)
    name = unquote(url_match[1] or url_match[2]) if url_match else cell.removeprefix("./")
    parent, _, key = name.rpartition("/")
    files = files_by_key.get(key, [])
    if url_match and not files and (upload_match := _UPLOAD_NAME.fullmatch(key)):
        return files_by_key.get(upload_match[1]) or files_by_key.get(_get_upload_key(upload_match[1]), [])
    if name in files:
        return [name]
    if not parent:
        return files
    return [file for file in files if f"/{file.rpartition('/')[0]}".endswith(f"/{parent}")] or [
        file for file in files if name.endswith(f"/{file}")
    ]


def _get_upload_key(name: str) -> str:
    """Return the key of the file `name` as Label Studio renames it. The slash keeps it distinct from file names."""
    return f"upload/{name.replace(' ', '_')}"


def _exclude_other_splits(matches: list[list[str]], split: str) -> list[list[str]]:
    """Remove the files in directories of other splits, if any of `matches` is in a directory of `split`."""
    split_by_directory = {
        directory: parse_path_split(directory)
        for directory in {file.rpartition("/")[0] for files in matches for file in files}
    }
    if split == "val" and split not in split_by_directory.values():
        split = "train"  # Validation rows are usually held out from the training directory.
    if split not in split_by_directory.values():
        return matches
    return [[f for f in files if split_by_directory[f.rpartition("/")[0]] in (split, None)] for files in matches]
