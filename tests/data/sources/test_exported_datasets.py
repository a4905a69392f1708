"""Directory layouts and tables as annotation tools, competitions and hubs export them."""

import json
import logging
import os
import pickle
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vitproof import InputError
from vitproof.data.image_set import hash_column_values
from vitproof.data.sources import json_file, open_source, table_index, zip_archive


def write_files(root, files):
    """Write `files`: a string of space-separated image paths, whose content is their path, or a dict of texts."""
    for name, text in (files if isinstance(files, dict) else {name: name for name in files.split()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def read_samples(source):
    """Return "<content>=<class>" for the images of each split of `source`."""
    image_sets = {split: read_split() for split, read_split in open_source(source).items()}
    return {
        split: " ".join(
            f"{images.reader(int(row)).decode()}={images.class_names[label]}"
            for row, label in zip(images.rows, images.labels, strict=True)
        )
        for split, images in image_sets.items()
    }


def read_class_names(source):
    return {split: " ".join(read_split().class_names) for split, read_split in open_source(source).items()}


def create_classes(*directories):
    return " ".join(f"{directory}/{name}/0.png" for directory in directories for name in "ab")


def write_zip(path, root, prefix=""):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(root.rglob("*")):
            archive.write(file, prefix + file.relative_to(root).as_posix())
    return path


TRAIN_AND_TEST = {"train": "a b", "test": "a b"}
DIRECTORY_LAYOUTS = [
    (create_classes("seg_train", "seg_test"), TRAIN_AND_TEST),
    (create_classes("seg_train/seg_train", "seg_test/seg_test") + " seg_pred/seg_pred/0.png", TRAIN_AND_TEST),
    (create_classes("train/train", "test/test"), TRAIN_AND_TEST),
    (create_classes("TrainingSet", "testset"), TRAIN_AND_TEST),
    (create_classes("train", "eval"), TRAIN_AND_TEST),
    (create_classes("train", "test_hard"), TRAIN_AND_TEST),
    (create_classes("chest_xray/train", "chest_xray/test"), TRAIN_AND_TEST),
    (create_classes("train_data/train", "train_data/test"), TRAIN_AND_TEST),
    (create_classes("train", "test", "eval"), TRAIN_AND_TEST),
    (create_classes("trn", "tst"), TRAIN_AND_TEST),
    (create_classes("train_val", "hold-out"), TRAIN_AND_TEST),
    (create_classes("entrenamiento", "prueba"), TRAIN_AND_TEST),
    (create_classes("训练集", "测试集"), TRAIN_AND_TEST),
    (create_classes("archive/train_test/train", "archive/train_test/test"), TRAIN_AND_TEST),
    (create_classes("train", "dev", "test"), TRAIN_AND_TEST | {"val": "a b"}),
    (create_classes("train", "val", "test_set"), TRAIN_AND_TEST | {"val": "a b"}),
    (create_classes("train", "val", "test_hard"), {"train": "a b", "val": "a b"}),
    ("a/train/v1/0.png a/test/v2/0.png b/train/v3/0.png", {"train": "a b", "test": "a"}),
    ("a/train/0.png a/test/0.png b/0.png", {"all": "a b"}),
    (create_classes("train") + " test_images/0.png", {"train": "a b"}),
    (create_classes("train") + " test/test/0.png", {"train": "a b"}),
    (create_classes("train") + " val/images/0.png", {"train": "a b"}),
    (create_classes("train") + " docs/notes.md", {"train": "a b"}),
    ("train/car/0.png train/train/0.png test/train/0.png", {"train": "car train", "test": "train"}),
    ("car/0.png train/0.png", {"all": "car train"}),
    ("invalid/0.png valid/0.png", {"all": "invalid valid"}),
    ("bullet_train/0.png test_tube/0.png", {"all": "bullet_train test_tube"}),
    (" ".join(f"{n}/{n}{i}/0.png" for n in ("bus", "car", "train") for i in "12"), {"all": "bus car train"}),
    (".22/0.png 9mm/0.png .git/0.png .ipynb_checkpoints/0.png", {"all": ".22 9mm"}),
]


@pytest.mark.parametrize(("files", "expected"), DIRECTORY_LAYOUTS)
def test_directory_and_its_archive_give_the_real_classes(tmp_path, files, expected):
    root = write_files(tmp_path / "data", files)
    assert read_class_names(root) == expected
    assert read_class_names(write_zip(tmp_path / "flat.zip", root)) == expected
    assert read_class_names(write_zip(tmp_path / "nested.zip", root, "my export/")) == expected


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ("train/0.png test/0.png", "split directories .* have no labels"),
        ("seg_train/seg_train/0.png seg_test/seg_test/0.png", "have no labels"),
        ("train_images/0.png test_images/0.png samples/0.png", "have no labels"),
        (create_classes("train") + " samples/0.png", "train could be a split, or a class like samples"),
        (create_classes("train", "other"), "train could be a split, or a class like other"),
        (create_classes("train") + "".join(f" train/a/{n}.png {n}/0.png" for n in "12345"), "train could be a split"),
        (create_classes("data/train", "data/test") + " assets/0.png", "data has splits and classes of its own"),
        (create_classes("p/p/train", "p/p/valid") + " test/test/0.png", "p/p has splits and classes of its own"),
        (create_classes("fold1/train", "fold1/val", "fold2/train", "fold2/val"), "fold1 has splits and classes"),
        (create_classes("train", "val", "valid"), "two directories for the val split"),
        ("a/0.png b/0.png scans/0.dcm", "scans has only unsupported files, such as scans/0.dcm"),
        ("a/0.png " + os.fsdecode(b"caf\xe9/0.png"), r"caf\\xe9 is not UTF-8"),
    ],
)
def test_unlabeled_or_ambiguous_directory_is_refused(tmp_path, files, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_class_names(write_files(tmp_path, dict.fromkeys(files.split(), "")))


def test_skipped_files_are_counted_in_one_message_except_system_files(tmp_path, caplog):
    files = "a/0.png a/1.dcm a/._0.png a/.DS_Store a/Thumbs.db b/0.png b/.1.png .NET/0.png .git/x docs/x.md"
    with caplog.at_level(logging.WARNING):
        read_class_names(write_files(tmp_path, files))
    assert caplog.messages == [
        f"Ignoring 4 hidden or non-image file(s) in {tmp_path}: .NET, a/1.dcm, b/.1.png, docs/x.md.",
        f"These directories of {tmp_path} have no images, so are not classes: docs.",
    ]


@pytest.mark.parametrize(
    ("directories", "expected_message"),
    [(["pets"], "are the classes, pass {root}/pets directly"), (["x", "y"], "same subdirectories (a, b)")],
)
def test_subdirectories_that_could_be_the_classes_are_named(tmp_path, caplog, directories, expected_message):
    assert read_class_names(write_files(tmp_path, create_classes(*directories))) == {"all": " ".join(directories)}
    assert expected_message.format(root=tmp_path) in caplog.text


def format_json_lines(*records):
    return "\n".join(map(json.dumps, records))


def create_task(image, *choice_lists):
    annotations = [{"result": [{"type": "choices", "value": {"choices": choices}}]} for choices in choice_lists]
    return {"id": 7, "data": {"image": image}, "annotations": annotations}


KAGGLE_IMAGES = "train/1.jpg train/2.png test/1.jpg test/2.jpg"
KAGGLE_SAMPLES = {"all": "train/1.jpg=a train/2.png=b"}
UPLOADS = "upload/1/x.png upload/1/y.png"
UPLOAD_SAMPLES = {"all": "upload/1/x.png=a upload/1/y.png=b"}
EXPORTS = {
    "roboflow": (
        "train/1.jpg train/2.jpg valid/3.jpg",
        {
            "train/_classes.csv": "filename, photo, target\n1.jpg, 1, 0\n2.jpg, 0, 1",
            "valid/_classes.csv": "filename, photo, target\n3.jpg, 0, 1",
        },
        {"train": "train/1.jpg=photo train/2.jpg=target", "val": "valid/3.jpg=target"},
    ),
    "hugging_face_jsonl": (
        "train/1.jpg train/2.jpg test/3.jpg",
        {
            "train/metadata.jsonl": format_json_lines(
                {"file_name": "1.jpg", "label": 0}, {"file_name": "2.jpg", "label": 1}
            ),
            "test/metadata.jsonl": format_json_lines({"file_name": "3.jpg"}),
        },
        {"train": "train/1.jpg=0 train/2.jpg=1"},
    ),
    "hugging_face_table_above_splits": (
        "train/1.jpg train/2.jpg test/3.jpg",
        {"metadata.csv": "file_name,label\ntrain/1.jpg,a\ntrain/2.jpg,b\ntest/3.jpg,a"},
        {"train": "train/1.jpg=a train/2.jpg=b", "test": "test/3.jpg=a"},
    ),
    "hugging_face_storage_directories": (
        "p1/1.jpg p1/2.jpg p2/3.jpg",
        {"metadata.csv": "file_name,label\np1/1.jpg,a\np1/2.jpg,b\np2/3.jpg,a"},
        {"all": "p1/1.jpg=a p1/2.jpg=b p2/3.jpg=a"},
    ),
    "class_directories_with_captions": (
        "a/1.jpg b/2.jpg",
        {"metadata.csv": "file_name,text\na/1.jpg,a cat\nb/2.jpg,a dog"},
        {"all": "a/1.jpg=a b/2.jpg=b"},
    ),
    "class_directories_with_split_column": (
        "a/1.jpg b/2.jpg b/3.jpg",
        {"metadata.csv": "file_name,split\na/1.jpg,train\nb/2.jpg,train\nb/3.jpg,test"},
        {"train": "a/1.jpg=a b/2.jpg=b", "test": "b/3.jpg=b"},
    ),
    "kaggle_ids": (
        KAGGLE_IMAGES,
        {"train.csv": "id,breed\n1,a\n2,b", "test.csv": "id\n1\n2", "sample_submission.csv": "id,breed\n1,a\n2,a"},
        KAGGLE_SAMPLES,
    ),
    "kaggle_names": (KAGGLE_IMAGES, {"labels.csv": "image_id,label,age\n1.jpg,a,3\n2.png,b,4"}, KAGGLE_SAMPLES),
    "kaggle_one_hot": (KAGGLE_IMAGES, {"train.csv": "image_id,a,b\n1,1.0,0.0\n2,0.0,1.0"}, KAGGLE_SAMPLES),
    "kaggle_two_tables": (
        KAGGLE_IMAGES,
        {"train.csv": "id,label\n1,a\n2,b", "test.csv": "id,label\n1,b"},
        {"train": KAGGLE_SAMPLES["all"], "test": "test/1.jpg=b"},
    ),
    "kaggle_storage_directories": (
        "images_part_1/1.jpg images_part_2/2.jpg",
        {"meta.csv": "lesion_id,image_id,dx\nx,1,b\ny,2,a"},
        {"all": "images_part_1/1.jpg=b images_part_2/2.jpg=a"},
    ),
    "images_beside_masks": (
        "images/1.png images/2.png masks/1.png",
        {"labels.csv": "path,label\nimages/1.png,a\nimages/2.png,b"},
        {"all": "images/1.png=a images/2.png=b"},
    ),
    "numbered_class_directories_beside_a_table": (
        "class_1/1.png class_2/2.png",
        {"quality.csv": "path,label\nclass_1/1.png,a\nclass_2/2.png,a"},
        {"all": "class_1/1.png=class_1 class_2/2.png=class_2"},
    ),
    "test_table_with_empty_labels": (
        KAGGLE_IMAGES,
        {"train.csv": "id,label\n1,a\n2,b", "test.csv": "id,label\n1,\n2,"},
        KAGGLE_SAMPLES,
    ),
    "test_rows_with_empty_labels": (
        KAGGLE_IMAGES,
        {"labels.csv": "path,label,split\ntest/1.jpg,,test\ntrain/1.jpg,a,train\ntrain/2.png,b,train"},
        {"train": KAGGLE_SAMPLES["all"]},
    ),
    "roboflow_with_an_empty_split": (
        "train/1.jpg train/2.png",
        {"train/_classes.csv": "filename,a,b\n1.jpg,1,0\n2.png,0,1", "test/_classes.csv": "filename,a,b"},
        {"train": KAGGLE_SAMPLES["all"]},
    ),
    "boolean_one_hot": (KAGGLE_IMAGES, {"train.csv": "id,a,b\n1,True,False\n2,False,True"}, KAGGLE_SAMPLES),
    "paths_of_another_machine": (
        KAGGLE_IMAGES,
        {"labels.csv": "path,label\n/nonexistent/input/train/1.jpg,a\nC:\\data\\train\\2.png,b"},
        KAGGLE_SAMPLES,
    ),
    "label_studio_uploads_beside_the_originals": (
        "photos/x.png",
        {"e.csv": "image,choice\n/data/upload/1/0a1b2c3d-x.png,a\n/data/upload/1/1a1b2c3d-y_1.png,b", "y 1.png": "y"},
        {"all": "photos/x.png=a y=b"},
    ),
    "label_studio_csv": (
        UPLOADS,
        {"e.csv": "annotator,id,image,defect\n1,1,/data/upload/1/x.png,a\n1,2,/data/local-files/?d=upload/1/%79.png,b"},
        {"all": "upload/1/y.png=b upload/1/x.png=a"},
    ),
    "label_studio_short_json": (
        UPLOADS,
        {"e.json": json.dumps([{"image": f"/data/upload/1/{n}.png", "id": 1, "choice": c} for n, c in ("xa", "yb")])},
        UPLOAD_SAMPLES,
    ),
    "label_studio_full_json": (
        UPLOADS,
        {"e.json": json.dumps([create_task(f"/data/upload/1/{n}.png", [c], [c]) for n, c in ("xa", "yb")])},
        UPLOAD_SAMPLES,
    ),
    "one_element_lists": (
        "1.png 2.png",
        {"labels.csv": 'image,labels\n1.png,"[""a""]"\n2.png,[\'b\']'},
        {"all": "1.png=a 2.png=b"},
    ),
    "brackets_in_class_names": (
        "1.png 2.png",
        {"labels.csv": "image,label\n1.png,[red]\n2.png,b"},
        {"all": "1.png=[red] 2.png=b"},
    ),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_export_and_its_archive_give_the_labels_of_its_tables(tmp_path, export):
    images, tables, expected = EXPORTS[export]
    root = write_files(write_files(tmp_path / "data", images), tables)
    assert read_samples(root) == expected
    assert read_samples(write_zip(tmp_path / "data.zip", root, "export/")) == expected
    if export.startswith(("label_studio", "kaggle_names", "kaggle_ids")):
        assert read_samples(root / next(iter(tables))) == expected


def test_parquet_metadata_table_provides_labels_and_columns(tmp_path):
    write_files(tmp_path, "train/1.jpg train/2.png")
    columns = {"file_name": ["2.png", "1.jpg"], "label": ["b", "a"], "patient": [8, 7]}
    pq.write_table(pa.table(columns), tmp_path / "train/metadata.parquet")
    assert read_samples(tmp_path) == {"train": KAGGLE_SAMPLES["all"]}
    images = open_source(tmp_path)["train"]()
    assert images.metadata_columns["patient"].tolist() == hash_column_values("78").tolist()


def test_split_column_with_numbers_is_reported_as_unused(tmp_path, caplog):
    write_files(write_files(tmp_path, "1.png 2.png"), {"t.csv": "path,label,partition\n1.png,a,0\n2.png,b,2"})
    with caplog.at_level(logging.INFO, "vitproof"):
        assert read_class_names(tmp_path / "t.csv") == {"all": "a b"}
    assert "no splits are read from 'partition'" in caplog.text


@pytest.mark.parametrize(
    ("header", "first", "second", "expected_splits"),
    [
        ("set", "train", "test", ("train", "test")),
        ("Usage", "Training", "PublicTest", ("train", "test")),
        ("phase", "train", "dev", ("train", "val")),
        ("is_valid", "False", "True", ("train", "val")),
        ("is_valid", "f", "t", ("train", "val")),
        ("set", "trainval", "tst", ("train", "test")),
        ("is_training_image", "1", "0", ("train", "test")),
        ("is_val,is_test", "1,0", "0,1", ("val", "test")),
        ("set", "A", "B", None),
        ("fold", "0", "1", None),
        ("vehicle", "train", "bus", None),
    ],
)
def test_split_column_is_identified_by_its_values(tmp_path, header, first, second, expected_splits):
    write_files(
        write_files(tmp_path, "1.png 2.png"), {"t.csv": f"path,label,{header}\n1.png,a,{first}\n2.png,b,{second}"}
    )
    expected = dict(zip(expected_splits, "ab", strict=True)) if expected_splits else {"all": "a b"}
    assert read_class_names(tmp_path / "t.csv") == expected


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("t.csv", 'image,labels\n1.png,"[""a"", ""b""]"', "line 2: .* Multi-label"),
        ("t.csv", "image,labels\n1.png,['a' 'b']", "list of 2 classes"),
        ("t.csv", "image,labels\n1.png,[]", "list of 0 classes"),
        ("t.csv", "image,labels\n1.png,a\n2.png,b\n3.png,a b", "'a b' lists 2 classes"),
        ("t.csv", 'image,label\n1.png,a\n2.png,b\n3.png,"a, b"', "'a, b' lists 2 classes"),
        ("t.csv", "image,label\n1.png,a\n2.png,b\n3.png,\"('a', 'b')\"", "lists 2 classes"),
        ("t.csv", 'image,label\n1.png,[a]\n2.png,[b]\n3.png,"[a, b]"', "lists 2 classes"),
        ("t.csv", "path,label,set\n1.png,a,train\n2.png,a,unseen", "not 'unseen'. If the column 'set'"),
        ("t.csv", "path,label,phase\n1.png,a,\n2.png,a,train\n3.png,a,test", "line 2: the split is missing"),
        ("t.csv", "path,label\n1.png,a b\n2.png,a\xa0b", r"both 'a b' and 'a\\xa0b'"),
        ("t.csv", "path,label,split\n1.png,,test\n2.png,a,test", "line 2: the label is missing"),
        ("t.csv", "image,labels\n1.png,['a']\n2.png,b", "some labels are lists"),
        ("t.csv", "filename,a,b\n1.png,1,1", r"line 2: 2 one-hot columns are 1 \(a, b\)"),
        ("t.csv", "1.png,train\n2.png,test", "split names .* but no labels"),
        ("t.csv", "id,color,shape\n1,red,round", "no recognizable label column"),
        ("t.csv", "id,label\n1,a", "'1' matches images/1.png, masks/1.png"),
        ("t.csv", "image,label\nhttps://example.invalid/9.png,a", "lists URLs"),
        ("t.csv", "path,label,set\n1.png,a,test\n2.png,a,fit", "line 3: the split must be"),
        ("t.jsonl", '{"file_name": "1.png", "label": "a"}\n{', "line 2 is not valid JSON"),
        ("t.json", '{"images": []}', "must contain a list"),
        ("t.json", json.dumps([create_task("1.png", ["a"], ["b"])]), "task 7 has annotations that disagree"),
        ("t.json", json.dumps([create_task("1.png")]), "task 7 has no annotation"),
        ("t.json", json.dumps([create_task("1.png", ["a", "b"])]), "record 1: .* Multi-label"),
    ],
)
def test_invalid_table_is_refused_with_the_cause(tmp_path, name, text, expected_message):
    write_files(write_files(tmp_path, "images/1.png masks/1.png"), {name: text})
    with pytest.raises(InputError, match=expected_message):
        read_class_names(tmp_path / name)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json"])
def test_huge_line_is_refused_without_reading_it(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(8 * json_file.MAX_JSON_BYTES)  # A sparse file of 4 GB.
    with pytest.raises(InputError, match=r"has a line of more than|is larger than"):
        open_source(tmp_path / name)


def assert_column_equals(images, name, expected_values):
    columns = pickle.loads(pickle.dumps(images)).metadata_columns
    assert columns[name][images.rows].tolist() == hash_column_values(expected_values).tolist()


def test_metadata_columns_follow_the_storage_rows_and_are_cached(tmp_path, monkeypatch):
    rows = "path,label,split,Patient ID,note\n3.png,a,train,p3,\n2.png,a,test,p2,\n1.png,b,train,p1,e\u0301"
    write_files(write_files(tmp_path, "1.png 2.png 3.png"), {"t.csv": rows})
    for _ in range(2):
        images = open_source(tmp_path / "t.csv")["train"]()
        assert list(images.metadata_columns) == ["Patient ID", "note"]
        assert_column_equals(images, "Patient ID", ["p1", "p3"])
        assert_column_equals(images, "note", ["\u00e9", ""])
        monkeypatch.setattr(table_index, "_parse_table", None)


def test_metadata_table_adds_columns_to_class_directories_without_changing_the_set(tmp_path):
    records = [
        {"file_name": f"train/{name}/0.png", "label": label, "video": 5 + label} for label, name in enumerate("ba")
    ]
    write_files(tmp_path, create_classes("train") + " train/b/1.png")
    write_files(tmp_path, {"metadata.jsonl": format_json_lines(*records)})
    images = open_source(tmp_path)["train"]()
    assert (images.origin, images.class_names, images.get_name(0)) == (str(tmp_path / "train"), ("a", "b"), "a/0.png")
    assert_column_equals(images, "video", ["6", "5", ""])


def test_augmented_roboflow_copies_share_a_source_image(tmp_path):
    write_files(tmp_path, "a/1_jpg.rf.0a.jpg a/1_jpg.rf.0b.jpg a/other.jpg b/1_jpg.rf.0c.jpg")
    assert_column_equals(open_source(tmp_path)["all"](), "source_image", ["a/1_jpg", "a/1_jpg", "", "b/1_jpg"])


def test_archive_is_extracted_again_only_if_it_or_the_cache_changes(tmp_path, cache_directory, monkeypatch):
    root = write_files(tmp_path / "data", create_classes("train"))
    path = write_zip(tmp_path / "data.zip", root)
    assert open_source(path)["train"]().origin == f"{path}/train"
    next(cache_directory.rglob("0.png")).unlink()
    assert read_class_names(path) == {"train": "a b"}
    write_zip(path, write_files(root, "train/c/0.png"))
    assert read_class_names(path) == {"train": "a b c"}
    monkeypatch.setattr(zip_archive, "_extract_members", None)
    assert read_class_names(path) == {"train": "a b c"}


@pytest.mark.parametrize("member", ["../escaped.png", "a\\..\\..\\escaped.png", "{tmp_path}/escaped.png"])
def test_archive_member_outside_the_root_is_refused(tmp_path, cache_directory, member):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr(member.format(tmp_path=tmp_path), "")
    with pytest.raises(InputError, match="outside its root"):
        open_source(tmp_path / "data.zip")
    assert not [*tmp_path.rglob("escaped.png"), *cache_directory.rglob("escaped.png")]


def test_oversized_or_truncated_archive_is_refused(tmp_path, monkeypatch):
    path = write_zip(tmp_path / "data.zip", write_files(tmp_path / "data", "a/0.png b/0.png"))
    monkeypatch.setattr(zip_archive, "MAX_EXTRACTED_BYTES", 10)
    with pytest.raises(InputError, match="expands to 14 bytes"):
        open_source(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"Cannot extract .*data\.zip"):
        open_source(path)
