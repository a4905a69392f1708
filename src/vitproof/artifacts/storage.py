"""Atomic writes, and versioned JSON files."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from vitproof.artifacts.record import Record
from vitproof.errors import InputError

FORMAT_VERSION = 1
_FORMAT_KEY = "format"


def get_temporary_path(path: Path) -> Path:
    """Return the path to which `write_atomically` writes before it replaces `path`."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and move the file written there to `path` if the body succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # ENOSPC carries no file name.
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write `tensors` and `metadata` to the safetensors file `path` atomically."""
    # safetensors rejects tensors that share storage.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(copies, metadata))


def encode_with_version(record: Record) -> dict[str, Any]:
    """Return the stored form of `record`, preceded by the format version."""
    return {_FORMAT_KEY: FORMAT_VERSION, **record.to_dict()}


def write_json(path: Path, record: Record) -> dict[str, Any]:
    """Write `record` and the format version to `path` atomically, and return the file's parsed content."""
    text = json.dumps(encode_with_version(record), indent=1, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n")
    return json.loads(text)


def read_json[R: Record](path: Path, record_class: type[R]) -> tuple[dict[str, Any], R]:
    """Return the content of the file `path`, both as JSON data and as an instance of `record_class`.

    Raises:
        InputError: If the file is unreadable or malformed, or has a format newer than `FORMAT_VERSION`.
    """
    try:
        content = json.loads(path.read_bytes())
        if (version := content[_FORMAT_KEY]) <= FORMAT_VERSION:
            return content, record_class.from_dict(content)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt, or was not written by vitproof ({error}).") from None
    raise InputError(f"{path} has format {version}, but the latest supported is {FORMAT_VERSION}. Upgrade vitproof.")


def find_nearest_existing_path(path: Path) -> Path:
    """Return `path` if it exists, otherwise its nearest ancestor that does."""
    return next(candidate for candidate in (path, *path.absolute().parents) if os.path.lexists(candidate))


def require_writable(path: Path) -> None:
    """Raise InputError unless `path` is a writable directory, or can be created in one."""
    existing_path = find_nearest_existing_path(path)
    if not existing_path.is_dir():
        raise InputError(f"Cannot write to {path}: {existing_path} is not a directory. Choose another --out.")
    if not os.access(existing_path, os.W_OK):
        raise InputError(f"Cannot write to {path}: permission denied. Choose another --out.")
