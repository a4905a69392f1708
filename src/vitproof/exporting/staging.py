"""The steps that all export formats share: destination checks, optional packages and the staging directory."""

import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

from vitproof.artifacts.storage import find_nearest_existing_path, require_writable
from vitproof.errors import InputError


def require_unused_path(path: Path, is_directory: bool) -> None:
    """Raise InputError if `path` exists or is not writable. If `is_directory` is set, allow an empty directory."""
    if os.path.lexists(path) and not (is_directory and path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists, and export does not overwrite files. Choose another --out.")
    require_writable(path)


def require_packages(packages: Sequence[str], export_format: str) -> None:
    """Import the `packages` that `export_format` requires. Raise InputError for the first one that fails."""
    for package in packages:
        try:
            import_module(package)
        except ImportError as error:
            if package == "onnxruntime" and sys.version_info >= (3, 15):
                hint = "onnxruntime has no build for Python 3.15. Use Python 3.14 for ONNX export."
            else:
                hint = f"Install it with `pip install {' '.join(sorted(packages))}`."
            raise InputError(f"--format {export_format} requires {package} ({error}). {hint}") from error


@contextmanager
def stage_export(path: Path) -> Iterator[Path]:
    """Yield a temporary path on the file system of `path`, and move the file or directory written there to `path`.

    If the body raises an exception, `path` is left unchanged.

    Raises:
        InputError: If the move would overwrite a file that was created during the export.
    """
    parent_directory = find_nearest_existing_path(path)
    with tempfile.TemporaryDirectory(suffix=".partial", prefix=".export-", dir=parent_directory) as staging_directory:
        temporary_path = Path(staging_directory, "export")
        yield temporary_path
        if path.is_dir() and temporary_path.is_dir():
            # Keep the existing directory, which may be a mount point or the working directory of a process.
            destinations_by_source = {source: path / source.name for source in temporary_path.iterdir()}
        else:
            destinations_by_source = {temporary_path: path}
        if any(map(os.path.lexists, destinations_by_source.values())):
            raise InputError(f"Another process wrote to {path} during the export. Choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        for source, destination in destinations_by_source.items():
            source.rename(destination)


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Discard warnings, log records and writes to `sys.stdout` and `sys.stderr`, such as progress bars."""
    previous_disable_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_disable_level)
