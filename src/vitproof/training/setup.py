"""Construction of a run's model, head and objective, and the checks that they can train."""

import copy
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitproof.config.fields import get_setting_specs
from vitproof.config.recipes import parse_model_arguments
from vitproof.config.schema import ModelConfig, Recipe
from vitproof.data.training_data import TrainingData
from vitproof.errors import InputError
from vitproof.label_map import LabelMap
from vitproof.models.adapter import ModuleAdapter
from vitproof.models.classifier import Classifier
from vitproof.models.head import replace_head, require_linear_head
from vitproof.models.loading import ModelSource, load_classifier, load_descendant
from vitproof.models.repository import use_cached_hub_files
from vitproof.models.weights_file import WeightsForModule
from vitproof.objective import Objective
from vitproof.runtime import distributed
from vitproof.seeding import derive_seed
from vitproof.training.defaults import resolve_defaults


class _LoadedModel(NamedTuple):
    cache_key: tuple[Any, ...]
    classifier: Classifier
    rng_state: Tensor


class InitialModelLoader:
    """Provides copies of the model from which training starts. Consecutive requests for one model load it once.

    Each seed rebuilds the model, which samples from the global generator, but only the first contacts the Hub.

    Args:
        model: The user's model argument. An instance is used in place of the model that a recipe names.
    """

    def __init__(self, model: ModelSource | None = None) -> None:
        self.model_instance = model if isinstance(model, nn.Module | WeightsForModule) else None
        self._loaded: _LoadedModel | None = None
        self._fetched_models: set[tuple[str, bool]] = set()

    def load_initial_model(self, recipe: Recipe) -> Classifier:
        """Return a new copy of the initial model of `recipe`, at its image size.

        The global generator is left in the same state whether or not the model was cached, because the
        initialization of a new head samples from it.

        Raises:
            InputError: If the model cannot be loaded, or does not support `recipe.image_size`.
        """
        assert recipe.model is not None
        torch.manual_seed(derive_seed(recipe.seed, "weights"))
        config = ModelConfig(**{key: getattr(recipe, key) for key in get_setting_specs(ModelConfig)})
        if not (recipe.architecture or self.model_instance is not None):
            config = dataclasses.replace(config, image_size=None)  # The model states a size, which is changed below.
        model_arguments = parse_model_arguments(recipe)
        cache_key = (recipe.model, recipe.pretrained, config, model_arguments, recipe.seed)
        if self._loaded is None or self._loaded.cache_key != cache_key:
            source = recipe.model if self.model_instance is None else self.model_instance
            with use_cached_hub_files((recipe.model, recipe.pretrained) in self._fetched_models):
                classifier = load_classifier(
                    source, config, pretrained=recipe.pretrained, for_training=True, model_arguments=model_arguments
                )
            self._fetched_models.add((recipe.model, recipe.pretrained))
            self._loaded = _LoadedModel(cache_key, classifier, torch.get_rng_state())
        torch.set_rng_state(self._loaded.rng_state)
        classifier = copy.deepcopy(self._loaded.classifier)
        classifier.set_image_size(recipe.image_size)
        return classifier

    def load_trained_model(self, directory: str | os.PathLike[str]) -> Classifier:
        """Load the model that a run from the last initial model saved in `directory`."""
        assert self._loaded is not None
        return load_descendant(directory, self._loaded.classifier)

    def check_model_reloads(self, classifier: Classifier) -> None:
        """Save and reload `classifier`, and raise InputError if its library cannot rebuild its layers."""
        with tempfile.TemporaryDirectory() as directory:
            try:
                classifier.save(Path(directory))
                self.load_trained_model(directory)
            except ValueError as error:
                raise InputError(
                    f"Its library could not rebuild this {classifier.name}, so its run would not load. Make every "
                    "change through the arguments of timm.create_model or of its configuration, or train it with "
                    f"vitproof.Objective. {error}"
                ) from error


def build_objective(classifier: Classifier, recipe: Recipe, data: TrainingData) -> Objective:
    """Adapt the head and the preprocessing of `classifier` in place, and return its objective with resolved defaults.

    Raises:
        InputError: If the classes of `data` do not match the head, or the model does not support `recipe`.
    """
    class_names = data.train.class_names
    has_same_classes = recipe.pretrained and classifier.label_map.has_same_classes(class_names)
    if recipe.head == "keep" or (recipe.head == "auto" and has_same_classes):
        classifier.require_head()
    else:
        # Numeric labels are sorted by value, so that output 10 is class 10.
        output_names = sorted(class_names, key=int) if all(map(str.isdecimal, class_names)) else class_names
        # An activation after the head, as in SqueezeNet, can have no gradient at zero.
        ends_in_head = not isinstance(classifier.model, ModuleAdapter) or classifier.model.returns_head_output
        replace_head(classifier, LabelMap(tuple(output_names)), zero_init=recipe.pretrained and ends_in_head)
        if recipe.fit_head:
            require_linear_head(classifier)
    for images in (data.train, data.val):
        classifier.label_map.match_names(images.class_names, images.origin)
    if recipe.crop_pct not in (None, 1) or recipe.crop_mode not in (None, "squash"):
        recipe = dataclasses.replace(recipe, whole_image=False)
    if recipe.whole_image:
        classifier.preprocessing = classifier.preprocessing.with_whole_image()
    if recipe.gradient_checkpointing:
        classifier.enable_gradient_checkpointing()
    resolved_recipe = resolve_defaults(dataclasses.replace(recipe, search=()), classifier, len(data.train))
    return Objective(classifier.model, resolved_recipe)


def run_dry_forward(classifier: Classifier, objective: Objective) -> None:
    """Run `objective` on a batch of zeros, and raise InputError if that fails. Updates BatchNorm statistics."""
    batch_size = min((objective.recipe.batch_size or 2) // distributed.get_world_size(), 2)
    images = torch.zeros(batch_size, *classifier.preprocessing.input_shape)
    objective.gather_across_processes = False
    try:
        with torch.no_grad():
            objective.train()(images, torch.zeros(batch_size, dtype=torch.long))
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"{classifier.name} cannot run this recipe at image_size={classifier.preprocessing.size} and "
            f"batch_size={objective.recipe.batch_size}: {error}"
        ) from error
