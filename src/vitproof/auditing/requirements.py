"""Matching of the capabilities that each probe requires against those of a model."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from vitproof.auditing.probes.accuracy import AccuracyProbe
from vitproof.auditing.probes.attention import AttentionProbe
from vitproof.auditing.probes.base import Probe
from vitproof.auditing.probes.corruption import CorruptionProbe
from vitproof.auditing.probes.patch import PatchProbe
from vitproof.auditing.probes.redundancy import RedundancyProbe, WeightRedundancyProbe
from vitproof.config.schema import ProbeName
from vitproof.errors import InputError
from vitproof.models.base import BaseClassifier

# The first class is the probe itself. Any other is a further step of it, which runs if the model supports it.
_PROBE_CLASSES: dict[ProbeName, tuple[type[Probe], ...]] = {
    "clean": (AccuracyProbe,),
    "patch": (PatchProbe,),
    "corruption": (CorruptionProbe,),
    "redundancy": (RedundancyProbe, WeightRedundancyProbe),
    "attention": (AttentionProbe,),
}


class ProbePlan(NamedTuple):
    """The `names` of the probes that run, in canonical order, and the reason for each skipped probe or step."""

    names: tuple[str, ...]
    skip_reasons: dict[str, str]


def plan_probes(requested_names: Sequence[str] | None, classifier: BaseClassifier) -> ProbePlan:
    """Plan `requested_names` plus "clean" or, if that is None, every probe that `classifier` supports.

    Raises:
        InputError: If `classifier` lacks a capability that a requested probe requires.
    """
    names, skip_reasons = [], {}
    for name in get_args(ProbeName):
        if requested_names is not None and name not in ("clean", *requested_names):
            continue
        probe_class, *step_classes = _PROBE_CLASSES[name]
        if reason := _find_skip_reason(probe_class, classifier):
            if requested_names is not None:
                raise InputError(f"The {name} probe {reason}. Omit it from --probes, or audit another model.")
            skip_reasons[name] = reason
            continue
        names.append(name)
        for step_class in step_classes:
            if reason := _find_skip_reason(step_class, classifier):
                skip_reasons[str(step_class.step)] = reason
    return ProbePlan(tuple(names), skip_reasons)


def _find_skip_reason(probe_class: type[Probe], classifier: BaseClassifier) -> str | None:
    if missing_capabilities := sorted(probe_class.required_capabilities - classifier.capabilities):
        return f"requires {' and '.join(missing_capabilities)}, which {classifier.description} does not provide"
    return None
