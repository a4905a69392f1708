"""Scoring of the validation set during training."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.artifacts.run import ValidationScores
from vitproof.data.batch_cache import DecodedImageCache
from vitproof.data.image_set import ImageSet
from vitproof.inference.evaluator import DatasetEvaluator
from vitproof.inference.torch_model import TorchModel
from vitproof.models.classifier import Classifier
from vitproof.runtime import distributed
from vitproof.runtime.device import DeviceContext

_MAX_CACHE_BYTES = 128 << 20


class Validator:
    """Scores the current weights of `classifier` on `images`, which stay decoded between calls."""

    def __init__(self, classifier: Classifier, images: ImageSet, device_context: DeviceContext) -> None:
        self.model = TorchModel(classifier, device_context)
        self.labels = torch.from_numpy(images.map_labels(classifier.label_map))
        self.evaluator = DatasetEvaluator(images, self.model, cache=DecodedImageCache(_MAX_CACHE_BYTES))

    def compute_scores(self, epoch: float) -> ValidationScores:
        """Switch the model to evaluation mode, and return its scores, labeled with `epoch`."""
        for buffer in self.model.classifier.model.eval().buffers():
            distributed.broadcast_from_main(buffer)  # BatchNorm statistics differ by rank, and rank 0's are saved.
        loss_sum = torch.zeros((), dtype=torch.float64)

        def score_batch(indices: np.ndarray, images: Tensor) -> dict[str, np.ndarray]:
            logits, labels = self.model.compute_logits(images), self.labels[torch.from_numpy(indices)]
            loss_sum.add_(F.cross_entropy(logits.double(), labels, reduction="sum"))
            return {"correct": (logits.argmax(dim=1) == labels).numpy()}

        correct = self.evaluator.evaluate(score_batch)["correct"]
        mean_loss = distributed.all_reduce_sum(loss_sum).item() / len(correct)
        return ValidationScores(top1=float(correct.mean()), loss=mean_loss, epoch=epoch)


def get_selection_key(scores: ValidationScores) -> tuple[float, float]:
    """Return the sort key of `scores`, where higher is better: accuracy, with ties broken by loss."""
    return scores.top1, -scores.loss
