"""The class names of a model's outputs, and the matching of a dataset's class names to them."""

import functools
import pkgutil
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vitproof.errors import InputError, format_suggestions, format_truncated_list

_MAX_DETAILED_ERRORS = 10
# Up to this many indices sort in the same order as text and as numbers.
_SINGLE_DIGIT_COUNT = 10
# Consecutive numbers that reach this value are taken to be ImageNet indices.
_MIN_DENSE_IMAGENET_INDEX = 900
_IMAGENET_VARIANTS_BY_CLASS_COUNT = {1000: ("",), 200: ("a", "r")}
_CLASS_ORDER_HINT = (
    "State the class name of each output, in order: pass --classes, or classes=[...] in Python, or set label_names "
    "(timm) or id2label (transformers) in the model's config.json. A model trained on an ImageFolder has that "
    "dataset's classes."
)


class LabelIndex(str):
    """The class name of an integer label of a `Dataset`. Unlike a directory named "10", it may be an output index."""

    __slots__ = ()


def normalize_class_name(name: str) -> str:
    """Return `name` in NFKC form and case-folded, with each run of whitespace and underscores as one space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


@functools.cache
def get_imagenet_lemmas(subset: str = "imagenet-1k") -> dict[str, str]:
    """Return the comma-separated lemmas of each WordNet id in the ImageNet `subset`, in class order."""
    from timm.data import ImageNetInfo  # Importing timm takes seconds, and `check` seldom needs it.

    return ImageNetInfo(subset).label_descriptions(as_dict=True)  # type: ignore[return-value]


@functools.cache
def get_imagenet_ids(variant: str = "") -> tuple[str, ...]:
    """Return the WordNet ids of ImageNet-1k, or of its `variant` "a" or "r", in class order."""
    if not variant:
        return tuple(get_imagenet_lemmas())
    return tuple((pkgutil.get_data("timm.data", f"_info/imagenet_{variant}_synsets.txt") or b"").decode().split())


@functools.lru_cache(maxsize=8)
def resolve_class_list(names: tuple[str, ...], keep_matching_lemmas: bool = True) -> tuple[str, ...]:
    """Return a distinct class name for each label index of a dataset whose class list is `names`.

    The lemmas of ImageNet-1k, -A or -R in class order become WordNet ids, unless `keep_matching_lemmas` is set and
    every one identifies its class. In any other list, a repeated name gets its index as a suffix: "crane (3)".
    """
    counts = Counter(names)
    for variant in _IMAGENET_VARIANTS_BY_CLASS_COUNT.get(len(names), ()):
        wordnet_ids = get_imagenet_ids(variant)
        if _is_lemma_list(names, wordnet_ids):
            imagenet = LabelMap(get_imagenet_ids())
            matched_ids = [[imagenet.names[index] for index in imagenet._find_indices(name)] for name in names]
            is_unambiguous = matched_ids == [[wordnet_id] for wordnet_id in wordnet_ids]
            return names if keep_matching_lemmas and is_unambiguous else wordnet_ids
    return tuple(f"{name} ({index})" if name and counts[name] > 1 else name for index, name in enumerate(names))


def _is_lemma_list(names: Sequence[str], wordnet_ids: Sequence[str]) -> bool:
    """Return whether most `names` are a lemma of the id at their index, and the others are reworded but not moved."""
    keys = [normalize_class_name(name.split(",")[0]) for name in names]
    lemmas = [normalize_class_name(get_imagenet_lemmas()[wordnet_id]).split(", ") for wordnet_id in wordnet_ids]
    mismatches = [index for index, key in enumerate(keys) if key not in lemmas[index]]
    is_reordered = {keys[index] for index in mismatches} & {lemmas[index][0] for index in mismatches}
    return 2 * len(mismatches) < len(names) and not is_reordered


@dataclass(frozen=True)
class LabelMap:
    """The class name of each model output.

    Attributes:
        names: Class names in output order. ImageNet classes are named by WordNet id.
        accepts_indices: Whether the caller stated `names` as the meaning of a `Dataset`'s integer labels.
        has_placeholder_names: Whether the model has no class names, so that `names` are its output indices.
    """

    names: tuple[str, ...]
    accepts_indices: bool = False
    has_placeholder_names: bool = False

    @functools.cached_property
    def is_imagenet(self) -> bool:
        """Whether `names` are the ImageNet-1k WordNet ids, in order."""
        return len(self.names) == 1000 and self.names == tuple(get_imagenet_lemmas())

    @functools.cached_property
    def display_names(self) -> tuple[str, ...]:
        """A unique, readable name for each output. A WordNet id is replaced by its first lemma."""
        short_names = [lemmas[0] if lemmas else name for name, lemmas in zip(self.names, self._lemmas, strict=True)]
        counts = Counter(short_names)
        return tuple(
            short_name if counts[short_name] == 1 else f"{short_name} ({index if short_name == name else name})"
            for index, (short_name, name) in enumerate(zip(short_names, self.names, strict=True))
        )

    def match_names(self, class_names: Sequence[str], origin: str) -> list[int]:
        """Return the output index of each of `class_names`.

        Raises:
            InputError: If a name matches no output or several, or is a number that may or may not be an output
                index. The message names the dataset `origin`.
        """
        if reason := self._find_numbering_ambiguity(class_names):
            raise InputError(f"The classes of {origin} are numbers ({format_truncated_list(class_names, 5)}), {reason}")
        matches = [(name, self._find_indices(name)) for name in class_names]
        errors = [
            f"'{name}' could be {' or '.join(self._format_output(index) for index in indices)}."
            for name, indices in matches
            if len(indices) > 1
        ]
        unknown_names = [name for name, indices in matches if not indices]
        errors += map(self._format_unknown_name, unknown_names[:_MAX_DETAILED_ERRORS])
        if remaining_names := unknown_names[_MAX_DETAILED_ERRORS:]:
            errors.append(f"Also unknown: {format_truncated_list(remaining_names)}.")
        if errors:
            hint = "Rename or remove these classes, or train a model on them."
            if self.has_placeholder_names:
                hint = f"The model has no class names. {_CLASS_ORDER_HINT}"
            elif unknown_names and all(map(str.isdecimal, unknown_names)):
                hint += f" If the numbers are the model's classes: {_CLASS_ORDER_HINT}"
            raise InputError("\n  ".join([f"The classes of {origin} do not match the model's.", *errors, hint]))
        return [indices[0] for _, indices in matches]

    def has_same_classes(self, class_names: Sequence[str]) -> bool:
        """Return whether `class_names` match the outputs one to one, in any order."""
        is_one_to_one = sorted(map(self._find_indices, class_names)) == [[index] for index in range(len(self.names))]
        return is_one_to_one and not self._find_numbering_ambiguity(class_names)

    def _find_numbering_ambiguity(self, class_names: Sequence[str]) -> str | None:
        """Return why the outputs that the numbers `class_names` denote are uncertain, or None if they are certain."""
        if not (class_names and all(normalize_class_name(name).isdecimal() for name in class_names)):
            return None
        are_label_indices = all(isinstance(name, LabelIndex) for name in class_names)
        if are_label_indices and (self.accepts_indices or self.has_placeholder_names):
            return None
        if self.is_imagenet:
            max_index = max(int(normalize_class_name(name)) for name in class_names)
            # ImageNet indices spread over 0 to 999, whereas a dataset's own numbers are consecutive from 0 or 1.
            if max_index < min(max(2 * len(class_names), _SINGLE_DIGIT_COUNT), _MIN_DENSE_IMAGENET_INDEX):
                return (
                    "which look like its own numbering and not like ImageNet indices. Name the classes by WordNet id "
                    "or lemma (for WebDataset, in classnames.txt). If they are ImageNet indices, pass "
                    "classes=[str(index) for index in range(1000)] in Python."
                )
        elif self.has_placeholder_names or (self.accepts_indices and not set(class_names) <= set(self.names)):
            has_numeric_names = not self.has_placeholder_names and any(map(str.isdecimal, self.names))
            if len(self.names) > _SINGLE_DIGIT_COUNT or "0" not in class_names or has_numeric_names:
                return (
                    "which the model does not have as class names. They need not be its output indices: an "
                    f"ImageFolder orders them 0, 1, 10, 11, 2, and some datasets count from 1. {_CLASS_ORDER_HINT}"
                )
        elif are_label_indices and all(map(str.isdecimal, self.names)) and sorted(self.names, key=int) != [*self.names]:
            return (
                f"which could be output indices or the model's class names ({format_truncated_list(self.names, 5)}). "
                "Pass classes=[...] to use them as indices, or give the Dataset a `classes` attribute."
            )
        return None

    def _format_output(self, index: int) -> str:
        name = self.names[index]
        return name if len(self._indices_by_name[name]) == 1 else self.display_names[index]

    def _format_unknown_name(self, name: str) -> str:
        hint = format_suggestions(name, self.display_names)
        return f"The model has no class '{name}'.{hint or f' It has {format_truncated_list(self.display_names, 5)}.'}"

    def _find_indices(self, name: str) -> list[int]:
        if name in self._indices_by_name and not (self.accepts_indices and isinstance(name, LabelIndex)):
            return self._indices_by_name[name]
        key = normalize_class_name(name)
        if (self.accepts_indices or self.is_imagenet) and key.isdecimal():
            return [int(key)] if int(key) < len(self.names) else []
        return next((table[key] for table in self._alias_tables if key in table), [])

    @functools.cached_property
    def _lemmas(self) -> list[list[str]]:
        has_wordnet_ids = any(re.fullmatch(r"n\d{8}", name) for name in self.names)
        lemmas_by_id = get_imagenet_lemmas("imagenet-22k") | get_imagenet_lemmas() if has_wordnet_ids else {}
        return [lemmas_by_id[name].split(", ") if name in lemmas_by_id else [] for name in self.names]

    @functools.cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        return _build_alias_table([name] for name in self.names)

    @functools.cached_property
    def _alias_tables(self) -> list[dict[str, list[int]]]:
        """Normalized aliases by descending priority: 'missile' is one class's first lemma and another's second."""
        aliases_by_priority = [
            [[name] for name in self.names],
            [lemmas[:1] for lemmas in self._lemmas],
            [[", ".join(lemmas), *lemmas] if lemmas else [] for lemmas in self._lemmas],
            [[name] for name in self.display_names],
            # A dataset with the same class list as the model has these names.
            [[name] for name in resolve_class_list(self.names, keep_matching_lemmas=False)],
        ]
        return [
            _build_alias_table(map(normalize_class_name, aliases) for aliases in aliases_by_output)
            for aliases_by_output in aliases_by_priority
        ]


def _build_alias_table(aliases_by_output: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    indices_by_alias = defaultdict(list)
    for index, aliases in enumerate(aliases_by_output):
        for alias in set(aliases):
            indices_by_alias[alias].append(index)
    return dict(indices_by_alias)
