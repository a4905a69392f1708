"""Detection of likely wrong labels, from out-of-fold predictions on frozen features."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.config.schema import DEFAULT_MODEL, RuntimeConfig
from vitproof.data.findings import MAX_EXAMPLES, Finding, ImageReference
from vitproof.data.image_set import ImageSet
from vitproof.data.loading import split_into_batches
from vitproof.data.validation import DatasetReport, SuspectLabel
from vitproof.errors import InputError
from vitproof.inference.evaluator import DatasetEvaluator
from vitproof.inference.torch_model import TorchModel
from vitproof.label_map import LabelMap
from vitproof.models.classifier import Classifier
from vitproof.models.loading import load_classifier
from vitproof.runtime.device import DeviceContext
from vitproof.seeding import derive_seed
from vitproof.training.linear_probe import fit_logistic_regression

# The reduced size takes a third of the time, and ranks a few points fewer wrong labels first.
_REDUCED_IMAGE_SIZE = 128
_MAX_FULL_SIZE_IMAGE_COUNT = 1000
_FOLD_COUNT = 5
_MAX_FIT_IMAGE_COUNT = 20_000
_PREDICTION_BATCH_SIZE = 1024
_MAX_RELIABLE_SUSPECT_FRACTION = 1 / 3
# A record of zeros means that the image was not scored.
_PREDICTION_DTYPE = np.dtype([("label", np.int64), ("probability", np.float32), ("label_probability", np.float32)])


def check_labels(report: DatasetReport, splits: Mapping[str, ImageSet], classifier: Classifier | None) -> list[Finding]:
    """Add the suspect labels of the grouped `splits` to `report`, and return a finding for each split that has any.

    The first split is predicted out of fold, and the others by a head that is fitted on the first. The features are
    those of `classifier` or, if it is None, of the default model. A step that cannot run adds a note to `report`.
    """
    (train_name, train), *other_splits = splits.items()
    if len(np.unique(train.labels)) < 2:
        report.notes.append(f"Labels were not checked, because {train_name} has fewer than two classes.")
        return []
    try:
        classifier = classifier or _load_default_classifier(sum(map(len, splits.values())))
        model = TorchModel(classifier, DeviceContext.from_config(RuntimeConfig()))
    except InputError as error:
        report.notes.append(f"Labels were not checked. {error}")
        return []
    bit_depth = max(model.classifier.bit_depth or 0, *(images.bit_depth or 0 for images in splits.values()))

    features = _compute_features(model, train.with_min_bit_depth(bit_depth))
    predictions = np.zeros(len(train), _PREDICTION_DTYPE)
    folds = assign_folds(train.group_ids, train.labels)
    for fold in np.unique(folds):
        mask = folds == fold
        predictions[mask] = _fit_and_predict(features[~mask], train.labels[~mask], features[mask], train.labels[mask])
    findings = _report_suspect_labels(report, train_name, train, predictions, train.class_names)

    for name, images in other_splits:
        try:
            labels = images.map_labels(LabelMap(train.class_names))
        except InputError:
            report.notes.append(
                f"The labels of {name} were not checked, because it has classes that {train_name} lacks."
            )
            continue
        if len(images):
            split_features = _compute_features(model, images.with_min_bit_depth(bit_depth))
            predictions = _fit_and_predict(features, train.labels, split_features, labels)
            findings += _report_suspect_labels(report, name, images, predictions, train.class_names)
    return findings


def assign_folds(group_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the (N,) fold of each image. A group is in one fold, and the groups of a class are spread evenly."""
    _, first_indices, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    # Group ids are hashes, so the order within a class is pseudorandom.
    ranks = np.argsort(np.argsort(labels[first_indices], kind="stable"))
    return ranks[group_indices] % _FOLD_COUNT


def _load_default_classifier(image_count: int) -> Classifier:
    classifier = load_classifier(DEFAULT_MODEL)
    if image_count > _MAX_FULL_SIZE_IMAGE_COUNT:
        classifier.set_image_size(_REDUCED_IMAGE_SIZE)
    classifier.preprocessing = classifier.preprocessing.with_whole_image()
    return classifier


def _compute_features(model: TorchModel, images: ImageSet) -> np.ndarray:
    """Return the (N, D) pre-logits of `images`."""

    def compute_outputs(_indices: np.ndarray, batch: Tensor) -> dict[str, np.ndarray]:
        return {"features": model.compute_features(batch).numpy()}

    with model.device_context.activate():
        evaluator = DatasetEvaluator(images, model, is_sharded=False)
        return evaluator.evaluate(compute_outputs, f"checking the labels of {images.origin}")["features"]


def _fit_and_predict(
    fit_features: np.ndarray, fit_labels: np.ndarray, features: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Fit a head, and return (N,) prediction records for `features`. A class that the fit lacks is not scored."""
    predictions = np.zeros(len(labels), _PREDICTION_DTYPE)
    fit_rows = np.random.default_rng(derive_seed("label check")).permutation(len(fit_labels))[:_MAX_FIT_IMAGE_COUNT]
    classes, targets = np.unique(fit_labels[fit_rows], return_inverse=True)
    if len(classes) < 2:
        return predictions
    head = fit_logistic_regression(torch.from_numpy(fit_features[fit_rows]), torch.from_numpy(targets), len(classes))
    for rows in split_into_batches(np.flatnonzero(np.isin(labels, classes)), _PREDICTION_BATCH_SIZE):
        probabilities = F.linear(torch.from_numpy(features[rows]), *head).softmax(dim=1).numpy()
        predictions["label"][rows] = classes[probabilities.argmax(axis=1)]
        predictions["probability"][rows] = probabilities.max(axis=1)
        predictions["label_probability"][rows] = probabilities[np.arange(len(rows)), classes.searchsorted(labels[rows])]
    return predictions


def _report_suspect_labels(
    report: DatasetReport, set_name: str, images: ImageSet, predictions: np.ndarray, class_names: tuple[str, ...]
) -> list[Finding]:
    """Add to `report` the `images` whose label is not the predicted class, the least probable label first."""
    if unscored_count := np.count_nonzero(~(predictions["probability"] > 0)):
        report.notes.append(
            f"The labels of {unscored_count:,} image(s) of {set_name} were not checked, because too few unrelated "
            "images have the same class."
        )
    suspect_indices = np.flatnonzero(predictions["probability"] > predictions["label_probability"])
    suspect_indices = suspect_indices[np.argsort(predictions["label_probability"][suspect_indices], kind="stable")]
    examples: list[list[ImageReference]] = []
    for index in suspect_indices.tolist():
        label, probability, label_probability = predictions[index].item()
        image = ImageReference(set_name, images, index, f"predicted {class_names[label]}, {probability:.0%}")
        report.suspect_labels.append(
            SuspectLabel(set_name, image.name, image.label, class_names[label], probability, label_probability)
        )
        if len(examples) < MAX_EXAMPLES:
            examples.append([image])
    if not examples:
        return []
    heading = f"{len(suspect_indices):,} image(s) of {set_name} may have a wrong label, most suspect first"
    advice = "A classifier that was fitted on other images predicts another class. It can be wrong: review each one."
    if (suspect_fraction := len(suspect_indices) / (len(images) - unscored_count)) > _MAX_RELIABLE_SUSPECT_FRACTION:
        heading = (
            f"The label check of {set_name} is unreliable: predictions differ from {suspect_fraction:.0%} of labels"
        )
        advice = "The frozen features probably do not separate these classes, so most of these labels may be correct."
    finding = Finding(heading, examples, len(suspect_indices), advice=advice)
    report.notes.append(finding.format_message())
    return [finding]
