"""The probe that stores thumbnails with their attention rollout (Abnar and Zuidema, 2020)."""

from typing import override

import numpy as np
from torch import Tensor

from vitproof.artifacts.outcomes import AuditStep, Thumbnail
from vitproof.auditing.probes.base import Probe, ProbeContext, ProbeResult
from vitproof.auditing.scorer import DatasetScorer, encode_thumbnails
from vitproof.inference.torch_model import TorchModel
from vitproof.models.base import Capability

_SAMPLE_SIZE = 400
# For 196 tokens.
_CPU_BATCH_SIZE = 4
_ACCELERATOR_BATCH_SIZE = 16


class AttentionProbe(Probe):
    """Computes the rollout on a fixed sample of the clean set and of each shift set."""

    step = AuditStep.ATTENTION
    required_capabilities = frozenset({Capability.ATTENTION})

    @override
    def list_conditions(self) -> list[str]:
        return []

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        thumbnails = []
        for prefix, scorer in context.scorers.items():
            thumbnails += _compute_rollout_thumbnails(prefix, scorer, context.torch_model)
        return ProbeResult(thumbnails=thumbnails)


def get_attention_batch_size(model: TorchModel) -> int:
    """Return a batch size at which the attention maps of all blocks of `model` fit in memory together."""
    token_count = model.preprocessing.size.area / (model.backbone.patch_size or 16) ** 2
    reference_batch_size = _CPU_BATCH_SIZE if model.device_context.device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
    return max(round(reference_batch_size * (196 / token_count) ** 2), 1)


def _compute_rollout_thumbnails(prefix: str, scorer: DatasetScorer, model: TorchModel) -> list[Thumbnail]:
    def compute_rollouts(batch_indices: np.ndarray, images: Tensor) -> dict[str, np.ndarray]:
        with model.prepare_inputs(images) as inputs:
            logits, rollouts = model.backbone.compute_rollout(inputs)
        return {
            "predictions": scorer.score_logits(batch_indices, logits.float().cpu()),
            "rollouts": rollouts.cpu().numpy(),
            "jpegs": encode_thumbnails(images),
        }

    indices = scorer.select_sample(_SAMPLE_SIZE)
    outputs = scorer.evaluator.evaluate(
        compute_rollouts, f"attention, {prefix}", indices=indices, max_batch_size=get_attention_batch_size(model)
    )
    thumbnails = scorer.build_thumbnails(prefix, indices, outputs["predictions"], outputs["jpegs"])
    return [
        thumbnail.with_attention(rollout) for thumbnail, rollout in zip(thumbnails, outputs["rollouts"], strict=True)
    ]
