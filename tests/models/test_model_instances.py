import pytest
import timm
import torch
from model_kind_samples import (
    CLASS_NAMES,
    MODEL_SETTINGS,
    SmallCnn,
    assert_predictions_equal,
    compute_linear_logits,
)
from samples import create_tiny_model
from torch import nn

import vitproof
from vitproof import InputError
from vitproof.config.schema import ModelConfig
from vitproof.models.base import Capability
from vitproof.models.loading import load_classifier, load_model

SETTINGS = MODEL_SETTINGS | {"precision": "fp32"}
WHOLE_IMAGE_SETTINGS = {"crop_pct": 1, "crop_mode": "squash", "interpolation": "bilinear"}
OUTPUT_FORMS = {
    "tensor": lambda logits: logits,
    "array": lambda logits: logits.double().numpy(),
    "list": lambda logits: logits.tolist(),
    "list_of_rows": list,
    "tuple": lambda logits: (logits, None),
    "mapping": lambda logits: {"features": None, "logits": logits},
    "squeezed": torch.squeeze,
    "feature_map": lambda logits: logits[:, :, None, None],
    "probabilities": lambda logits: logits.softmax(dim=1),
}


class TrainingWrapper(nn.Module):
    def __init__(self, model, input_scale=1):
        super().__init__()
        self.loss, self.net, self.input_scale = nn.CrossEntropyLoss(), model, input_scale

    def forward(self, images):
        return self.net(images * self.input_scale)


@pytest.mark.parametrize("form", OUTPUT_FORMS)
def test_callable_predictions_equal_its_formula(form, shift_image_directory):
    def classify(images):
        return OUTPUT_FORMS[form](compute_linear_logits(images))

    # The last batch has one image.
    predictions = vitproof.predict(shift_image_directory, model=classify, batch_size=17, **SETTINGS)
    assert_predictions_equal(predictions, lambda images: compute_linear_logits(images).softmax(dim=1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda images: compute_linear_logits(images).argmax(dim=1), "not floating-point scores"),
        (lambda images: images, r"returned the shape \(2, 3, 32, 32\)"),
        (lambda images: None, "cannot classify"),
        (lambda images: 1 / 0, "division by zero"),
        (lambda images: compute_linear_logits(images) / 0, "not finite"),
        (3, "must be a name, a path"),
    ],
)
def test_invalid_callable_is_rejected(model, message, shift_image_directory):
    with pytest.raises(InputError, match=message):
        vitproof.predict(shift_image_directory, model=model, **SETTINGS)


def test_audit_of_callable_names_skipped_probes_and_detects_other_weights(tmp_path, shift_image_directory, capsys):
    settings = SETTINGS | {"limit": 3, "corruption": {"set": "extra"}}
    audit = vitproof.audit(shift_image_directory, tmp_path, model=compute_linear_logits, **settings)
    assert audit.record.protocol.probes == ("clean", "patch", "corruption")
    assert list(audit.summary["skipped_probes"]) == ["redundancy", "attention"]
    for text in (" ".join(capsys.readouterr().out.split()), (tmp_path / "report.html").read_text()):
        assert "Skipped the attention probe: it requires attention maps, which a callable does not provide." in text
        assert "squash to 32 px (bilinear), center 32 px, mean 0.4 0.5 0.6, std 0.2 0.25 0.3" in text
    assert text.index("Skipped the attention probe") < text.index("<h2>Corrupted images")
    with pytest.raises(InputError, match="weights"):
        vitproof.audit(shift_image_directory, tmp_path, model=lambda x: -compute_linear_logits(x), **settings)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        torch.optim.swa_utils.AveragedModel,
        timm.utils.ModelEmaV3,
        lambda model: TrainingWrapper(torch.compile(model, backend="eager")),
    ],
    ids=["compiled", "data_parallel", "averaged", "ema", "training_wrapper"],
)
def test_wrapped_timm_model_loads_as_the_plain_model(wrap):
    model = create_tiny_model("plain")
    classifier = load_classifier(wrap(model))
    assert classifier.capabilities == set(Capability)
    assert classifier.compute_fingerprint() == load_classifier(model).compute_fingerprint()


def test_wrapper_that_changes_the_inputs_is_kept(shift_image_directory):
    model = TrainingWrapper(create_tiny_model("plain", num_classes=3), input_scale=-1).eval()
    predictions = vitproof.predict(shift_image_directory, model=model, **SETTINGS)
    assert_predictions_equal(predictions, lambda images: model(images).softmax(dim=1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["plain", "softmax", "traced", "exported", "half"])
def test_module_predictions_equal_its_own(kind, shift_image_directory):
    reference = SmallCnn().half().float()
    example = (torch.zeros(2, 3, 32, 32),)
    model = {
        "plain": lambda: reference,
        "softmax": lambda: nn.Sequential(reference, nn.Dropout(), nn.Softmax(dim=1)),
        "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(reference.conv, nn.ReLU(), nn.Flatten(), reference.fc)),
        "exported": lambda: torch.export.export(reference, example).module(),
        "half": reference.half,
    }[kind]()
    predictions = vitproof.predict(shift_image_directory, model=model, batch_size=2, **SETTINGS)
    assert_predictions_equal(predictions, lambda images: reference.float()(images).softmax(dim=1))


@pytest.mark.parametrize("kind", ["timm", "distilled", "logit", "probability"])
def test_single_output_is_read_through_a_sigmoid(kind, shift_image_directory):
    reference = SmallCnn(1)
    if kind in ("timm", "distilled"):
        reference = create_tiny_model(kind.replace("timm", "plain"), num_classes=1).eval()
    model = nn.Sequential(reference, nn.Sigmoid(), nn.Flatten(0)) if kind == "probability" else reference
    settings = SETTINGS | {"classes": ["no", "yes"], "crop_pct": 1, "crop_mode": "squash", "interpolation": "bilinear"}
    assert_predictions_equal(
        vitproof.predict(shift_image_directory, model=model, **settings),
        lambda images: torch.cat([(-reference(images)).sigmoid(), reference(images).sigmoid()], dim=1),
        class_names=["no", "yes"],
    )


def test_features_of_a_module_are_the_inputs_of_its_head():
    module, images = SmallCnn(), torch.randn(2, 3, 32, 32)
    adapter = load_model(module, ModelConfig(**MODEL_SETTINGS)).model
    features = adapter.forward_head(adapter.forward_features(images), pre_logits=True)
    torch.testing.assert_close(features, module.conv(images).relu().flatten(1))


def test_harden_trains_own_class_and_its_run_loads_with_an_instance(tmp_path, image_directory, fast_train_settings):
    module = SmallCnn(output_count=7)
    settings = fast_train_settings | MODEL_SETTINGS | {"model": module, "classes": None, "probes": "clean"}
    rng_state = torch.get_rng_state()
    vitproof.harden(image_directory, tmp_path, recipes=["plain", "negative"], fit_head=True, **settings)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert module.fc.out_features == 7

    with pytest.raises(InputError, match=r"your class SmallCnn.*architecture="):
        vitproof.predict(image_directory, model=tmp_path / "plain-0")
    predictions = vitproof.predict(image_directory / "green", model=tmp_path / "plain-0", architecture=SmallCnn(7))
    assert {label for _, label, _ in predictions} == {CLASS_NAMES[1]}


def test_callable_cannot_be_trained(tmp_path, image_directory):
    with pytest.raises(InputError, match="compute_linear_logits has no weights that can be trained"):
        vitproof.train(image_directory, tmp_path, model=compute_linear_logits)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_single_mean_applies_to_the_channels_that_the_model_takes(channel_count):
    module = nn.Sequential(nn.Conv2d(channel_count, 3, 32), nn.Flatten())
    config = ModelConfig(**MODEL_SETTINGS | {"mean": (0.0,), "std": (1.0,)})
    for source in (module, module.forward):
        assert load_model(source, config).preprocessing.std == (1.0,) * channel_count


def test_new_head_before_a_relu_receives_gradients(tmp_path, image_directory, fast_train_settings):
    settings = fast_train_settings | MODEL_SETTINGS | {"model": SmallCnn(7, nn.ReLU()), "classes": None}
    run = vitproof.train(image_directory, tmp_path, recipe="plain", **settings)
    assert run.record.validation.top1 > 0.6


def normalize_sigmoids(scores):
    return torch.cat([1 - scores, scores], dim=1) if scores.shape[1] == 1 else scores / scores.sum(dim=1, keepdim=True)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("output_count", "activation"), [(3, nn.Softmax(dim=1)), (1, nn.Sigmoid()), (3, nn.Sigmoid())])
def test_activation_in_a_timm_head_is_not_applied_twice(output_count, activation, is_wrapped, shift_image_directory):
    model = create_tiny_model("plain", depth=1)
    model.head = nn.Sequential(nn.Dropout(), nn.Linear(24, output_count), activation)
    settings = SETTINGS | WHOLE_IMAGE_SETTINGS | {"classes": CLASS_NAMES[: max(output_count, 2)]}
    source = TrainingWrapper(model) if is_wrapped else model
    predictions = vitproof.predict(shift_image_directory, model=source, **settings)
    assert_predictions_equal(predictions, lambda images: normalize_sigmoids(model.eval()(images)))


def test_timm_model_with_a_replaced_head_container_predicts_and_trains(tmp_path, image_directory, fast_train_settings):
    model = timm.create_model("test_convnext").eval()
    model.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(model.num_features, 3))
    predictions = vitproof.predict(image_directory / "red", model=model, **SETTINGS | WHOLE_IMAGE_SETTINGS)
    assert_predictions_equal(predictions, lambda images: model(images).softmax(dim=1))
    settings = fast_train_settings | {"model": model, "image_size": 32, "max_steps": 1}
    run = vitproof.train(image_directory, tmp_path, recipe="plain", **settings)
    assert len(vitproof.predict(image_directory / "red", model=run, architecture=model)) == len(predictions)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3)], ids=["dropout", "batch_norm"])
def test_callable_in_training_mode_is_rejected(layer):
    def classify(images):
        return layer(images[:, :, 0, 0])

    config = ModelConfig(**MODEL_SETTINGS)
    with pytest.raises(InputError, match=r"different scores for the same image.*eval\(\)"):
        load_model(classify, config)
    layer.eval()
    assert load_model(classify, config).label_map.names == tuple(CLASS_NAMES)
