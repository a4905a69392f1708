import csv
import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from samples import create_tiny_model
from torchvision.datasets import ImageFolder

import vitproof
from vitproof import InputError, corruptions
from vitproof.auditing import runner
from vitproof.auditing.probes.corruption import CorruptionProbe
from vitproof.auditing.probes.patch import PatchProbe
from vitproof.data import image_set

CLASS_NAMES = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def audit_arguments(untrained_model_directory, shift_image_directory):
    """The arguments of `reference_audit`. It runs on the CPU, because the tests compare its metrics exactly."""
    shift = {"other": shift_image_directory}
    return {"model": untrained_model_directory, "shift": shift, "precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="module")
def reference_audit(tmp_path_factory, image_directory, audit_arguments):
    return vitproof.audit(image_directory, tmp_path_factory.mktemp("audit"), **audit_arguments)


def get_metric_values(audit):
    return {metric_name: estimate["value"] for metric_name, estimate in audit.metrics.items()}


def test_clean_metrics_match_timm_inference(reference_audit, untrained_model_directory, image_directory):
    model = timm.create_model(f"local-dir:{untrained_model_directory}", pretrained=True).eval()
    dataset = ImageFolder(image_directory, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    label_names = model.pretrained_cfg["label_names"]
    labels = torch.tensor([label_names.index(dataset.classes[target]) for target in dataset.targets])
    probabilities = model(torch.stack([image for image, _ in dataset])).softmax(dim=1).detach()
    top5_matches = probabilities.topk(5).indices == labels[:, None]
    expected = {
        "clean/top1": top5_matches[:, 0].float().mean().item(),
        "clean/top5": top5_matches.any(dim=1).float().mean().item(),
        "clean/confidence": probabilities.amax(dim=1).mean().item(),
    }
    actual = {metric_name: reference_audit.metrics[metric_name]["value"] for metric_name in expected}
    assert actual == pytest.approx(expected, abs=1e-6)


def test_audit_json_has_documented_format(reference_audit):
    summary = json.loads((reference_audit.directory / "audit.json").read_text())
    assert summary["format"] == 1
    for metric_name, estimate in summary["metrics"].items():
        assert estimate["low"] <= estimate["value"] <= estimate["high"], metric_name
    documented_metric_names = {
        "patch/shuffle/16/top1",
        "patch/rotate/12/top1",
        "patch/infill/0.25/top1",
        "corruption/mean/top1",
        "corruption/main/top1",
        "corruption/fog/3/top1",
    }
    assert documented_metric_names < set(summary["metrics"])
    assert summary["metrics"]["shift/other/top1"]["n"] == 18
    assert summary["protocol"]["corruption"]["profile"] == "cifar"


def test_scores_csv_contains_every_metric_value(reference_audit):
    with (reference_audit.directory / "scores.csv").open() as file:
        actual = {row["metric"]: float(row["value"]) for row in csv.DictReader(file)}
    assert actual == pytest.approx(get_metric_values(reference_audit), rel=1e-5)


@pytest.mark.parametrize("overrides", [{"batch_size": 7}, {"batch_size": 16, "workers": 2}])
def test_metrics_are_independent_of_batch_size_workers_and_cache_size(
    tmp_path, monkeypatch, reference_audit, image_directory, audit_arguments, overrides
):
    monkeypatch.setattr(runner, "_MAX_CACHE_BYTES", 10_000)
    actual = get_metric_values(vitproof.audit(image_directory, tmp_path, **audit_arguments, **overrides))
    expected = get_metric_values(reference_audit)
    assert actual == pytest.approx(expected, abs=1e-5)
    for metric_name in expected:
        if metric_name.endswith("top1"):
            assert actual[metric_name] == expected[metric_name], metric_name


def test_sampled_corruption_sweep_is_one_fifth_of_full_sweep(
    tmp_path, reference_audit, untrained_model_directory, image_directory
):
    settings = {"probes": "corruption", "corruption": {"sweep": "full"}, "precision": "fp32", "device": "cpu"}
    full_audit = vitproof.audit(image_directory, tmp_path, model=untrained_model_directory, **settings)
    sampled_tables, full_tables = reference_audit.read_outcomes("corruption"), full_audit.read_outcomes("corruption")
    assert [len(table) for table in full_tables.values()] == [45] * 95
    for corruption in corruptions.NAMES:
        assert sum(len(table) for condition, table in sampled_tables.items() if f"/{corruption}/" in condition) == 45
    for condition, sampled_table in sampled_tables.items():
        confidences_by_image_key = {row["image"]: row["confidence"] for row in full_tables[condition].to_pylist()}
        expected = [confidences_by_image_key[image_key] for image_key in sampled_table["image"].to_pylist()]
        assert sampled_table["confidence"].to_pylist() == pytest.approx(expected, abs=1e-5)

    metric_values = get_metric_values(full_audit)
    main_accuracies = [metric_values[f"corruption/{corruption}/top1"] for corruption in corruptions.MAIN]
    assert metric_values["corruption/main/top1"] == pytest.approx(np.mean(main_accuracies))


def test_each_image_is_decoded_once_for_all_probes(
    tmp_path, monkeypatch, untrained_model_directory, shift_image_directory
):
    decode_spy = Mock(wraps=image_set.decode_image)
    monkeypatch.setattr(image_set, "decode_image", decode_spy)
    vitproof.audit(shift_image_directory, tmp_path, model=untrained_model_directory, workers=0)
    assert len(decode_spy.call_args_list) == 18


def test_resumed_audit_skips_finished_probes(tmp_path, monkeypatch, reference_audit, image_directory, audit_arguments):
    with monkeypatch.context() as scoped_monkeypatch, pytest.raises(KeyboardInterrupt):
        scoped_monkeypatch.setattr(CorruptionProbe, "run", Mock(side_effect=KeyboardInterrupt))
        vitproof.audit(image_directory, tmp_path, **audit_arguments)
    monkeypatch.setattr(PatchProbe, "run", Mock(side_effect=AssertionError("The finished patch probe ran again.")))
    resumed_audit = vitproof.audit(image_directory, tmp_path, **audit_arguments)
    assert get_metric_values(resumed_audit) == get_metric_values(reference_audit)


def test_audit_of_run_on_its_training_data_scores_only_held_out_images(tmp_path, trained_run, image_directory):
    audit = vitproof.audit(image_directory, tmp_path, model=trained_run, probes="clean", precision="fp32")
    assert audit.metrics["clean/top1"]["n"] == trained_run.summary["data"]["validation_images"] == 9
    assert audit.summary["protocol"]["sets"]["clean"]["trained_on"] == 0


def test_audit_accepts_model_instance_and_torch_dataset(tmp_path, shift_image_directory):
    model = create_tiny_model("swin", num_classes=3)
    audit = vitproof.audit(ImageFolder(shift_image_directory), tmp_path, model=model, classes=CLASS_NAMES, limit=6)
    assert audit.metrics["redundancy/token_similarity/4"]["n"] == 6
    assert model.training
    assert "within a stage only" in (tmp_path / "report.html").read_text()


def test_convolutional_model_supports_only_logit_probes(tmp_path, shift_image_directory):
    arguments = {"model": timm.create_model("test_resnet", num_classes=3), "classes": CLASS_NAMES, "limit": 3}
    audit = vitproof.audit(shift_image_directory, tmp_path / "default", **arguments)
    assert audit.summary["protocol"]["probes"] == ["clean", "patch", "corruption"]
    with pytest.raises(InputError, match=r"redundancy probe.*test_resnet"):
        vitproof.audit(shift_image_directory, tmp_path / "redundancy", probes=["redundancy"], **arguments)


def test_gates_determine_exit_code(run_cli, tmp_path, trained_run, shift_image_directory):
    output_directory = tmp_path / "out"
    command = ["audit", "--model", trained_run.directory, "--data", shift_image_directory, "--probes", "clean"]
    command += ["--out", output_directory]

    exit_code, _, stderr = run_cli(*command, "--gate", "clean/top>0.5")
    assert exit_code == 2
    assert "Closest: clean/top" in stderr
    assert not output_directory.exists()

    exit_code, _, _ = run_cli(*command, "--gate", "clean/top1>=0.9", "clean/ece<1")
    assert exit_code == 0

    exit_code, stdout, _ = run_cli(*command, "--gate", "clean/top1.low>=0.9")
    assert exit_code == 1
    assert "clean/top1.low>=0.9: FAILED" in stdout


def test_gates_accept_every_reported_metric(tmp_path, reference_audit, image_directory, audit_arguments):
    gates = [f"{metric_name}>=0" for metric_name in reference_audit.metrics]
    output_directory = shutil.copytree(reference_audit.directory, tmp_path / "copy")
    assert vitproof.audit(image_directory, output_directory, gates=gates, **audit_arguments).passed


def test_gate_on_condition_without_images_fails_and_report_is_written(tmp_path, trained_run, shift_image_directory):
    gates = [f"corruption/fog/{severity}/top1>=0" for severity in range(1, 6)]
    audit = vitproof.audit(
        shift_image_directory, tmp_path, model=trained_run, probes="corruption", limit=1, gates=gates
    )
    assert sum(gate["passed"] for gate in audit.summary["gates"]) == 1
    assert "could not be measured" in (tmp_path / "report.html").read_text()
