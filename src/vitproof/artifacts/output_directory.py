"""Ownership of an output directory: its manifest, request.json, and its lock."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vitproof.artifacts.record import Record, map_to_key
from vitproof.artifacts.storage import get_temporary_path, read_json, require_writable, write_json
from vitproof.config.fields import flatten_mapping
from vitproof.errors import InputError, format_truncated_list
from vitproof.runtime import distributed

MANIFEST_FILE = "request.json"
_LOCK_FILE = ".lock"
_IGNORED_FILES = (".DS_Store", _LOCK_FILE, MANIFEST_FILE, get_temporary_path(Path(MANIFEST_FILE)).name)
# The data loader workers of a killed process hold its lock for up to five seconds.
_LOCK_TIMEOUT_SECONDS = 7


@dataclass(frozen=True)
class Manifest:
    """The command that owns an output directory, and the inputs on which its results depend.

    Attributes:
        command: Name of the command.
        inputs: The inputs, in stored form.
        migrate_inputs: Converts inputs that an earlier version stored to the form that this version would store.
    """

    command: str
    inputs: Mapping[str, Any]
    migrate_inputs: Callable[[dict[str, Any]], Mapping[str, Any]] = dict


@dataclass(frozen=True, kw_only=True)
class _ManifestRecord(Record):
    command: str = map_to_key("command")
    inputs: dict[str, Any] | None = map_to_key("request")


def check_output_directory(output_directory: Path, command: str) -> None:
    """Raise InputError unless `output_directory` is writable, and is new, empty or the output of `command`."""
    _read_stored_inputs(output_directory, command)


def check_manifest(output_directory: Path, manifest: Manifest) -> None:
    """Raise InputError unless `output_directory` is writable, and is new, empty or has an equal `manifest`."""
    stored_inputs = _read_stored_inputs(output_directory, manifest.command)
    if stored_inputs is None:
        return
    # The round trip through JSON converts tuples to lists.
    stored, requested = json.loads(json.dumps([manifest.migrate_inputs(stored_inputs), manifest.inputs]))
    if differences := diff_mappings(stored, requested):
        raise InputError(
            f"{output_directory} was created from different inputs: {format_truncated_list(differences, 5)}. "
            "Choose another --out."
        )


@contextmanager
def lock_output_directory(output_directory: Path, manifest: Manifest) -> Iterator[None]:
    """Lock `output_directory`, and write `manifest` to it unless it has one.

    Raises:
        InputError: If the lock times out, or the stored manifest differs from `manifest`.
    """
    lock = FileLock(output_directory / _LOCK_FILE)

    def acquire_directory() -> None:
        check_manifest(output_directory, manifest)
        output_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise InputError(
                f"Another process has locked {output_directory}. Wait until it exits, or choose another --out."
            ) from None
        check_manifest(output_directory, manifest)  # The previous holder of the lock may have written one.
        if _read_stored_inputs(output_directory, manifest.command) is None:
            record = _ManifestRecord(command=manifest.command, inputs=dict(manifest.inputs))
            write_json(output_directory / MANIFEST_FILE, record)

    try:
        distributed.run_on_main_process(acquire_directory)
        yield
    finally:
        lock.release()


def reset_manifest(output_directory: Path, command: str) -> None:
    """Clear the stored inputs of the locked `output_directory`, so that `command` can reuse it with any inputs."""
    write_json(output_directory / MANIFEST_FILE, _ManifestRecord(command=command, inputs=None))


def read_manifest_inputs(directory: Path, command: str) -> dict[str, Any] | None:
    """Return the stored inputs of `directory`, or None unless it has a manifest of `command` with inputs."""
    if not (directory / MANIFEST_FILE).is_file():
        return None
    _, record = read_json(directory / MANIFEST_FILE, _ManifestRecord)
    return record.inputs if record.command == command else None


def diff_mappings(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return "key (a against b)" for each dotted key whose values in `first` and `second` differ."""
    first, second = flatten_mapping(first), flatten_mapping(second)
    return [
        f"{key} ({first.get(key)} against {second.get(key)})"
        for key in first | second
        if first.get(key) != second.get(key)
    ]


def _read_stored_inputs(output_directory: Path, command: str) -> dict[str, Any] | None:
    require_writable(output_directory)
    if not (output_directory / MANIFEST_FILE).exists():
        if names := sorted(path.name for path in output_directory.glob("*") if path.name not in _IGNORED_FILES):
            raise InputError(
                f"{output_directory} already contains other files ({format_truncated_list(names, 3)}). "
                "Choose another --out."
            )
        return None
    _, record = read_json(output_directory / MANIFEST_FILE, _ManifestRecord)
    if record.command != command:
        raise InputError(
            f"{output_directory} contains the output of `vitproof {record.command}`. Choose another --out."
        )
    return record.inputs
