"""Conversion of a model's output to logits: from any container, from probabilities, and from a single score."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.errors import InputError, format_exception
from vitproof.preprocessing import Preprocessing
from vitproof.seeding import create_generator

type ScoreFunction = Callable[[Tensor], Any]
"""Maps normalized float32 images (B, C, H, W) to anything that `extract_scores` accepts."""

_SAMPLE_COUNT = 2
# Sigmoids have no sum to check, so they are recognized by staying in [0, 1] on many and extreme inputs.
_SIGMOID_SAMPLE_COUNT = 16
_SIGMOID_MAX_GAIN = 30
_SUM_TOLERANCE = 0.02
# Quantization to 8 bits moves each probability by up to this much.
_QUANTIZATION_ERROR = 1 / 510
_MIN_PROBABILITY = 1e-30
# Relative to the largest absolute score. Dynamic quantization depends on the batch too, but far less than BatchNorm.
_MAX_REPETITION_ERROR, _MAX_BATCH_DEPENDENCE = 0.02, 0.25


class ScoreSample(NamedTuple):
    """The float32 `scores` (B, K) of a model on fixed synthetic images, and whether they are probabilities."""

    scores: Tensor
    are_probabilities: bool

    @property
    def class_count(self) -> int:
        """The number of classes. A single score decides between two."""
        return max(self.scores.shape[1], 2)


def create_sample_inputs(preprocessing: Preprocessing, count: int = _SAMPLE_COUNT) -> Tensor:
    """Return `count` normalized images (count, C, H, W) of smooth noise, which are the same in every call."""
    generator = create_generator("sample inputs")
    noise = torch.rand(count, preprocessing.channel_count, 4, 4, generator=generator)
    noise = (noise + torch.rand(count, preprocessing.channel_count, 1, 1, generator=generator)) / 2
    return preprocessing.normalize(F.interpolate(255 * noise, tuple(preprocessing.size), mode="bilinear").byte())


def extract_scores(output: Any, image_count: int) -> Tensor:
    """Return the scores (`image_count`, K) in `output`.

    `output` is a tensor, an array or a nested list; an object or mapping with `logits`; a mapping with one value; or a
    tuple or list whose first element holds the scores.

    Raises:
        ValueError: If `output` is none of these, or does not have one vector of floating-point scores per image.
    """
    if isinstance(output, Mapping):
        if "logits" not in output and len(output) != 1:
            raise ValueError(f"it returned the keys {list(output)}, none of which is 'logits'")
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output and getattr(output[0], "ndim", 0) >= 2:
        output = output[0]
    scores = output if isinstance(output, Tensor) else torch.from_numpy(np.array(output))
    if not scores.is_floating_point():
        raise ValueError(f"it returned {scores.dtype} values, not floating-point scores")
    # A model that squeezes its output drops the batch axis of a single image.
    shape = scores.shape if image_count > 1 else (1, *scores.shape)
    if len(shape) == 0 or shape[0] != image_count or sum(length > 1 for length in shape[1:]) > 1:
        raise ValueError(f"it returned the shape {tuple(scores.shape)}, not ({image_count}, classes)")
    return scores.reshape(image_count, -1)


def compute_scores(function: ScoreFunction, inputs: Tensor, name: str) -> Tensor:
    """Return the float32 scores (B, K) of `function` for `inputs`, on the CPU.

    Raises:
        InputError: If `function` fails or returns anything else. The message refers to the model as `name`.
    """
    try:
        with torch.no_grad():
            return extract_scores(function(inputs), len(inputs)).detach().float().cpu()
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The function is the user's, or ONNX Runtime, whose exceptions have no common base.
        raise InputError(
            f"{name} cannot classify a float32 batch of shape {tuple(inputs.shape)}: {format_exception(error)} "
            "Check --image-size and the number of values in --mean."
        ) from error


def sample_scores(function: ScoreFunction, preprocessing: Preprocessing, name: str) -> ScoreSample:
    """Run `function` on synthetic images, to find the number and the kind of its scores. See `compute_scores`."""
    scores = compute_scores(function, create_sample_inputs(preprocessing), name)
    score_count = scores.shape[1]
    if not _is_in_unit_interval(scores):
        return ScoreSample(scores, False)
    sums_to_one = (scores.sum(dim=1) - 1).abs().max() <= _SUM_TOLERANCE + score_count * _QUANTIZATION_ERROR
    if score_count > 1 and sums_to_one:
        return ScoreSample(scores, True)
    gains = torch.linspace(1, _SIGMOID_MAX_GAIN, _SIGMOID_SAMPLE_COUNT).view(-1, 1, 1, 1)
    batches = (gains * create_sample_inputs(preprocessing, _SIGMOID_SAMPLE_COUNT)).split(_SAMPLE_COUNT)
    return ScoreSample(scores, all(_is_in_unit_interval(compute_scores(function, batch, name)) for batch in batches))


def require_evaluation_mode(function: ScoreFunction, preprocessing: Preprocessing, name: str) -> None:
    """Raise InputError if the scores of an image are random or depend on its batch, as in a model's training mode."""
    inputs = create_sample_inputs(preprocessing)
    batches = (inputs, inputs, torch.stack([inputs[0], inputs[0].flip(1, 2)]))
    scores, repeated, rebatched = (compute_scores(function, batch.clone(), name)[0].clone() for batch in batches)
    scale = scores.abs().max().clamp_min(1)
    repetition_error, batch_dependence = ((other - scores).abs().max() / scale for other in (repeated, rebatched))
    if repetition_error > _MAX_REPETITION_ERROR or batch_dependence > _MAX_BATCH_DEPENDENCE:
        raise InputError(
            f"{name} returns different scores for the same image, as dropout and BatchNorm do in training mode. "
            "Reload the model, whose BatchNorm statistics may have changed, and call its eval() first."
        )


def infer_channel_count(function: ScoreFunction, preprocessing: Preprocessing) -> int:
    """Return the channel count of `preprocessing`, or 3 if it has a single mean but `function` takes RGB."""
    if preprocessing.channel_count == 1:
        with suppress(InputError):
            compute_scores(function, create_sample_inputs(preprocessing.with_rgb()), "")
            return 3
    return preprocessing.channel_count


def convert_to_logits(scores: Tensor, are_probabilities: bool) -> Tensor:
    """Return logits (B, max(K, 2)) whose softmax is the distribution that `scores` (B, K) describe.

    A single score is the logit, or the probability, of the second class. One sigmoid per class is divided by their sum.

    Raises:
        InputError: If a score that was taken for a probability is outside [0, 1].
    """
    if are_probabilities and not torch.compiler.is_compiling() and not _is_in_unit_interval(scores):
        raise InputError(
            "The model's scores were within [0, 1] on synthetic images, like probabilities, but are not on these. "
            "End the model with a softmax or, for a single output, a sigmoid."
        )
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if are_probabilities else torch.zeros_like(scores), scores], dim=1)
    return scores.float().clamp_min(_MIN_PROBABILITY).log() if are_probabilities else scores


def _is_in_unit_interval(scores: Tensor) -> bool:
    """Return whether no score is outside [0, 1]. A score that overflowed to NaN is ignored."""
    return not ((scores < 0) | (scores > 1 + _QUANTIZATION_ERROR)).any()
