"""The diversity terms of Chen et al. (2022) on tokens, attention heads and weight matrices."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import Generator, Tensor

from vitproof import diversity
from vitproof.config.schema import DiversityConfig
from vitproof.errors import InputError
from vitproof.models.backbones.base import Backbone, BackboneOutput
from vitproof.objective.plugins import resolve_function
from vitproof.objective.presets import TOKEN_ONLY_TERMS

MEASURES: dict[str, Callable[..., Tensor]] = {
    "cosine": diversity.cosine,
    "absolute_cosine": diversity.absolute_cosine,
    "soft_orthogonality": diversity.soft_orthogonality,
    "eigenvalue_gap": diversity.eigenvalue_gap,
    "separation": diversity.separation,
    "gram_determinant": diversity.gram_determinant,
}
ACROSS_MEASURES: dict[str, Callable[..., Tensor]] = {
    "contrastive": diversity.contrastive,
    "aligned_cosine": diversity.aligned_cosine,
}


class DiversityRegularizer:
    """Computes those of the terms "within", "across", "attention" and "weights" that are in `enabled_terms`.

    Terms on activations are averaged over images and layers. The term on weights is summed over matrices.

    Attributes:
        token_layers: Indices of the layers whose patch tokens the terms require.
        attention_blocks: Indices of the blocks whose attention maps the terms require.

    Raises:
        InputError: If `config` names a measure, layer, block or matrix that is not available for `backbone`.
    """

    def __init__(self, backbone: Backbone, config: DiversityConfig, enabled_terms: Collection[str]) -> None:
        for term in enabled_terms:
            require_capability = backbone.require_tokens if term in TOKEN_ONLY_TERMS else backbone.require_blocks
            require_capability(f"The diversity.{term} term")
        self.backbone = backbone
        self.depth = depth = backbone.depth
        self.measures = {
            term: resolve_function(
                getattr(config, f"{term}_measure"), ACROSS_MEASURES if term == "across" else MEASURES, "measure"
            )
            for term in enabled_terms
            if term != "mixing"
        }

        def select_indices(term: str, key: str, length: int) -> tuple[int, ...]:
            return _resolve_indices(config, key, length) if term in enabled_terms else ()

        self.within_layers = select_indices("within", "within_layers", depth + 1)
        self.across_layers = select_indices("across", "across_layers", depth + 1)
        self.attention_blocks = select_indices("attention", "attention_blocks", depth)
        self.weights_blocks = select_indices("weights", "weights_blocks", depth)
        self.matrix_names = config.matrices
        self.token_layers = (*self.within_layers, *self.across_layers, *([depth] if self.across_layers else []))
        self._validate_across_layers()
        self._validate_matrix_names()

    def __call__(self, output: BackboneOutput, generator: Generator | None) -> dict[str, Tensor]:
        """Return the unweighted scalar terms by name. `output` must include `token_layers` and `attention_blocks`."""
        tokens = {index: diversity.unit(grid.flatten(1, 2)) for index, grid in output.tokens.items()}
        layer_values_by_term = {
            "within": [self._apply_measure("within", generator, tokens[index]) for index in self.within_layers],
            "across": [
                self._apply_measure("across", generator, tokens[index], tokens[self.depth])
                for index in self.across_layers
            ],
            "attention": [
                self._apply_measure("attention", generator, output.attention[index].flatten(3))
                for index in self.attention_blocks
            ],
        }
        terms = {
            term: torch.stack([values.mean() for values in layer_values]).mean()
            for term, layer_values in layer_values_by_term.items()
            if layer_values
        }
        if self.weights_blocks and self.matrix_names:
            terms["weights"] = self._compute_weights_term(generator)
        return terms

    def _compute_weights_term(self, generator: Generator | None) -> Tensor:
        """Sum the measure over the selected weight matrices, with one batched call per matrix shape."""
        matrices_by_shape = defaultdict(list)
        for block_matrices in map(self.backbone.get_weight_matrices, self.weights_blocks):
            for name in self.matrix_names:
                matrices_by_shape[block_matrices[name].shape].append(block_matrices[name])
        partial_sums = [
            self._apply_measure("weights", generator, torch.stack(matrices)).sum()
            for matrices in matrices_by_shape.values()
        ]
        return torch.stack(partial_sums).sum()

    def _apply_measure(self, term: str, generator: Generator | None, *inputs: Tensor) -> Tensor:
        """Apply the measure of `term` to `inputs` (..., N, D) with autocast disabled. The result has shape (...)."""
        measure = self.measures[term]
        with torch.autocast(inputs[0].device.type, enabled=False):
            values = measure(*inputs, generator) if measure is diversity.eigenvalue_gap else measure(*inputs)
        input_shape = inputs[0].shape
        if values.shape != input_shape[:-2]:
            raise InputError(
                f"diversity.{term}_measure returned shape {tuple(values.shape)} for an input of shape "
                f"{tuple(input_shape)}. It must return one value per set of vectors: shape {tuple(input_shape[:-2])}."
            )
        return values

    def _validate_across_layers(self) -> None:
        """Raise InputError if a layer in `across_layers` is the final one, or is not in the last stage."""
        stages = self.backbone.stages
        for layer_index in self.across_layers:
            if layer_index == self.depth or stages[max(layer_index - 1, 0)] != stages[-1]:
                min_index = stages.index(stages[-1]) + 1 if stages[-1] > 0 else 0
                raise InputError(
                    f"diversity.across_layers contains {layer_index}, but {self.backbone.name} requires indices in "
                    f"[{min_index}, {self.depth - 1}], the non-final layers of its last stage. "
                    "Change the index or set diversity.across=0."
                )

    def _validate_matrix_names(self) -> None:
        for block_index, name in itertools.product(self.weights_blocks, self.matrix_names):
            matrices = self.backbone.get_weight_matrices(block_index)
            if name not in matrices:
                raise InputError(
                    f"diversity.matrices contains '{name}', but block {block_index} of {self.backbone.name} has no "
                    f"such matrix. Choose from {', '.join(matrices)}."
                )


def _resolve_indices(config: DiversityConfig, key: str, length: int) -> tuple[int, ...]:
    """Return the setting `key` of `config` as sorted, unique indices in [0, `length`). An unset value selects all."""
    indices = getattr(config, key) or range(length)
    if not all(-length <= index < length for index in indices):
        raise InputError(
            f"diversity.{key}={list(indices)} is out of range for this model. Use indices in [{-length}, {length - 1}]."
        )
    return tuple(sorted({index % length for index in indices}))
