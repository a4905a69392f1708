"""The probes of redundancy in tokens, attention heads and weights (Chen et al., 2022)."""

from typing import override

import numpy as np
import torch
from torch import Tensor

from vitproof import diversity
from vitproof.artifacts.outcomes import AuditStep, Column, build_outcome_table, dictionary_encode
from vitproof.auditing.probes.attention import get_attention_batch_size
from vitproof.auditing.probes.base import Probe, ProbeContext, ProbeResult
from vitproof.models.backbones.base import Backbone, BackboneOutput, FeatureRequest
from vitproof.models.base import Capability

LAYER_MEASURES = (
    "token_similarity",
    "token_similarity_to_last",
    "head_similarity",
    "head_similarity_to_last",
    "attention_spread",
    "head_distance",
)
_SAMPLE_SIZE = 1000
_RETAINED_RANK_PERCENTAGES = (1, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90)


class RedundancyProbe(Probe):
    """Computes `LAYER_MEASURES` for each block of `backbone`, on a fixed sample of the clean set.

    For a ConvNeXt, which has no attention and changes its width with each layer, it computes only the first measure.
    """

    step = AuditStep.REDUNDANCY
    required_capabilities = frozenset({Capability.TOKENS})

    def __init__(self, backbone: Backbone) -> None:
        self.layer_indices = tuple(range(1, backbone.depth + 1))
        self.measures = LAYER_MEASURES if backbone.has_blocks else LAYER_MEASURES[:1]

    @override
    def list_conditions(self) -> list[str]:
        return [f"redundancy/{measure}/{index}" for measure in self.measures for index in self.layer_indices]

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        model, scorer = context.torch_model, context.clean_scorer
        request = FeatureRequest(tokens=self.layer_indices, attention=tuple(range(len(model.backbone.stages))))

        def compute_measures(_indices: np.ndarray, images: Tensor) -> dict[str, np.ndarray]:
            with model.prepare_inputs(images) as inputs:
                output = model.backbone(inputs, request)
            values = compute_layer_measures(output, model.backbone.stages).mT.flatten(1).cpu().numpy()
            return dict(zip(self.list_conditions(), values.T, strict=True))

        indices = scorer.select_sample(_SAMPLE_SIZE)
        values_by_condition = scorer.evaluator.evaluate(
            compute_measures, "redundancy", indices=indices, max_batch_size=get_attention_batch_size(model)
        )
        image_columns = scorer.build_image_columns(indices)
        return ProbeResult(
            [
                build_outcome_table(condition, image_columns | {Column.VALUE: values})
                for condition, values in values_by_condition.items()
            ]
        )


class WeightRedundancyProbe(Probe):
    """Analyzes the spectrum of each weight matrix of `backbone`. Its outcomes have one row per matrix."""

    step = AuditStep.WEIGHTS
    required_capabilities = frozenset({Capability.WEIGHTS})
    requires_float32_weights = True

    def __init__(self, backbone: Backbone) -> None:
        self.block_count = len(backbone.stages)

    @override
    def list_conditions(self) -> list[str]:
        conditions = [f"redundancy/effective_rank/{index + 1}" for index in range(self.block_count)]
        return conditions + [f"redundancy/weight_lost/{percentage}" for percentage in _RETAINED_RANK_PERCENTAGES]

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        outcomes = []
        for block_index in range(self.block_count):
            matrices = context.torch_model.backbone.get_weight_matrices(block_index)
            spectra = [diversity.compute_spectrum(matrix.detach().cpu().double()) for matrix in matrices.values()]
            values_by_measure = {
                f"effective_rank/{block_index + 1}": list(map(diversity.compute_effective_rank, spectra))
            }
            for percentage in _RETAINED_RANK_PERCENTAGES:
                values_by_measure[f"weight_lost/{percentage}"] = [
                    diversity.compute_residual_energy(spectrum)[round(len(spectrum) * percentage / 100)]
                    for spectrum in spectra
                ]
            rows = np.arange(len(matrices))
            matrix_columns = {
                Column.IMAGE_KEY: (rows + block_index * len(matrices)).astype(np.uint64),
                Column.NAME: dictionary_encode(rows, [f"layer {block_index + 1} {name}" for name in matrices]),
            }
            for measure, values in values_by_measure.items():
                columns = matrix_columns | {Column.VALUE: torch.stack(values).float().numpy()}
                outcomes.append(build_outcome_table(f"redundancy/{measure}", columns))
        return ProbeResult(outcomes)


def compute_layer_measures(output: BackboneOutput, stages: tuple[int, ...]) -> Tensor:
    """Return `LAYER_MEASURES` of shape (B, blocks, measures) from the tokens and attention maps of every block.

    `stages` is the stage of each block. The measures that end in "to_last" compare with the last block of that stage.
    Without `stages`, return only the first measure, for each layer of tokens in `output`.
    """
    if not stages:
        values_by_layer = [
            diversity.absolute_cosine(grid.flatten(1, 2), diagonal=False) for grid in output.tokens.values()
        ]
        return torch.stack(values_by_layer, dim=1).unsqueeze(2)
    last_block_by_stage = {stage: block_index for block_index, stage in enumerate(stages)}
    values_by_block = []
    for block_index, stage in enumerate(stages):
        block_pair = (block_index, last_block_by_stage[stage])
        tokens, last_tokens = (output.tokens[index + 1].flatten(1, 2) for index in block_pair)
        heads, last_heads = (output.attention[index].flatten(3) for index in block_pair)
        values = (
            diversity.absolute_cosine(tokens, diagonal=False),
            diversity.aligned_cosine(tokens, last_tokens),
            diversity.absolute_cosine(heads, diagonal=False).mean(dim=1),
            diversity.aligned_cosine(heads, last_heads).mean(dim=1),
            heads.std(dim=3).mean(dim=(1, 2)),
            diversity.mean_squared_distance(heads).mean(dim=1),
        )
        values_by_block.append(torch.stack(values, dim=1))
    return torch.stack(values_by_block, dim=1)
