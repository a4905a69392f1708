"""Recognition of split names in directory names, file names and table cells."""

import re
import unicodedata

from vitproof.data.image_set import SPLIT_BY_ALIAS

# "eval" and "holdout" map to the test split, which is never used for training or for model selection.
_WORDS_BY_SPLIT = {
    "train": "trn trainval trainvalid entrenamiento treino treinamento 训练 训练集",
    "val": "dev vld validate validacion validación validacao validação 验证 验证集",
    "test": "eval evaluation holdout heldout tst prueba teste 测试 测试集",
}
SPLIT_BY_WORD = SPLIT_BY_ALIAS | {word: split for split, words in _WORDS_BY_SPLIT.items() for word in words.split()}
_GENERIC_WORDS = "image|images|img|imgs|data|dataset|set|split|files|dir|folder"
_CONCATENATED_NAME = re.compile(f"({'|'.join(SPLIT_BY_WORD)})(?:{_GENERIC_WORDS})?")


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Return the split that a word of `name` denotes, or None, and the other words except generic ones.

    "Test_images2" gives ("test", ""), "seg_train" gives ("train", "seg"), and "restraint" gives (None, "restraint").
    "train_val" is a training split, and "train_test" is no split.
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFC", name)).lower()
    splits, other_words = set(), []
    for word in re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[ _-]out", r"\1out", text)):
        if match := _CONCATENATED_NAME.fullmatch(word):
            splits.add(SPLIT_BY_WORD[match[1]])
        elif not re.fullmatch(_GENERIC_WORDS, word):
            other_words.append(word)
    if splits >= {"train", "test"}:
        splits.clear()
    return next((split for split in ("train", "test", "val") if split in splits), None), " ".join(other_words)


def parse_unqualified_split(name: str) -> str | None:
    """Return the split that `name` denotes if it has only generic words besides, as "test_set" has, or else None."""
    split, qualifier = parse_split_name(name)
    return None if qualifier else split


def parse_path_split(path: str) -> str | None:
    """Return the split of the last component of the slash-separated `path` that denotes one, or None."""
    return next(filter(None, (parse_split_name(part)[0] for part in reversed(path.split("/")))), None)
