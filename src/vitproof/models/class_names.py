"""The class names of a model's outputs, from the `classes` setting or from the model's own files."""

from collections.abc import Sequence
from pathlib import Path

from vitproof.config.classes import IMAGENET_KEYWORD
from vitproof.errors import InputError
from vitproof.label_map import LabelMap, get_imagenet_ids, resolve_class_list

_IMAGENET_CLASS_COUNT = 1000
_MAX_FILE_BYTES = 64 << 20


def read_class_names(classes: Sequence[str]) -> tuple[str, ...]:
    """Return the names that the setting `classes` states: its entries, the lines of one file, or ImageNet's.

    Raises:
        InputError: If a single entry is neither "imagenet" nor a text file with a name on each line.
    """
    if len(classes) != 1:
        return tuple(classes)
    if classes[0] == IMAGENET_KEYWORD:
        return get_imagenet_ids()
    path = Path(classes[0]).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as file:
            names = tuple(line.strip() for line in file.read(_MAX_FILE_BYTES).rstrip().split("\n"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"--classes takes two or more names, '{IMAGENET_KEYWORD}', or a UTF-8 text file with a name on each line, "
            f"but {path} cannot be read: {getattr(error, 'strerror', None) or error}."
        ) from None
    if "" in names:
        raise InputError(f"Line {names.index('') + 1} of {path} is empty. Each line must name one output, in order.")
    return names


def create_label_map(names: Sequence[object]) -> LabelMap:
    """Return the label map of outputs with `names`. The lemmas of ImageNet-1k in class order become WordNet ids."""
    class_names = tuple(map(str, names))
    if class_names and all(name == f"LABEL_{index}" for index, name in enumerate(class_names)):
        return LabelMap(class_names, has_placeholder_names=True)  # The default names of transformers.
    if len(class_names) == _IMAGENET_CLASS_COUNT and resolve_class_list(class_names, False) == get_imagenet_ids():
        return LabelMap(get_imagenet_ids())
    return LabelMap(class_names)


def create_placeholder_label_map(class_count: int) -> LabelMap:
    """Return the label map of `class_count` outputs that have no names."""
    return LabelMap(tuple(map(str, range(class_count))), has_placeholder_names=True)
