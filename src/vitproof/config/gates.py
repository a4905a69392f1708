"""Thresholds on metrics, for continuous integration."""

import operator
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, Self

from vitproof.errors import InputError, format_suggestions

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_GATE_PATTERN = re.compile(r"\s*(.+?)(?:\.(low|high))?\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*")
# No value of these metrics, nor a difference of two, reaches beyond the limit, so a larger threshold is a percentage.
# mCE divides by AlexNet's errors, so is at most 1.3; relative mCE lies within 3.4 of zero.
_THRESHOLD_LIMITS = {
    r".+/(top1|top5|balanced_accuracy|ece|confidence)|shape_bias(/.+)?": 1,
    r"redundancy/((token|head)_similarity(_to_last)?|attention_spread|weight_lost)/.+": 1,
    r"shift/.+/mce": 2,
    r"shift/.+/relative_mce": 7,
}


@dataclass(frozen=True)
class Gate:
    """A condition such as "clean/top1.low>=0.9" on the value of a metric, or on one bound of its interval."""

    expression: str
    metric: str
    statistic: Literal["value", "low", "high"]
    operator_symbol: str
    threshold: float

    @classmethod
    def from_expression(cls, expression: str) -> Self:
        """Parse `expression`.

        Raises:
            InputError: If it is malformed, or compares a bounded metric with a percentage.
        """
        match = _GATE_PATTERN.fullmatch(expression)
        if match is None:
            raise InputError(f"Invalid gate '{expression}'. Expected a quoted condition such as 'clean/top1.low>=0.9'.")
        metric, bound, operator_symbol, threshold = match.groups()
        for pattern, limit in _THRESHOLD_LIMITS.items():
            if re.fullmatch(pattern, metric) and abs(float(threshold)) > limit:
                raise InputError(
                    f"Gate '{expression}': {metric} is a fraction, not a percentage. "
                    f"For {threshold}%, write {float(threshold) / 100:g}."
                )
        statistic: Literal["value", "low", "high"] = "low" if bound == "low" else "high" if bound else "value"
        return cls(expression, metric, statistic, operator_symbol, float(threshold))

    def is_satisfied_by(self, value: float) -> bool:
        """Return whether `value` meets the threshold."""
        return _OPERATORS[self.operator_symbol](value, self.threshold)


def parse_gates(expressions: Iterable[str]) -> list[Gate]:
    """Parse one expression or several, and raise InputError for a malformed one."""
    return list(map(Gate.from_expression, [expressions] if isinstance(expressions, str) else expressions))


def check_gate_metrics(gates: Iterable[Gate], metric_names: Collection[str]) -> None:
    """Raise InputError if one of `gates` refers to a metric that is not in `metric_names`."""
    for gate in gates:
        if gate.metric not in metric_names:
            hint = format_suggestions(gate.metric, metric_names)
            raise InputError(f"Gate '{gate.expression}' names a metric that is not measured.{hint}")
