"""audit.json: the protocol, metrics and gate results of an audit."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict

import pyarrow as pa

from vitproof.artifacts.model import PREPROCESSING_CODEC
from vitproof.artifacts.outcomes import Thumbnail, read_outcomes, read_thumbnails
from vitproof.artifacts.record import Codec, Record, map_to_key
from vitproof.artifacts.run import RunRecord
from vitproof.artifacts.storage import encode_with_version, read_json, write_json
from vitproof.errors import InputError
from vitproof.preprocessing import Preprocessing

AUDIT_SUMMARY_FILE = "audit.json"
AUDIT_SUBDIRECTORY = "audit"
"""The directory within a run that holds its audit."""

_OPTIONAL_RUN_CODEC = Codec(
    lambda run: encode_with_version(run) if run else None,
    lambda content: RunRecord.from_dict(content) if content else None,
)


class Estimate(TypedDict):
    """The `value` of a metric, the bounds `low` and `high` of its 95% interval, and the number `n` of images."""

    value: float
    low: float
    high: float
    n: int


@dataclass(frozen=True, kw_only=True)
class DatasetMetadata(Record):
    """One scored dataset.

    Attributes:
        image_count: Number of images, including the excluded ones. `fingerprint` covers the same images.
        trained_image_count: Number of scored images on which the model was trained. Only version 0.2 scored any.
        excluded_image_count: Number of images that were not scored, because the model was trained on them or on
            related images.
        group_count: Number of groups of related images among the scored images.
        group_source: How the groups were determined, such as "column 'track'".
        unscored_classes: The classes that should be scored, but have no scored image.
        selection_image_count: Number of its images on which the run's settings or epoch were selected.
        bit_depth: The depth by which its deep images were scaled, if it has any that state none.
        condition_count: For a corruption benchmark, the number of (corruption, severity) pairs.
        supports_mce: For a corruption benchmark, whether both it and the model have ImageNet's classes.
    """

    origin: str = map_to_key("origin")
    image_count: int = map_to_key("images")
    fingerprint: str = map_to_key("fingerprint")
    benchmark: str | None = map_to_key("benchmark")
    has_logit_mask: bool = map_to_key("masked")
    skipped_images: tuple[str, ...] = map_to_key("skipped")
    trained_image_count: int = map_to_key("trained_on")
    selection_image_count: int = map_to_key("chosen_on")
    excluded_image_count: int = map_to_key("excluded", default=0)
    group_count: int | None = map_to_key("groups", default=None)
    group_source: str | None = map_to_key("grouped_by", default=None)
    unscored_classes: tuple[str, ...] = map_to_key("unscored_classes", default=())
    bit_depth: int | None = map_to_key("bit_depth", default=None, omit_default=True)
    condition_count: int | None = map_to_key("cells", default=None, omit_default=True)
    supports_mce: bool | None = map_to_key("mce", default=None, omit_default=True)


@dataclass(frozen=True, kw_only=True)
class PatchProtocol(Record):
    """The views of the patch probe."""

    tile_sizes: tuple[int, ...] = map_to_key("tiles")
    infill_tile_size: int = map_to_key("infill_tile")
    infill_rates: tuple[float, ...] = map_to_key("infill_rates")


@dataclass(frozen=True, kw_only=True)
class CorruptionProtocol(Record):
    """The inputs of the corruption probe. `frost_source` is "generated", or the fingerprint of the photographs."""

    image_source: str = map_to_key("files", default="generated")
    profile: str = map_to_key("profile")
    sweep: str = map_to_key("sweep")
    jpeg_quality: int | None = map_to_key("jpeg_quality")
    frost_source: str = map_to_key("frost")
    subset: str = map_to_key("set", default="all", omit_default=True)


@dataclass(frozen=True, kw_only=True)
class AuditProtocol(Record):
    """Everything on which the scores of an audit depend. `datasets` is keyed by the prefix of each set's metrics."""

    model_name: str = map_to_key("model")
    model_fingerprint: str = map_to_key("weights")
    class_count: int = map_to_key("classes")
    stages: tuple[int, ...] = map_to_key("stages")
    patch_size: int | None = map_to_key("patch_size")
    preprocessing: Preprocessing = map_to_key("preprocessing", codec=PREPROCESSING_CODEC)
    precision: str = map_to_key("precision")
    seed: int = map_to_key("seed")
    probes: tuple[str, ...] = map_to_key("probes")
    is_synthetic: bool = map_to_key("synthetic")
    datasets: dict[str, DatasetMetadata] = map_to_key("sets")
    patch: PatchProtocol | None = map_to_key("patch", default=None, omit_default=True)
    corruption: CorruptionProtocol | None = map_to_key("corruption", default=None, omit_default=True)
    finished_steps: tuple[str, ...] = map_to_key("steps", default=(), omit_default=True)

    @property
    def mce_prefixes(self) -> list[str]:
        """The metric prefixes of the datasets for which mCE is defined."""
        return [prefix for prefix, metadata in self.datasets.items() if metadata.supports_mce]


@dataclass(frozen=True, kw_only=True)
class GateResult(Record):
    """The result of one gate. `value` is None if its metric could not be measured."""

    description: str = map_to_key("gate")
    value: float | None = map_to_key("value")
    passed: bool = map_to_key("passed")


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Record):
    """The content of audit.json. `run` is None unless the audited model is a run.

    `skipped_probes` has a clause for each probe or step that the model does not support, which states the reason.
    """

    protocol: AuditProtocol = map_to_key("protocol")
    skipped_probes: dict[str, str] | None = map_to_key("skipped_probes", default=None, omit_default=True)
    metrics: dict[str, Estimate] = map_to_key("metrics")
    gates: list[GateResult] = map_to_key("gates")
    run: RunRecord | None = map_to_key("training", default=None, codec=_OPTIONAL_RUN_CODEC)


@dataclass(frozen=True)
class Audit:
    """A finished audit. It is path-like, so it can be passed to `compare` and `export`.

    Attributes:
        directory: The audit directory.
        summary: The content of audit.json.
    """

    directory: Path
    summary: dict[str, Any]
    record: AuditRecord = field(repr=False)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the audit at `path`: an audit directory, its audit.json, or a run directory that contains an audit.

        Raises:
            InputError: If `path` holds no finished audit, or the audit is corrupt.
        """
        for candidate in (path / AUDIT_SUMMARY_FILE, path / AUDIT_SUBDIRECTORY / AUDIT_SUMMARY_FILE, path):
            if candidate.name == AUDIT_SUMMARY_FILE and candidate.is_file():
                return cls(candidate.parent, *read_json(candidate, AuditRecord))
        reason = f"has no {AUDIT_SUMMARY_FILE}" if path.exists() else "does not exist"
        raise InputError(f"{path} {reason}. Pass the --out directory of a finished `vitproof audit`.")

    @classmethod
    def write(cls, directory: Path, record: AuditRecord) -> Self:
        """Write `record` to audit.json in `directory`."""
        summary = write_json(directory / AUDIT_SUMMARY_FILE, record)
        return cls(directory, summary, AuditRecord.from_dict(summary))

    def __fspath__(self) -> str:
        return str(self.directory)

    @property
    def metrics(self) -> dict[str, Estimate]:
        """Every metric by name, as a dictionary with the keys `value`, `low`, `high` and `n`."""
        return self.record.metrics

    @property
    def passed(self) -> bool:
        """Whether every gate passed."""
        return all(gate.passed for gate in self.record.gates)

    def read_outcomes(self, *steps: str) -> dict[str, pa.Table]:
        """Return the outcomes of `steps`, or of all steps, by condition."""
        return read_outcomes(self.directory, steps or self.record.protocol.finished_steps)

    @functools.cached_property
    def thumbnails(self) -> dict[str, list[Thumbnail]]:
        """The thumbnails of each step that stored any."""
        return read_thumbnails(self.directory, self.record.protocol.finished_steps)
