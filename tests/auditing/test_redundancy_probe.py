import itertools

import pytest
import torch
from samples import FAMILIES, create_tiny_model

from vitproof.auditing.probes.redundancy import LAYER_MEASURES, RedundancyProbe, compute_layer_measures
from vitproof.models.backbones import create_backbone
from vitproof.models.backbones.base import FeatureRequest


def compute_absolute_cosine(first, second):
    return abs(first @ second / (first.norm() * second.norm()))


def compute_squared_distance(first, second):
    return first.dist(second) ** 2


def average_over_pairs(vectors, measure):
    return torch.stack([measure(*pair) for pair in itertools.combinations(vectors, 2)]).mean()


def average_over_head_pairs(windows, measure):
    """Average `measure` over the pairs of heads in each of `windows` (windows, heads, N * N)."""
    return sum(average_over_pairs(heads, measure) for heads in windows) / len(windows)


def compute_aligned_cosine(vectors, other_vectors):
    return torch.stack([compute_absolute_cosine(*pair) for pair in zip(vectors, other_vectors, strict=True)]).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_layer_measures_match_explicit_loops_over_pairs(family):
    backbone = create_backbone(create_tiny_model(family).double().eval())
    depth = len(backbone.stages)
    request = FeatureRequest(tokens=tuple(range(depth + 1)), attention=tuple(range(depth)))
    output = backbone(torch.randn(2, 3, 32, 32, dtype=torch.float64), request)
    image_index = 1
    measures = compute_layer_measures(output, backbone.stages)[image_index]

    for block_index, last_block_index in [(0, 1), (2, 3)] if family == "swin" else [(0, 2), (1, 2), (2, 2)]:
        block_indices = (block_index, last_block_index)
        tokens, last_tokens = (output.tokens[index + 1][image_index].flatten(0, 1) for index in block_indices)
        windows, last_windows = (output.attention[index][image_index].flatten(2) for index in block_indices)
        actual = dict(zip(LAYER_MEASURES, measures[block_index], strict=True))
        expected = {
            "token_similarity": average_over_pairs(tokens, compute_absolute_cosine),
            "token_similarity_to_last": compute_aligned_cosine(tokens, last_tokens),
            "head_similarity": average_over_head_pairs(windows, compute_absolute_cosine),
            "head_similarity_to_last": compute_aligned_cosine(windows.flatten(0, 1), last_windows.flatten(0, 1)),
            "attention_spread": torch.stack([head.std() for head in windows.flatten(0, 1)]).mean(),
            "head_distance": average_over_head_pairs(windows, compute_squared_distance),
        }
        torch.testing.assert_close(actual, expected)


def test_convnext_measure_is_the_token_similarity_of_each_stage():
    backbone = create_backbone(create_tiny_model("convnext").double().eval())
    output = backbone(torch.randn(2, 3, 32, 64, dtype=torch.float64), FeatureRequest(tokens=(2, 3, 4)))
    expected = [average_over_pairs(grid[1].flatten(0, 1), compute_absolute_cosine) for grid in output.tokens.values()]
    torch.testing.assert_close(compute_layer_measures(output, backbone.stages)[1, :, 0], torch.stack(expected))
    assert RedundancyProbe(backbone).list_conditions() == [f"redundancy/token_similarity/{n}" for n in (1, 2, 3, 4)]
