"""The probe on generated corruptions (Hendrycks and Dietterich, 2019)."""

from collections.abc import Iterator
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from vitproof.artifacts.outcomes import AuditStep
from vitproof.auditing.corrupter import DatasetCorrupter
from vitproof.auditing.probes.base import Probe, ProbeContext, ProbeResult
from vitproof.config.schema import CorruptionProbeConfig
from vitproof.corruptions import NAMES, SETS, SEVERITIES
from vitproof.seeding import derive_seed


class _SweepPass(NamedTuple):
    """One pass over the dataset: a corruption, and the (N,) severity of each image."""

    corruption: str
    severities: np.ndarray


class CorruptionProbe(Probe):
    """Classifies the clean images after `corrupter` applies the corruptions that `config` selects."""

    step = AuditStep.CORRUPTION

    def __init__(self, corrupter: DatasetCorrupter, config: CorruptionProbeConfig) -> None:
        self.corrupter, self.config = corrupter, config

    @override
    def list_conditions(self) -> list[str]:
        return [f"corruption/{name}/{severity}" for name in SETS[self.config.set] for severity in SEVERITIES]

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        scorer, corrupter, preprocessing = context.clean_scorer, self.corrupter, context.model.preprocessing
        content_hashes = scorer.images.content_hashes
        passes = self._plan_passes(content_hashes)

        def create_views(indices: np.ndarray, images: Tensor) -> Iterator[tuple[str, Tensor]]:
            for pass_name, (corruption, severities) in passes.items():
                corrupted_images = torch.empty_like(images)
                for severity in np.unique(severities[indices]).tolist():
                    rows = np.flatnonzero(severities[indices] == severity).tolist()
                    hashes = content_hashes[indices[rows]]
                    corrupted_images[rows] = corrupter.corrupt_images(images[rows], hashes, corruption, severity)
                yield (
                    pass_name,
                    corrupter.resize_for_model(corrupter.apply_encoding_loss(corrupted_images), preprocessing),
                )

        transform = corrupter.get_input_transform(preprocessing)
        predictions = scorer.classify_views(create_views, "corruptions", transform=transform)
        return ProbeResult(
            [
                scorer.build_outcomes(
                    f"corruption/{corruption}/{severity}",
                    predictions[pass_name],
                    np.flatnonzero(severities == severity),
                )
                for pass_name, (corruption, severities) in passes.items()
                for severity in np.unique(severities)
            ]
        )

    def _plan_passes(self, content_hashes: np.ndarray) -> dict[str, _SweepPass]:
        """Return five passes per corruption for the full sweep, and one for the sampled sweep.

        In the sampled sweep, the severity of an image cycles over the corruptions from a per-image offset.
        """
        names, severity_count = SETS[self.config.set], len(SEVERITIES)
        if self.config.sweep == "full":
            return {
                f"{name}/{severity}": _SweepPass(name, np.full(len(content_hashes), severity, np.int8))
                for name in names
                for severity in SEVERITIES
            }
        seeds = [derive_seed(self.corrupter.seed, "severity", content_hash) for content_hash in content_hashes.tolist()]
        offsets = (np.array(seeds) % severity_count).astype(np.int8)
        return {name: _SweepPass(name, (offsets + NAMES.index(name)) % severity_count + 1) for name in names}
