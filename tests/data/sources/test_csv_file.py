import pytest
from data_samples import compute_source_fingerprint, count_images_per_class, scan_source

from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.training_data import load_training_data

CSV_VARIANTS = {
    "canonical": lambda text: text,
    "bom_and_crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "header_aliases": lambda text: text.replace("path,label", " File Name , CLASS "),
    "unknown_header": lambda text: text.replace("path,label", "foto,kleur"),
    "no_header": lambda text: text.removeprefix("path,label\n"),
    "title_and_blank_rows": lambda text: "My images, 2026\n\n" + text.replace("\n", "\n,\n\n"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "extra_column": lambda text: "".join(f"7,{line}\n" for line in text.splitlines()),
}


@pytest.fixture
def csv_path(dataset_directory):
    return dataset_directory / "labels.csv"


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_has_the_fingerprint_of_the_class_directories(dataset_directory, csv_path, variant):
    rows = [f"{path.parent.name}/{path.name},{path.parent.name}\n" for path in dataset_directory.glob("*/*")]
    csv_path.write_text(CSV_VARIANTS[variant]("path,label\n" + "".join(rows)), encoding="utf-8", newline="")
    assert compute_source_fingerprint(csv_path) == compute_source_fingerprint(dataset_directory)


def test_labels_are_parsed_as_strings_and_the_split_column_assigns_splits(csv_path):
    rows = ["red/0.png,NA,train", "red/1.png,007,train", "red/2.png,7,Train", "red/3.png,007,valid"]
    csv_path.write_text("\n".join(["path,label,split", *rows]))
    data = load_training_data(csv_path, None, Recipe())
    assert (data.train.class_names, count_images_per_class(data.val)) == (("007", "7", "NA"), {"007": 1})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("path,label\nred/0.png,\n", "line 2: the label is missing"),
        ("path,label\nred/0.png,red,dark\n", "line 2: too many cells"),
        ("path,class,category\nred/0.png,a,b\n", "could each be the label"),
        ("path,label\nred/0.png,red\nred/1.png,Red\n", "both 'Red' and 'red'"),
        ('path,label\nred/0.png,"red\nred/1.png,red"\n', "line 2: the label contains a line break"),
        ('path,label,note\nred/0.png,red,"5 cm\nred/1.png,red,\n', "line 2: .* unclosed quote"),
        ("path,label\nred/0.png,3\nred/1.png,3.0\n", "both '3' and '3.0'"),
        ("a,b,c\n1,2,3\n", "requires a header row"),
        ("path,label\n", "lists no images"),
        ("path,label\nred/99.png,red\n", "red/99.png: No such file"),
    ],
)
def test_invalid_csv_raises_with_the_cause(csv_path, text, expected_message):
    csv_path.write_text(text)
    with pytest.raises(InputError, match=expected_message):
        scan_source(csv_path)
