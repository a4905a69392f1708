"""Per-image predictions on one labeled dataset, and their conversion to outcome tables and thumbnails."""

import functools
import io
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from vitproof.artifacts.outcomes import Column, Thumbnail, build_outcome_table, dictionary_encode
from vitproof.auditing.image_keys import derive_keys_from_content
from vitproof.data.sources.benchmarks import requires_logit_mask
from vitproof.inference.evaluator import DatasetEvaluator
from vitproof.preprocessing import Preprocessing

_THUMBNAIL_SIZE = 160
_THUMBNAIL_JPEG_QUALITY = 80
_PREDICTION_DTYPE = np.dtype(
    [("class_index", np.int32), ("unmasked_class_index", np.int32), ("confidence", np.float32), ("in_top5", bool)]
)

type ViewFunction = Callable[[np.ndarray, Tensor], Iterable[tuple[str, Tensor]]]
"""Maps the dataset indices and uint8 images of a batch to named views of that batch."""


class DatasetScorer:
    """Scores the model of `evaluator` against the labels of its dataset.

    Predictions are structured arrays with the fields `class_index`, `unmasked_class_index`, `confidence` and `in_top5`.

    Args:
        evaluator: The dataset and the model.
        image_keys: The uint64 key by which audits pair each image. By default, it derives from the content hash.
    """

    def __init__(self, evaluator: DatasetEvaluator, image_keys: np.ndarray | None = None) -> None:
        self.evaluator, self.images, self.label_map = evaluator, evaluator.images, evaluator.model.label_map
        self.image_keys = derive_keys_from_content(self.images) if image_keys is None else image_keys

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The output index of each image's class."""
        return self.images.map_labels(self.label_map)

    @functools.cached_property
    def logit_mask(self) -> Tensor:
        """The (K,) additive mask, which is -inf for the classes that the dataset's benchmark protocol excludes."""
        class_count = len(self.label_map.names)
        if not requires_logit_mask(self.images, self.label_map):
            return torch.zeros(class_count)
        mask = torch.full((class_count,), -torch.inf)
        mask[self.label_map.match_names(self.images.class_names, self.images.origin)] = 0
        return mask

    def select_sample(self, count: int) -> np.ndarray:
        """Return the indices of up to `count` images. They depend only on the images, so all audits share them."""
        return np.argsort(self.image_keys)[:count]

    def classify_images(self, description: str | None, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the predictions for the images `indices`, or for all. `description` labels the progress bar."""
        return self.classify_views(lambda _, images: [("identity", images)], description, indices=indices)["identity"]

    def classify_views(
        self,
        create_views: ViewFunction,
        description: str | None,
        *,
        indices: np.ndarray | None = None,
        transform: Preprocessing | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the predictions for each view that `create_views` yields. The other arguments go to the evaluator."""

        def classify_batch(batch_indices: np.ndarray, images: Tensor) -> dict[str, np.ndarray]:
            return {
                name: self.score_logits(batch_indices, self.evaluator.model.compute_logits(view))
                for name, view in create_views(batch_indices, images)
            }

        return self.evaluator.evaluate(classify_batch, description, indices=indices, transform=transform)

    def score_logits(self, indices: np.ndarray, logits: Tensor) -> np.ndarray:
        """Return the (B,) predictions for the CPU `logits` (B, K) of the images `indices`."""
        masked_logits, labels = logits + self.logit_mask, self.labels[indices]
        confidences, class_indices = masked_logits.softmax(dim=1).max(dim=1)
        top5_indices = masked_logits.topk(min(5, logits.shape[1]), dim=1).indices.numpy()
        predictions = np.empty(len(indices), _PREDICTION_DTYPE)
        predictions["class_index"], predictions["confidence"] = class_indices.numpy(), confidences.numpy()
        predictions["unmasked_class_index"] = logits.argmax(dim=1).numpy()
        # With tied logits, the top five may omit the class that argmax selected.
        predictions["in_top5"] = (top5_indices == labels[:, None]).any(axis=1) | (predictions["class_index"] == labels)
        return predictions

    def build_outcomes(self, condition: str, predictions: np.ndarray, indices: np.ndarray | None = None) -> pa.Table:
        """Return the outcome table of `condition` from `predictions` for all images, restricted to `indices`."""
        indices = np.arange(len(predictions)) if indices is None else indices
        columns = self._build_prediction_columns(indices, predictions["class_index"][indices])
        columns[Column.IN_TOP5] = predictions["in_top5"][indices]
        columns[Column.CONFIDENCE] = predictions["confidence"][indices]
        return build_outcome_table(condition, columns)

    def build_unmasked_outcomes(self, condition: str, predictions: np.ndarray) -> pa.Table:
        """Return the outcome table of `condition` from `predictions` for all images, ignoring `logit_mask`."""
        indices = np.arange(len(predictions))
        return build_outcome_table(
            condition, self._build_prediction_columns(indices, predictions["unmasked_class_index"])
        )

    def build_image_columns(self, indices: np.ndarray) -> dict[Column, np.ndarray | pa.Array]:
        """Return the outcome columns that identify the images `indices`."""
        names = [self.images.get_name(index) for index in indices]
        return {
            Column.IMAGE_KEY: self.image_keys[indices],
            Column.NAME: dictionary_encode(np.arange(len(names)), names),
        }

    def build_thumbnails(
        self, condition: str, indices: np.ndarray, predictions: np.ndarray, jpegs: Sequence[bytes] | np.ndarray
    ) -> list[Thumbnail]:
        """Return a thumbnail of each image in `indices`, from the corresponding rows of `predictions` and `jpegs`."""
        display_names = self.label_map.display_names
        return [
            Thumbnail(
                condition=condition,
                image_key=int(self.image_keys[index]),
                name=self.images.get_name(index),
                label=display_names[self.labels[index]],
                prediction=display_names[prediction["class_index"]],
                confidence=float(prediction["confidence"]),
                jpeg=jpeg,
            )
            for index, prediction, jpeg in zip(indices, predictions, jpegs, strict=True)
        ]

    def _build_prediction_columns(
        self, indices: np.ndarray, class_indices: np.ndarray
    ) -> dict[Column, np.ndarray | pa.Array]:
        labels, display_names = self.labels[indices], self.label_map.display_names
        return self.build_image_columns(indices) | {
            Column.LABEL: dictionary_encode(labels, display_names),
            Column.PREDICTION: dictionary_encode(class_indices, display_names),
            Column.CORRECT: class_indices == labels,
        }


def encode_thumbnails(images: Tensor) -> np.ndarray:
    """Return a (B,) object array with a downscaled JPEG of each of the uint8 `images` (B, C, H, W)."""
    jpegs = np.empty(len(images), object)
    for index, array in enumerate(images.permute(0, 2, 3, 1).squeeze(3).cpu().numpy()):
        image = Image.fromarray(array)
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        image.save(buffer := io.BytesIO(), "JPEG", quality=_THUMBNAIL_JPEG_QUALITY)
        jpegs[index] = buffer.getvalue()
    return jpegs
