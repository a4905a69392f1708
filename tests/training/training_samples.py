"""Helpers that build training steps and read run directories in the tests."""

import json

import torch
from safetensors.torch import load_file
from samples import create_tiny_model

from vitproof import Objective
from vitproof.augment.pipeline import AugmentationPipeline
from vitproof.config.recipes import resolve_recipe
from vitproof.models.loading import load_classifier
from vitproof.runtime.device import DeviceContext
from vitproof.training.defaults import resolve_defaults
from vitproof.training.step import TrainStep


def load_weights(run):
    return load_file(run.directory / "model.safetensors")


def read_log_entries(run, key=None):
    """Return the entries of metrics.jsonl in `run`. If `key` is given, return only those that contain it."""
    entries = map(json.loads, (run.directory / "metrics.jsonl").read_text().splitlines())
    return [entry for entry in entries if key is None or key in entry]


def compute_weighted_loss(run, log_entry):
    """Return the sum of the loss terms in `log_entry`, weighted by the `loss_weights` of `run`."""
    return sum(weight * log_entry[term] for term, weight in run.summary["loss_weights"].items())


def create_train_step(model=None, **settings):
    """Create a float32 CPU step of the plain recipe for a copy of `model`, whose head is marked as new."""
    classifier = load_classifier(create_tiny_model("plain") if model is None else model)
    classifier.has_new_head = True
    recipe = resolve_recipe("plain", settings | {"precision": "fp32", "device": "cpu"})
    recipe = resolve_defaults(recipe, classifier, image_count=99)
    pipeline = AugmentationPipeline(recipe, classifier.preprocessing)
    return TrainStep(classifier, Objective(classifier.model, recipe), pipeline, DeviceContext.from_config(recipe))


def create_batch():
    """Create uint8 images (8, 3, 32, 32) and labels (8,) of 5 classes."""
    return torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8), torch.arange(8) % 5
