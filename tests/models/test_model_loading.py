from unittest import mock

import pytest
import timm
import torchvision
from huggingface_hub.utils import httpx
from huggingface_samples import save_huggingface_checkpoint
from samples import create_tiny_model, save_model
from torch import nn

from vitproof import InputError
from vitproof.models.loading import load_classifier, load_for_inference


def test_pickled_checkpoint_is_rejected(tmp_path):
    save_model(create_tiny_model("plain"), tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled checkpoints are not loaded"):
        load_classifier(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_tiny_pach16_224", "Closest: vit_tiny_patch16_224"),
        ("vit_tiny_patch16_224.augreg_in21k_ft", "Closest: .*augreg_in21k_ft_in1k"),
        ("./missing/run", "does not exist"),
    ],
)
def test_unknown_model_name_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        load_classifier(name)


def test_class_count_is_read_from_manually_replaced_head():
    model = create_tiny_model("plain", num_classes=1000)
    model.head = nn.Linear(24, 3)
    assert load_classifier(model).label_map.names == ("0", "1", "2")


@pytest.mark.parametrize("error", [httpx.RemoteProtocolError("peer closed connection"), httpx.ReadTimeout("")])
@pytest.mark.parametrize(
    ("name", "target"),
    [("owner/model", "vitproof.models.repository.hf_hub_download"), ("resnet18", "timm.create_model")],
)
def test_dropped_download_raises_with_the_model_name(name, target, error):
    with mock.patch(target, side_effect=error), pytest.raises(InputError, match=rf"'{name}': \w.*Check .* network"):
        load_classifier(name)


def test_unnamed_model_matches_numbered_classes_only_in_a_stated_order():
    model, class_names = create_tiny_model("plain", num_classes=12), sorted(map(str, range(12)))
    with pytest.raises(InputError, match=r"classes=\[\.\.\.\]"):
        load_classifier(model).label_map.match_names(class_names, "data")
    assert load_classifier(model, class_names=class_names).label_map.match_names(["10", "2"], "data") == [2, 4]


@pytest.mark.parametrize("is_saved", [False, True])
def test_model_with_dynamic_size_keeps_the_size_that_it_was_built_for(is_saved, tmp_path):
    model = create_tiny_model("plain", dynamic_img_size=True)
    assert load_classifier(save_model(model, tmp_path) if is_saved else model).preprocessing.size == (32, 32)


def test_image_text_projection_is_not_a_head():
    arguments = {"img_size": 32, "embed_dim": 24, "depth": 1, "num_heads": 3}
    with pytest.raises(InputError, match="no classification head"):
        load_for_inference(timm.create_model("vit_base_patch32_clip_224.openai", **arguments))
    model = timm.create_model("vit_base_patch32_clip_224.openai", num_classes=7, **arguments)
    assert len(load_for_inference(model).label_map.names) == 7


@pytest.fixture
def offline_hub_cache(tmp_path, monkeypatch):
    """The snapshot directory of the revisions main and v2 of the repository timm/model, in an offline cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository_directory = tmp_path / "hub/models--timm--model"
    (repository_directory / "refs").mkdir(parents=True)
    snapshots = {}
    for revision, commit in (("main", "a" * 40), ("v2", "b" * 40)):
        (repository_directory / "refs" / revision).write_text(commit)
        snapshots[revision] = repository_directory / "snapshots" / commit
    return snapshots


def test_hub_id_takes_a_revision_and_is_not_shadowed_by_its_owner_directory(offline_hub_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "timm").mkdir()
    for revision, class_count in (("main", 2), ("v2", 3)):
        save_model(create_tiny_model("plain", num_classes=class_count), offline_hub_cache[revision])
    assert [load_classifier(name).model.num_classes for name in ("timm/model", "timm/model@v2")] == [2, 3]


def test_cached_sharded_model_loads_offline(offline_hub_cache):
    save_huggingface_checkpoint("ViTForImageClassification", offline_hub_cache["main"], max_shard_size="20KB")
    expected = load_classifier(offline_hub_cache["main"]).compute_fingerprint()
    assert load_classifier("timm/model").compute_fingerprint() == expected


def test_classes_are_read_from_a_file_or_a_keyword(tmp_path):
    (tmp_path / "classes.txt").write_bytes("\ufeffno\r\ngrand café\r\n01\r\n\r\n".encode())
    classifier = load_classifier(create_tiny_model("plain", num_classes=3), class_names=[str(tmp_path / "classes.txt")])
    assert classifier.label_map.names == ("no", "grand café", "01")
    lemmas = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    for class_names in (["imagenet"], lemmas):
        assert load_classifier(create_tiny_model("plain", 1000), class_names=class_names).label_map.is_imagenet
    with pytest.raises(InputError, match=r"missing\.txt cannot be read"):
        load_classifier(create_tiny_model("plain"), class_names=["missing.txt"])


def test_timm_tag_that_looks_like_a_suffix_is_not_a_file():
    arguments = {"embed_dim": 24, "depth": 1, "num_heads": 3}
    with mock.patch("timm.create_model", return_value=create_tiny_model("plain")) as create_model:
        load_classifier("beit3_base_patch16_224.pt", pretrained=False, model_arguments=arguments)
    create_model.assert_called_once_with("beit3_base_patch16_224.pt", pretrained=False, **arguments)
