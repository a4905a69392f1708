import pytest
import timm
from samples import create_tiny_model

from vitproof import InputError, Objective


def test_diversity_term_rejects_model_without_transformer_blocks():
    with pytest.raises(InputError, match=r"diversity\.within"):
        Objective(timm.create_model("test_resnet"), "plain", diversity={"within": 1})


def test_across_layer_outside_last_stage_is_rejected():
    with pytest.raises(InputError, match=r"diversity\.across_layers contains 0, .* indices in \[3, 3\]"):
        Objective(create_tiny_model("swin"), "diverse", diversity={"across": 1})


def test_out_of_range_layer_index_is_rejected():
    with pytest.raises(InputError, match=r"diversity\.within_layers=\[9\] .* indices in \[-4, 3\]"):
        Objective(create_tiny_model("plain"), "diverse", diversity={"within_layers": [9]})
