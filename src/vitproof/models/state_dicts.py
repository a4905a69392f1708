"""Reading of a weights file without executing it, and loading of its tensors into an architecture."""

import argparse
import pickle
import re
import warnings
from collections.abc import Container, Iterator, Mapping
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vitproof.errors import InputError, format_exception, format_truncated_list
from vitproof.models.adapter import ModuleAdapter, get_output_layer
from vitproof.models.backbones import create_backbone

SAFETENSORS_SUFFIX = ".safetensors"

# Training scripts store their arguments and best score beside the weights. Constructing these types has no effect.
_PLAIN_DATA_TYPES: list[Any] = [
    argparse.Namespace,
    PosixPath,
    PurePosixPath,
    np.dtype,
    np.float64(0).__reduce__()[0],
    (np.float64(0).__reduce__()[0], "numpy.core.multiarray.scalar"),
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]
_MAX_NESTING_DEPTH = 3
_AVERAGED_COPY_PATTERN = re.compile(r"(^|[._])(ema|swa)([._]|$)")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return every tensor in the safetensors or PyTorch file `path`. Nested keys are joined with dots.

    Raises:
        InputError: If the file is malformed, has no tensors, or would run code when unpickled.
    """
    try:
        if path.suffix.lower() == SAFETENSORS_SUFFIX:
            content = load_file(path)
        else:
            with torch.serialization.safe_globals(_PLAIN_DATA_TYPES), warnings.catch_warnings(action="ignore"):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling arbitrary bytes raises almost any exception.
        # PyTorch's own messages advise loading the file unsafely.
        if isinstance(error, pickle.UnpicklingError) or "weights_only" in str(error):
            match = re.search(r"GLOBAL (\S+)", str(error))
            raise InputError(
                f"{path} is not a plain file of weights{f': it refers to {match[1]}' if match else ''}. Pickled code "
                "and TorchScript are never run. Save only the weights, with torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(f"Cannot read {path}: {format_exception(error)} Save or copy the weights again.") from error
    if not (tensors := dict(_iterate_tensors(content, "", _MAX_NESTING_DEPTH))):
        raise InputError(f"{path} contains no state dictionary. Save one, with torch.save(model.state_dict(), path).")
    return tensors


def select_state_dict(tensors: Mapping[str, Tensor], module: nn.Module, name: str) -> dict[str, Tensor]:
    """Return the `tensors` under the prefix, such as "state_dict.model.", that holds the most keys of `module`.

    The result has no prefix. A moving average is chosen only if the file lacks the weights that it averages.

    Raises:
        InputError: If the file `name` holds several such models.
    """
    expected_keys, counts = module.state_dict().keys(), dict[str, int]()
    for key in tensors:
        for start in (0, *(match.end() for match in re.finditer(r"\.", key))):
            if key[start:] in expected_keys:
                counts[key[:start]] = counts.get(key[:start], 0) + 1
    max_count = max(counts.values(), default=0)
    prefixes = [prefix for prefix, count in counts.items() if count == max_count] or [""]
    prefixes = [prefix for prefix in prefixes if not _AVERAGED_COPY_PATTERN.search(prefix)] or prefixes
    if len(prefixes) > 1 and 2 * max_count > len(expected_keys):
        raise InputError(
            f"{name} holds several models, under the keys {format_truncated_list(map(repr, prefixes), 4)}. "
            "Save the state dictionary of one of them to its own file."
        )
    return {key.removeprefix(prefixes[0]): tensor for key, tensor in tensors.items() if key.startswith(prefixes[0])}


def load_weights(model: Any, tensors: Mapping[str, Tensor], name: str, ignored_prefixes: tuple[str, ...] = ()) -> None:
    """Load `tensors`, but for `ignored_prefixes`, into a timm `model` or an adapter. The head takes their size.

    A timm model loses its head if `tensors` have none.

    Raises:
        InputError: If the keys or shapes in the file `name` differ from those of `model`.
    """
    module = model.module if isinstance(model, ModuleAdapter) else model
    state_dict = select_state_dict(tensors, module, name)
    state_dict = {key: tensor for key, tensor in state_dict.items() if not key.startswith(ignored_prefixes)}
    output_layer = get_output_layer(create_backbone(model).get_class_head())
    if hasattr(output_layer, "weight"):
        head_key = next(key for key, parameter in module.named_parameters() if parameter is output_layer.weight)
        state_dict = _rename_sequential_head(state_dict, head_key, module.state_dict().keys())
        _require_single_head(tensors, state_dict, head_key, name)
        output_count = next(iter(state_dict[head_key].shape), 0) if head_key in state_dict else 0
        if output_count != len(output_layer.weight) and (output_count or model is module):
            model.reset_classifier(output_count)
    expected = module.state_dict()
    differences = {
        "missing": [key for key in expected if key not in state_dict and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state_dict if key not in expected],
        "of another shape": [
            f"{key} {tuple(tensor.shape)}, not {tuple(expected[key].shape)}"
            for key, tensor in state_dict.items()
            if key in expected and tensor.shape != expected[key].shape
        ],
    }
    if descriptions := [f"{kind}: {format_truncated_list(keys, 2)}" for kind, keys in differences.items() if keys]:
        raise InputError(
            f"The tensors of {name} do not fit {model.pretrained_cfg['architecture']} ({'; '.join(descriptions)}). "
            "Check --architecture, --image-size and --model-args. For modified layers, pass the module in Python."
        )
    module.load_state_dict(state_dict, strict=False)


def _rename_sequential_head(
    state_dict: dict[str, Tensor], head_key: str, expected_keys: Container[str]
) -> dict[str, Tensor]:
    """If the head is the only layer with weights in an added or removed `nn.Sequential`, give it `head_key`."""
    layer_name = head_key.removesuffix(".weight")
    pattern = re.escape(re.sub(r"(\.\d+)+$", "", layer_name)) + r"(\.\d+)*\.(weight|bias)"
    keys = [key for key in state_dict if key not in expected_keys and re.fullmatch(pattern, key)]
    if head_key in state_dict or len({key.rpartition(".")[0] for key in keys}) != 1:
        return state_dict
    new_keys = {key: f"{layer_name}.{key.rpartition('.')[2]}" for key in keys}
    return {new_keys.get(key, key): tensor for key, tensor in state_dict.items()}


def _require_single_head(
    tensors: Mapping[str, Tensor], state_dict: Mapping[str, Tensor], head_key: str, name: str
) -> None:
    """Raise InputError if `tensors` have a layer outside `state_dict` that could be the head that was trained."""
    if (head_weight := state_dict.get(head_key)) is None:
        return
    selected_ids = set(map(id, state_dict.values()))
    for key, tensor in tensors.items():
        is_layer = key.endswith(".weight") and tensor.ndim == 2 and tensor.shape[:1] == head_weight.shape[:1]
        if not is_layer or id(tensor) in selected_ids or _AVERAGED_COPY_PATTERN.search(key):
            continue
        if not torch.equal(tensor.float(), head_weight.float()):
            raise InputError(
                f"{name} has the layer {key} outside the architecture, with as many outputs as its head, so either may "
                "compute the scores. Pass the module in Python, or save only the architecture's state dictionary."
            )


def _iterate_tensors(content: Any, prefix: str, max_depth: int) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(content, Mapping):
        return
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value  # torch.compile adds this to the keys.
        elif max_depth > 1:
            yield from _iterate_tensors(value, f"{prefix}{key}.", max_depth - 1)
