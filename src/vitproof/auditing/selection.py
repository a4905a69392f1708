"""Selection of the probes of an audit."""

from vitproof.artifacts.audit import AuditProtocol
from vitproof.artifacts.outcomes import BENCHMARK_STEP_PREFIX, SHIFT_STEP_PREFIX, AuditStep
from vitproof.auditing.corrupter import DatasetCorrupter
from vitproof.auditing.datasets import AuditDatasets
from vitproof.auditing.probes.accuracy import AccuracyProbe, BenchmarkProbe
from vitproof.auditing.probes.attention import AttentionProbe
from vitproof.auditing.probes.base import Probe
from vitproof.auditing.probes.corruption import CorruptionProbe
from vitproof.auditing.probes.patch import PatchProbe
from vitproof.auditing.probes.redundancy import RedundancyProbe, WeightRedundancyProbe
from vitproof.auditing.probes.shape_bias import ShapeBiasProbe
from vitproof.config.schema import AuditConfig
from vitproof.models.backbones import create_backbone
from vitproof.models.base import BaseClassifier
from vitproof.models.classifier import Classifier


def select_probes(
    protocol: AuditProtocol,
    classifier: BaseClassifier,
    datasets: AuditDatasets,
    config: AuditConfig,
    corrupter: DatasetCorrupter | None,
) -> list[Probe]:
    """Return the probes that implement `protocol`, in the order in which they must run.

    Raises:
        InputError: If the cue-conflict stimuli are given, but `classifier` lacks ImageNet's classes.
    """
    backbone = create_backbone(classifier.model) if isinstance(classifier, Classifier) else None
    has_redundancy = "redundancy" in protocol.probes
    probes: list[Probe] = []
    if backbone and has_redundancy and WeightRedundancyProbe.required_capabilities <= classifier.capabilities:
        probes.append(WeightRedundancyProbe(backbone))
    # Steps are numbered, because the name of a shift set need not be a valid file name. Empty sets keep their number.
    for index, (prefix, metadata) in enumerate(protocol.datasets.items()):
        if prefix in datasets.sets_by_prefix:
            step = f"{SHIFT_STEP_PREFIX}{index}" if index else AuditStep.CLEAN
            probes.append(AccuracyProbe(step, prefix, metadata.has_logit_mask))
    if protocol.patch:
        probes.append(PatchProbe(protocol.patch, protocol.seed))
    if datasets.cue_conflict is not None:
        probes.append(ShapeBiasProbe(datasets.cue_conflict, classifier))
    if backbone and has_redundancy:
        probes.append(RedundancyProbe(backbone))
    if "attention" in protocol.probes:
        probes.append(AttentionProbe())
    if corrupter:
        probes.append(CorruptionProbe(corrupter, config.corruption))
    benchmark_prefixes = [prefix for prefix, metadata in protocol.datasets.items() if metadata.condition_count]
    for name, benchmark in datasets.benchmarks.items():
        index = benchmark_prefixes.index(f"shift/{name}") + 1
        for corruption in dict.fromkeys(corruption for corruption, _ in benchmark.image_sets):
            step = f"{BENCHMARK_STEP_PREFIX}{index}-{corruption}"
            probes.append(BenchmarkProbe(step, f"shift/{name}", benchmark, corruption))
    return probes
