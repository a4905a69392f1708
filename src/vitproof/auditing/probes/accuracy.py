"""The probes that classify images without modifying them: the clean set, shift sets and corruption benchmarks."""

from dataclasses import dataclass
from typing import override

import numpy as np

from vitproof.auditing.image_keys import derive_keys_from_names
from vitproof.auditing.probes.base import Probe, ProbeContext, ProbeResult
from vitproof.auditing.scorer import DatasetScorer, encode_thumbnails
from vitproof.data.sources.benchmarks import CorruptionBenchmark
from vitproof.inference.evaluator import DatasetEvaluator

_MAX_ERROR_THUMBNAILS = 12


@dataclass
class AccuracyProbe(Probe):
    """Classifies the dataset whose metrics start with `prefix`, and keeps thumbnails of the most confident errors."""

    step: str
    prefix: str
    has_logit_mask: bool

    @override
    def list_conditions(self) -> list[str]:
        return [self.prefix, f"{self.prefix}/unmasked"] if self.has_logit_mask else [self.prefix]

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        scorer = context.scorers[self.prefix]
        predictions = scorer.classify_images(self.prefix)
        outcomes = [scorer.build_outcomes(self.prefix, predictions)]
        if self.has_logit_mask:
            outcomes.append(scorer.build_unmasked_outcomes(f"{self.prefix}/unmasked", predictions))

        error_indices = np.flatnonzero(predictions["class_index"] != scorer.labels)
        indices = error_indices[np.argsort(-predictions["confidence"][error_indices])[:_MAX_ERROR_THUMBNAILS]]
        outputs = scorer.evaluator.evaluate(lambda _, images: {"jpegs": encode_thumbnails(images)}, indices=indices)
        thumbnails = scorer.build_thumbnails(self.prefix, indices, predictions[indices], outputs.get("jpegs", []))
        return ProbeResult(outcomes, thumbnails)


@dataclass
class BenchmarkProbe(Probe):
    """Classifies every severity of one `corruption` of ImageNet-C or CIFAR-C, whose metrics start with `prefix`."""

    step: str
    prefix: str
    benchmark: CorruptionBenchmark
    corruption: str

    @override
    def list_conditions(self) -> list[str]:
        return [f"{self.prefix}/{self.corruption}/{severity}" for severity in self._list_severities()]

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        preprocessing = context.model.preprocessing
        transform = preprocessing.without_crop() if self.benchmark.layout == "ImageNet-C" else preprocessing
        outcomes = []
        for severity, condition in zip(self._list_severities(), self.list_conditions(), strict=True):
            images = self.benchmark.image_sets[self.corruption, severity]
            scorer = DatasetScorer(DatasetEvaluator(images, context.model, [transform]), derive_keys_from_names(images))
            outcomes.append(scorer.build_outcomes(condition, scorer.classify_images(condition)))
        return ProbeResult(outcomes)

    def _list_severities(self) -> list[int]:
        return [severity for corruption, severity in self.benchmark.image_sets if corruption == self.corruption]
