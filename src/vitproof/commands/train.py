"""The `train` command, which trains one model."""

import logging
import os
from pathlib import Path
from typing import Any

from vitproof.artifacts.output_directory import check_output_directory
from vitproof.artifacts.resumption import find_stored_split, inherit_legacy_defaults
from vitproof.artifacts.run import Run
from vitproof.config.recipes import RecipeSource, resolve_recipe
from vitproof.config.schema import DEFAULT_RECIPE
from vitproof.data.sources import DataSource
from vitproof.data.training_data import load_training_data
from vitproof.models.loading import ModelSource, bind_architecture, require_trainable
from vitproof.runtime import distributed
from vitproof.runtime.rng import preserve_rng_state
from vitproof.training.defaults import resolve_model_name
from vitproof.training.job import TrainingJob
from vitproof.training.setup import InitialModelLoader

logger = logging.getLogger(__name__)


@preserve_rng_state()
def train(
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    val: DataSource | None = None,
    model: ModelSource | None = None,
    recipe: RecipeSource = DEFAULT_RECIPE,
    **settings: Any,
) -> Run:
    """Train one model, or resume its training.

    Args:
        data: The training images: a path, a dataset name, or a `Dataset` of (image, label) pairs.
        out: The run directory. It must be new, empty, or the output of the same call.
        val: The validation images. By default, the validation split of `data`, or a held-out fraction of it.
        model: A timm name, a Hugging Face id, a model or run directory, a weights file, or an `nn.Module`, which is
            not modified.
        recipe: A recipe name, or the path of a YAML file.
        **settings: Overrides of the recipe, such as `epochs=3` or `negative={"loss": "l2"}`.

    Returns:
        The finished run.

    Raises:
        InputError: If an argument, a setting or an image is invalid, or training diverges.
    """
    run_directory = Path(out).expanduser()
    require_trainable(model)
    model = bind_architecture(model, settings)
    resolved_recipe = resolve_model_name(resolve_recipe(recipe, settings), model, data)
    distributed.init_distributed()
    check_output_directory(run_directory, "train")
    resolved_recipe = inherit_legacy_defaults(resolved_recipe, [run_directory])
    model_loader = InitialModelLoader(model)
    # Loading the model first reports an invalid one before the slow scan of the images.
    previous_stages = model_loader.load_initial_model(resolved_recipe).training_images
    with distributed.main_process_first():
        stored_split = find_stored_split([run_directory])
        training_data = load_training_data(
            data, val, resolved_recipe, previous_stages=previous_stages, stored_split=stored_split
        )
    job = TrainingJob(resolved_recipe, training_data, run_directory, model_loader)
    job.validate()
    run = job.run()
    logger.info(f"Saved {run_directory}: validation top-1 {run.record.validation.top1:.1%}")
    return run
