"""comparison.json: the scores of each contender, their paired differences, and the verdict."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vitproof.artifacts.audit import DatasetMetadata, Estimate, GateResult
from vitproof.artifacts.record import Record, map_to_key
from vitproof.artifacts.storage import write_json

COMPARISON_SUMMARY_FILE = "comparison.json"


@dataclass(frozen=True, kw_only=True)
class ContenderRecord(Record):
    """One model, or the runs of one recipe, averaged over `seeds`. `audit_paths` are relative to the comparison."""

    audit_paths: list[str] = map_to_key("audits")
    seeds: list[int] = map_to_key("seeds")
    training_seconds: float | None = map_to_key("training_seconds")
    metrics: dict[str, Estimate] = map_to_key("metrics")


@dataclass(frozen=True, kw_only=True)
class Verdict(Record):
    """The conclusion about a candidate. `outcome` is "better", "worse", "no clear difference" or "not measured"."""

    outcome: str = map_to_key("outcome")
    headline: str = map_to_key("headline")
    details: list[str] = map_to_key("details")


@dataclass(frozen=True, kw_only=True)
class CandidateRecord(Record):
    """The `differences` of one candidate from the baseline, by metric, and the verdict on them."""

    differences: dict[str, Estimate] = map_to_key("differences")
    verdict: Verdict = map_to_key("verdict")


@dataclass(frozen=True, kw_only=True)
class ComparisonRecord(Record):
    """The content of comparison.json.

    `candidates` holds every contender but the baseline. `datasets` describes the images that all the audits scored.
    """

    headline: str = map_to_key("verdict")
    baseline_name: str = map_to_key("baseline")
    covers_seed_noise: bool = map_to_key("covers_seed_noise")
    exclusion_notes: list[str] = map_to_key("left_out")
    datasets: dict[str, DatasetMetadata] = map_to_key("sets")
    contenders: dict[str, ContenderRecord] = map_to_key("contenders")
    candidates: dict[str, CandidateRecord] = map_to_key("comparisons")
    gates: list[GateResult] = map_to_key("gates")


@dataclass(frozen=True)
class Comparison:
    """A finished comparison. It is path-like.

    Attributes:
        directory: The directory of comparison.json and the report.
        summary: The content of comparison.json.
    """

    directory: Path
    summary: dict[str, Any]
    record: ComparisonRecord = field(repr=False)

    @classmethod
    def write(cls, directory: Path, record: ComparisonRecord) -> Self:
        """Write `record` to comparison.json in `directory`."""
        summary = write_json(directory / COMPARISON_SUMMARY_FILE, record)
        return cls(directory, summary, ComparisonRecord.from_dict(summary))

    def __fspath__(self) -> str:
        return str(self.directory)

    @property
    def passed(self) -> bool:
        """Whether every gate passed."""
        return all(gate.passed for gate in self.record.gates)
