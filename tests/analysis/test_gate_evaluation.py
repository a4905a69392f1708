import pytest
from audit_samples import write_audit

from vitproof import InputError
from vitproof.config.gates import Gate


def test_gates_fail_on_unscored_classes_and_on_sets_without_scored_images(tmp_path):
    audit = write_audit(
        tmp_path,
        {"clean": True, "shift/fog": True, "shift/night": True},
        scored={"clean": range(40), "shift/night": []},
        metadata={"clean": {"unscored_classes": ("house",)}},
        gates=["clean/balanced_accuracy>=0.9", "clean/top1>=0.9", "shift/fog/balanced_accuracy>0", "shift/night/ece<1"],
    )
    assert [gate.passed for gate in audit.record.gates] == [False, True, True, False]
    assert audit.record.gates[0].description == "clean/balanced_accuracy>=0.9 (classes without a scored image: house)"


@pytest.mark.parametrize(
    "expression",
    [
        "clean/ece<5",
        "clean/top1>=-2",
        "shift/night/balanced_accuracy.low>90",
        "patch/shuffle/8/confidence<50",
        "shape_bias>30",
        "shape_bias/cat.high>30",
        "redundancy/token_similarity/mean<40",
        "shift/c/mce<75",
        "shift/c/relative_mce<75",
    ],
)
def test_percentage_threshold_is_refused(expression):
    with pytest.raises(InputError, match="is a fraction, not a percentage"):
        Gate.from_expression(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "clean/ece<1",
        "shift/ece/mce<1.1",
        "shift/c/relative_mce<2.5",
        "corruption/main/relative_error<1.5",
        "redundancy/effective_rank/1>50",
    ],
)
def test_attainable_threshold_is_accepted(expression):
    assert Gate.from_expression(expression).expression == expression
