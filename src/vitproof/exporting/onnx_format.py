"""Export to a single ONNX file with a dynamic batch size, and with class names and preprocessing in its metadata."""

import json
from pathlib import Path

import torch
from torch import Tensor

from vitproof.artifacts.model import PREPROCESSING_CODEC
from vitproof.artifacts.training_images import encode_weights_metadata
from vitproof.exporting.verification import ExportMismatchError, ReferenceOutputs
from vitproof.models.classifier import Classifier

# onnxruntime is checked first: where it has no build, advice to install the other packages would be misleading.
REQUIRED_PACKAGES = ("onnxruntime", "onnx", "onnxscript")
IS_DIRECTORY = False

_INPUT_NAME = "pixel_values"
_OUTPUT_NAME = "logits"
_OPSET_VERSION = 18
# A protocol buffer is limited to 2 GiB, which must also hold the graph.
_MAX_WEIGHT_BYTES = 2_100_000_000
_FATAL_LOG_SEVERITY = 4


def write_export(classifier: Classifier, model_card: str, path: Path) -> None:
    """Write `classifier` to the ONNX file `path`, with `model_card` as its doc string.

    Raises:
        ExportMismatchError: If the weights are too large for one file, or if `torch.onnx.export` fails.
    """
    from onnx_ir import save
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    weight_bytes = sum(tensor.nbytes for tensor in classifier.model.state_dict().values())
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise ExportMismatchError(
            f"its weights have {weight_bytes:,} bytes, and the limit for one ONNX file is {_MAX_WEIGHT_BYTES:,}"
        )
    for module in classifier.model.modules():
        # The exporter cannot decompose fused attention that has an additive bias, as in BEiT. The logits are the same.
        if hasattr(module, "fused_attn"):
            module.fused_attn = False
    try:
        program = torch.onnx.export(
            classifier.model,
            # The batch size is 2 because tracing specializes a dimension of size 1 to a constant.
            (torch.zeros(2, *classifier.preprocessing.input_shape),),
            input_names=[_INPUT_NAME],
            output_names=[_OUTPUT_NAME],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET_VERSION,
        )
    except torch.onnx.OnnxExporterError as error:
        raise ExportMismatchError(f"torch.onnx.export failed ({_get_first_line(error.__cause__ or error)})") from error
    assert program is not None
    # The metadata of each node includes a stack trace, which contains local file paths.
    onnx_model = ClearMetadataAndDocStringPass()(program.model).model
    onnx_model.metadata_props.update(_build_metadata(classifier))
    onnx_model.doc_string = model_card
    save(onnx_model, path, format="protobuf")


def compute_exported_logits(classifier: Classifier, reference: ReferenceOutputs, path: Path) -> Tensor:
    """Load the file `path` with ONNX Runtime, and return its logits (B, K) for `reference.inputs`.

    Raises:
        ExportMismatchError: If ONNX Runtime cannot load or run the file.
    """
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY  # ONNX Runtime logs from C++, which bypasses sys.stderr.
    # Both batch sizes differ from the traced one, which verifies that the batch dimension is dynamic.
    batches = (reference.inputs[:1].numpy(), reference.inputs.numpy())
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        single_image_logits, batch_logits = (
            torch.from_numpy(session.run([_OUTPUT_NAME], {_INPUT_NAME: batch})[0]) for batch in batches
        )
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
        raise ExportMismatchError(f"ONNX Runtime cannot run it ({_get_first_line(error)})") from error
    return torch.cat([single_image_logits, batch_logits[1:]])


def _build_metadata(classifier: Classifier) -> dict[str, str]:
    """Return the metadata that describes the inputs, the outputs and the training images of `classifier`."""
    preprocessing, label_map = classifier.preprocessing, classifier.label_map
    description = PREPROCESSING_CODEC.encode(preprocessing) | {"resized": preprocessing.resize_size.to_setting()}
    if classifier.bit_depth:
        description["bit_depth"] = classifier.bit_depth
    metadata = {"preprocessing": json.dumps(description), "class_names": json.dumps(label_map.display_names)}
    if label_map.names != label_map.display_names:
        metadata["class_ids"] = json.dumps(label_map.names)
    if classifier.patch_size:
        metadata["patch_size"] = json.dumps(classifier.patch_size)
    return metadata | encode_weights_metadata(classifier.training_images)


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
