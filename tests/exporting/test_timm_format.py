import json

import timm

from vitproof.commands.export import export


def test_timm_reproduces_run_predictions(trained_run, assert_predictions_match_run, tmp_path):
    directory = export(trained_run, tmp_path / "new" / "out", format="timm")
    assert sorted(path.name for path in directory.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_predictions_match_run(lambda image: model(transform(image)[None]), model.pretrained_cfg["label_names"])
    assert "without an audit" in (directory / "README.md").read_text()


def test_config_maps_wordnet_ids_to_display_names(model_directory, tmp_path):
    config = json.loads((export(model_directory, tmp_path / "out", format="timm") / "config.json").read_text())
    assert config["label_descriptions"][config["label_names"][1]] == "goldfish"
