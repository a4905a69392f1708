import sys

import onnx
import pytest
import torch
from model_kind_samples import (
    CLASS_NAMES,
    MODEL_FLAGS,
    MODEL_SETTINGS,
    assert_predictions_equal,
    compute_linear_logits,
    write_linear_onnx,
)
from onnx import TensorProto, helper
from torchvision import transforms

import vitproof
from vitproof import InputError
from vitproof.models.loading import load_model

quantization = pytest.importorskip("onnxruntime.quantization")


def compute_probabilities(images):
    return compute_linear_logits(images).softmax(dim=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shape": ("batch", 32, 32, 3)},
        {"shape": (1, 3, 32, 32)},
        {"shape": (4, 32, 32, 3)},
        {"shape": ("batch", "channels", "height", "width")},
        {"activation": "Softmax"},
        {"activation": "LogSoftmax"},
        {"input_type": TensorProto.FLOAT16},
    ],
    ids=str,
)
def test_predictions_equal_the_graph_formula(options, tmp_path, shift_image_directory):
    path = write_linear_onnx(tmp_path / "model.onnx", **options)
    predictions = vitproof.predict(shift_image_directory, model=path, **MODEL_SETTINGS)
    assert_predictions_equal(predictions, compute_probabilities, tolerance=1e-3 if "input_type" in options else 1e-5)


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid"])
def test_single_output_scores_the_second_class(activation, tmp_path, shift_image_directory):
    path = write_linear_onnx(tmp_path / "model.onnx", output_count=1, activation=activation)
    predictions = vitproof.predict(shift_image_directory, model=path, **MODEL_SETTINGS | {"classes": ["no", "yes"]})

    def compute_binary_probabilities(images):
        probabilities = compute_linear_logits(images)[:, 0].sigmoid()
        return torch.stack([1 - probabilities, probabilities], dim=1)

    assert_predictions_equal(predictions, compute_binary_probabilities, class_names=["no", "yes"])
    assert {label for _, label, _ in predictions} == {"no", "yes"}


def test_uint8_input_receives_raw_pixels(tmp_path, shift_image_directory):
    path = write_linear_onnx(tmp_path / "model.onnx", (1, 32, 32, 3), TensorProto.UINT8)
    transform = transforms.Compose([transforms.Resize((32, 32)), transforms.PILToTensor(), torch.Tensor.float])
    predictions = vitproof.predict(shift_image_directory, model=path, classes=CLASS_NAMES)
    assert_predictions_equal(predictions, compute_probabilities, transform)


def test_output_is_selected_by_class_count(tmp_path, shift_image_directory):
    model = onnx.load(write_linear_onnx(tmp_path / "model.onnx"))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "second"
    model.graph.node.append(helper.make_node("Concat", ["means", "means"], ["embedding"], axis=1))
    model.graph.output.insert(0, helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ("batch", 6)))
    onnx.save(model, tmp_path / "model.onnx")
    predictions = vitproof.predict(shift_image_directory, model=tmp_path / "model.onnx", **MODEL_SETTINGS)
    assert_predictions_equal(predictions, compute_probabilities)


def test_dynamically_quantized_predictions_do_not_depend_on_the_batch(tmp_path, shift_image_directory):
    quantization.quantize_dynamic(write_linear_onnx(tmp_path / "model.onnx"), tmp_path / "int8.onnx")
    single, batched = (
        vitproof.predict(shift_image_directory, model=tmp_path / "int8.onnx", batch_size=size, **MODEL_SETTINGS)
        for size in (1, 18)
    )
    assert single == batched
    assert_predictions_equal(batched, compute_probabilities, tolerance=0.02)


def test_missing_flags_are_named_together(tmp_path, shift_image_directory, run_cli):
    path = write_linear_onnx(tmp_path / "model.onnx")
    exit_code, _, error = run_cli("predict", "--model", path, "--std", 1, shift_image_directory)
    assert exit_code == 2
    assert [flag in error for flag in ("--classes", "--mean", "--std", "--image-size")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": 48}, "fixed input size of 32 px"),
        ({"classes": ["a", "b"]}, "outputs for 3 classes, but --classes has 2"),
        ({"mean": [0.5, 0.5]}, "2 values in --mean"),
        ({"precision": "bf16"}, "Omit --precision"),
        ({"architecture": "resnet18"}, "neither --architecture"),
    ],
)
def test_contradictory_setting_is_rejected(settings, message, tmp_path, shift_image_directory):
    with pytest.raises(InputError, match=message):
        vitproof.predict(
            shift_image_directory, model=write_linear_onnx(tmp_path / "m.onnx"), **MODEL_SETTINGS | settings
        )


@pytest.mark.parametrize("corruption", ["empty", "truncated", "text", "metadata"])
def test_malformed_file_exits_with_one_message(corruption, tmp_path, shift_image_directory, run_cli):
    path = write_linear_onnx(tmp_path / "model.onnx")
    model = onnx.load(path)
    helper.set_model_props(model, {"preprocessing": '{"size": 32}', "class_names": "[]"})
    contents = {
        "empty": b"",
        "truncated": path.read_bytes()[:100],
        "text": b"text",
        "metadata": model.SerializeToString(),
    }
    path.write_bytes(contents[corruption])
    exit_code, output, error = run_cli("predict", shift_image_directory, "--model", path, *MODEL_FLAGS)
    assert (exit_code, output, error.count("\n")) == (2, "", 1)
    assert str(path) in error


def test_missing_onnxruntime_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="requires onnxruntime"):
        load_model(write_linear_onnx(tmp_path / "model.onnx"))


def test_onnx_file_cannot_be_trained(tmp_path, image_directory, run_cli):
    path = write_linear_onnx(tmp_path / "model.onnx")
    exit_code, _, error = run_cli("train", "--data", image_directory, "--model", path, "--out", tmp_path / "run")
    assert (exit_code, "no weights that can be trained" in error, (tmp_path / "run").exists()) == (2, True, False)


def test_export_needs_no_flags_and_compares_with_its_run(tmp_path, trained_run, image_directory, run_cli):
    path = vitproof.export(trained_run, tmp_path / "model.onnx", format="onnx")
    quantization.quantize_dynamic(path, tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    settings = {"probes": ["patch"], "patch": {"tiles": [8]}, "precision": "fp32"}
    run_audit, onnx_audit, int8_audit = (
        vitproof.audit(image_directory, tmp_path / f"audit-{index}", model=model, **settings)
        for index, model in enumerate([trained_run, path, tmp_path / "int8.onnx"])
    )
    for audit in (onnx_audit, int8_audit):
        assert audit.metrics["clean/top1"]["n"] == trained_run.record.data.val_image_count
        assert audit.record.protocol.preprocessing == run_audit.record.protocol.preprocessing
    comparison = vitproof.compare([run_audit, onnx_audit, int8_audit], tmp_path / "comparison")
    details = " ".join(comparison.record.candidates[str(path)].verdict.details)
    assert f"model ({path} against {trained_run.directory})" in details
    assert "--seeds" not in details
    differences = comparison.record.candidates[str(path)].differences
    assert differences["clean/top1"]["value"] == differences["patch/shuffle/8/top1"]["value"] == 0
