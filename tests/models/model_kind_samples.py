"""Small models of each kind, and reference predictions that do not use vitproof."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn
from torchvision import transforms

CLASS_NAMES = ["blue", "green", "red"]
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
MODEL_SETTINGS = {"classes": CLASS_NAMES, "mean": MEAN, "std": STD, "image_size": 32}
MODEL_FLAGS = ["--classes", *CLASS_NAMES, "--mean", *MEAN, "--std", *STD, "--image-size", 32]
WHOLE_IMAGE_TRANSFORM = transforms.Compose(
    [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
)
# Maps the mean of each normalized channel to three scores.
LINEAR_WEIGHTS = np.array([[0.1, 0.2, 1.0], [0.3, 1.0, -0.2], [1.0, -0.4, 0.2]], np.float32)


class SmallCnn(nn.Module):
    def __init__(self, output_count=3, activation=None):
        super().__init__()
        self.fc = nn.Linear(4 * 4 * 4, output_count)  # Registered first, but run last.
        self.conv, self.activation = nn.Conv2d(3, 4, 8, stride=8), activation or nn.Identity()

    def forward(self, images):
        return self.activation(self.fc(self.conv(images).relu().view(len(images), -1)))


def assert_predictions_equal(predictions, compute_probabilities, transform=WHOLE_IMAGE_TRANSFORM, **options):
    """Compare `predictions` with `compute_probabilities` on the images that `transform` makes of their files."""
    files, labels, confidences = zip(*predictions, strict=True)
    with torch.no_grad():
        expected = compute_probabilities(torch.stack([transform(Image.open(file)) for file in files])).max(dim=1)
    assert list(labels) == [options.get("class_names", CLASS_NAMES)[index] for index in expected.indices]
    assert list(confidences) == pytest.approx(expected.values.tolist(), abs=options.get("tolerance", 1e-5))


def compute_linear_logits(images):
    return images.mean(dim=(2, 3)) @ torch.from_numpy(LINEAR_WEIGHTS)


def write_linear_onnx(
    path, shape=("batch", 3, 32, 32), input_type=TensorProto.FLOAT, output_count=3, activation="Identity"
):
    """Write a graph that computes `activation` of the first `output_count` of `compute_linear_logits`."""
    axes = [1, 2] if shape[3] == 3 else [2, 3]
    nodes = [
        helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["floats"], ["means"], axes=axes, keepdims=0),
        helper.make_node("MatMul", ["means", "weights"], ["scores"]),
        helper.make_node(activation, ["scores"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("images", input_type, shape)],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, (shape[0], output_count))],
        [numpy_helper.from_array(LINEAR_WEIGHTS[:, :output_count].copy(), "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), path)
    return path
