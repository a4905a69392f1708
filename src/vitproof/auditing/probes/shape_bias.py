"""The probe of shape bias, on the cue-conflict stimuli of Geirhos et al. (2019)."""

from typing import override

import numpy as np
import torch
from torch import Tensor

from vitproof.artifacts.outcomes import AuditStep, Column, build_outcome_table, dictionary_encode
from vitproof.auditing.probes.base import Probe, ProbeContext, ProbeResult
from vitproof.auditing.scorer import DatasetScorer
from vitproof.data.image_set import ImageSet
from vitproof.data.sources.cue_conflict import (
    CUE_CONFLICT_CATEGORIES,
    get_cue_conflict_class_indices,
    parse_cue_categories,
)
from vitproof.errors import InputError
from vitproof.inference.evaluator import DatasetEvaluator
from vitproof.models.base import BaseClassifier


class ShapeBiasProbe(Probe):
    """Scores the category that `classifier` predicts for each of `stimuli` against its shape and its texture."""

    step = AuditStep.CUE_CONFLICT

    def __init__(self, stimuli: ImageSet, classifier: BaseClassifier) -> None:
        if not classifier.label_map.is_imagenet:
            raise InputError(
                f"Shape bias requires ImageNet's 1,000 classes, which {classifier.name} does not have. "
                "Omit --cue-conflict, or fine-tune on ImageNet classes with --head keep."
            )
        self.stimuli = stimuli

    @override
    def list_conditions(self) -> list[str]:
        return ["cue_conflict/shape", "cue_conflict/texture"]

    @override
    def run(self, context: ProbeContext) -> ProbeResult:
        model, averaging_matrix = context.model, _build_averaging_matrix()
        evaluator = DatasetEvaluator(self.stimuli, model, [model.preprocessing.without_crop()])

        def predict_categories(_indices: np.ndarray, images: Tensor) -> dict[str, np.ndarray]:
            return {
                "categories": (model.compute_logits(images).softmax(dim=1) @ averaging_matrix).argmax(dim=1).numpy()
            }

        predictions = evaluator.evaluate(predict_categories, "shape bias")["categories"]
        shared_columns = DatasetScorer(evaluator).build_image_columns(np.arange(len(self.stimuli)))
        shared_columns[Column.PREDICTION] = dictionary_encode(predictions, CUE_CONFLICT_CATEGORIES)
        outcomes = []
        for condition, labels in zip(self.list_conditions(), parse_cue_categories(self.stimuli), strict=True):
            columns = {
                Column.LABEL: dictionary_encode(labels, CUE_CONFLICT_CATEGORIES),
                Column.CORRECT: predictions == labels,
            }
            outcomes.append(build_outcome_table(condition, shared_columns | columns))
        return ProbeResult(outcomes)


def _build_averaging_matrix() -> Tensor:
    """Return the (1000, 16) matrix that maps class probabilities to the mean over each category's classes."""
    membership = torch.zeros(1000, len(CUE_CONFLICT_CATEGORIES))
    for category_index, class_indices in enumerate(get_cue_conflict_class_indices()):
        membership[class_indices, category_index] = 1
    return membership / membership.sum(dim=0)
