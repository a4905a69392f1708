"""The interface of a probe."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import pyarrow as pa

from vitproof.artifacts.outcomes import Thumbnail
from vitproof.auditing.scorer import DatasetScorer
from vitproof.inference.model import InferenceModel
from vitproof.inference.torch_model import TorchModel
from vitproof.models.base import Capability


@dataclass(frozen=True)
class ProbeContext:
    """The audited model, and the scorers of the clean set and of each shift set, by metric prefix."""

    model: InferenceModel
    scorers: dict[str, DatasetScorer]

    @property
    def torch_model(self) -> TorchModel:
        """The model with its layers, for a probe that requires a capability."""
        assert isinstance(self.model, TorchModel)
        return self.model

    @property
    def clean_scorer(self) -> DatasetScorer:
        """The scorer of the clean set."""
        return self.scorers["clean"]


@dataclass(frozen=True)
class ProbeResult:
    """The outcome table of each condition of a probe, and its thumbnails. Both are complete on every rank."""

    outcomes: list[pa.Table] = field(default_factory=list)
    thumbnails: list[Thumbnail] = field(default_factory=list)


class Probe(ABC):
    """One resumable step of an audit. Its constructor raises InputError if the data cannot support it.

    Attributes:
        step: The name under which its result is stored.
        required_capabilities: What it requires of the model in addition to logits.
        requires_float32_weights: Whether it must run before the weights are cast to the audit's precision.
    """

    step: str
    required_capabilities: ClassVar[frozenset[Capability]] = frozenset()
    requires_float32_weights = False

    @abstractmethod
    def list_conditions(self) -> list[str]:
        """Return the conditions for which `run` can produce outcomes."""

    @abstractmethod
    def run(self, context: ProbeContext) -> ProbeResult:
        """Run the probe. Every process must call this."""
