"""The files of a model in a local directory or on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open

from vitproof.artifacts.model import CONFIG_FILE, WEIGHTS_FILE
from vitproof.errors import InputError, format_exception

SHARD_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Repository:
    """The model `name`, in a local `directory` or, if that is None, on the Hub as "owner/model[@revision]"."""

    name: str
    directory: Path | None

    @property
    def hub_id(self) -> str:
        """The Hub id, with any revision."""
        return self.name.removeprefix("hf-hub:").removeprefix("hf_hub:")

    def fetch_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if necessary, or None if it does not exist."""
        if self.directory is not None:
            return self.directory / filename if (self.directory / filename).is_file() else None
        repository_id, _, revision = self.hub_id.partition("@")
        try:
            return Path(hf_hub_download(repository_id, filename, revision=revision or None))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError:
            if try_to_load_from_cache(repository_id, filename, revision=revision or None) is _CACHED_NO_EXIST:
                return None
            # Offline, the Hub cannot confirm that a sharded model has no single weights file.
            cached_index = try_to_load_from_cache(repository_id, SHARD_INDEX_FILE, revision=revision or None)
            if filename == WEIGHTS_FILE and isinstance(cached_index, str):
                return None
            raise

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """Return the object in `filename`, or None if it does not exist. Raise InputError if it is malformed."""
        if (path := self.fetch_file(filename)) is None:
            return None
        with _report_malformed_file(path):
            if not isinstance(content := json.loads(path.read_bytes()), dict):
                raise ValueError("it must contain a JSON object")
        return content

    def read_config(self) -> dict[str, Any]:
        """Return the content of config.json. Raise InputError if there is none."""
        if (config := self.read_json(CONFIG_FILE)) is None:
            raise InputError(
                f"{self.name} has no {CONFIG_FILE}, so it is neither a finished run nor a saved model. "
                "For a file of weights, pass that file, with --architecture."
            )
        return config

    def fetch_weights(self) -> list[Path]:
        """Return the local path of the safetensors file, or of each shard. Raise InputError if one is unreadable."""
        path = self.fetch_file(WEIGHTS_FILE)
        paths = [path] if path else self._fetch_shards()
        for path in paths:
            with _report_malformed_file(path), safe_open(path, "np"):
                pass  # Opening checks the header against the length of the file.
        return paths

    def _fetch_shards(self) -> list[Path]:
        if (index := self.read_json(SHARD_INDEX_FILE)) is None:
            raise InputError(
                f"{self.name} has no {WEIGHTS_FILE}. Pickled checkpoints are not loaded from a directory: save it as "
                "safetensors, or pass the file itself, with --architecture."
            )
        paths = []
        for shard_name in sorted(set(index["weight_map"].values())):
            if not shard_name.endswith(".safetensors"):
                raise InputError(f"The {SHARD_INDEX_FILE} of {self.name} lists {shard_name}, which is not safetensors.")
            if (shard_path := self.fetch_file(shard_name)) is None:
                raise InputError(f"The {SHARD_INDEX_FILE} of {self.name} lists {shard_name}, which does not exist.")
            paths.append(shard_path)
        return paths


@contextmanager
def use_cached_hub_files(is_enabled: bool) -> Iterator[None]:
    """If `is_enabled`, serve Hub downloads from the cache alone. timm has no argument for that."""
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or is_enabled
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def _report_malformed_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {format_exception(error)} Download, copy or save it again.") from error
