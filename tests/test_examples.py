"""Tests of the files in examples/, recipes/ and experiments/."""

import json
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from samples import create_tiny_model
from torchvision import datasets, transforms

import vitproof
from vitproof.config.recipes import resolve_recipe

REPOSITORY_ROOT = Path(__file__).parents[1]


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example_name", ["plain_loop", "lightning_module", "hugging_face_trainer"])
def test_example_fits_training_set(example_name, image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transform = transforms.Compose([transforms.CenterCrop(32), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    dataset, model = datasets.ImageFolder(image_directory, transform), create_tiny_model("plain", 3)
    if example_name == "hugging_face_trainer":
        dimensions = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**dimensions, image_size=32, patch_size=8, num_labels=3)
        )
    runpy.run_path(str(REPOSITORY_ROOT / f"examples/{example_name}.py"))["fit"](model, dataset, epochs=8, lr=3e-3)
    output = model.cpu().eval()(torch.stack([image for image, _ in dataset]))
    assert getattr(output, "logits", output).argmax(dim=1).tolist() == dataset.targets


def test_example_recipe_logs_custom_view_and_measure_terms(tmp_path, image_directory, fast_train_settings, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    run = vitproof.train(image_directory, tmp_path, recipe="examples/my_recipe.yaml", **fast_train_settings)
    assert {"negative_uniform", "diversity_attention"} < set(read_metrics(Path(run))[0])


def test_objective_reduces_all_gradients_under_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        with pytest.raises(vitproof.InputError, match="DistributedDataParallel"):
            vitproof.Objective(torch.nn.parallel.DistributedDataParallel(create_tiny_model("plain")))
        objective = vitproof.Objective(create_tiny_model("distilled"), "diverse", negative={"loss": "uniform"})
        ddp_objective, reduced_parameters = torch.nn.parallel.DistributedDataParallel(objective), []

        def record_bucket(_state, bucket):
            reduced_parameters.extend(bucket.parameters())
            (future := torch.futures.Future()).set_result(bucket.buffer())
            return future

        ddp_objective.register_comm_hook(None, record_bucket)
        for _ in range(2):
            ddp_objective(torch.randn(4, 3, 32, 32), torch.arange(4)).loss.backward()
        assert len(reduced_parameters) == 2 * len(list(objective.parameters()))
    finally:
        torch.distributed.destroy_process_group()


# Reduce the cost of a recipe file without changing its architecture or loss terms.
FAST_TRAIN_FLAGS = shlex.split("--image-size 64 --batch-size 2 --optimizer.accumulate 2 --max-steps 2 --val-share 0.1")


@pytest.mark.parametrize("recipe_path", sorted(REPOSITORY_ROOT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_recipe_file_trains_with_documented_command(run_cli, recipe_path, shift_image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").symlink_to(REPOSITORY_ROOT / "recipes")
    assert "Not run at full scale" in recipe_path.read_text()

    def run_documented_command(path, *extra_flags):
        command = next(line for line in path.read_text().splitlines() if "vitproof train" in line)
        arguments = shlex.split(command.split("vitproof")[1])
        exit_code, _, _ = run_cli(*arguments, *FAST_TRAIN_FLAGS, "--data", shift_image_directory, *extra_flags)
        return exit_code

    if recipe_path.stem == "vit-base-stage2":
        stage1_path = recipe_path.with_stem("vit-base-stage1")
        assert run_documented_command(stage1_path, "--image-size", "32", "--model-args", "depth=2") == 0
    extra_flags = ["--pretrained", "false"] if recipe_path.stem == "cifar100" else []
    assert run_documented_command(recipe_path, *extra_flags) == 0
    run_directory = tmp_path / "runs" / recipe_path.stem
    last_step_metrics = read_metrics(run_directory)[1]
    expected_term = "diversity_mixing" if resolve_recipe(recipe_path).recipe == "diverse" else "negative_uniform"
    assert last_step_metrics["step"] == 2
    assert last_step_metrics[expected_term] > 0
    (run_directory / "model.safetensors").unlink()  # pytest retains tmp_path, and the weights are large.


@pytest.mark.parametrize("recipe_path", sorted(REPOSITORY_ROOT.glob("experiments/*.yaml")), ids=lambda path: path.stem)
def test_experiment_file_differs_from_base_recipe(recipe_path):
    recipe = resolve_recipe(recipe_path)
    equals_base_recipe = recipe == resolve_recipe(recipe.recipe)
    assert equals_base_recipe == (recipe_path.stem == "rotate-uniform")  # That file restates `negative`.
