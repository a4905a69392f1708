"""Helpers that write, scan and inspect data sources in the tests."""

import io
import tarfile
from collections import Counter

from samples import write_parquet

from vitproof.data import scanning
from vitproof.data.sources import get_evaluation_split, open_source

SOURCE_FORMATS = ("directory", "csv", "parquet", "tar")


def scan_source(source):
    """Index and scan the evaluation split of `source`. Raise InputError if an image is unreadable."""
    return scanning.scan_image_sets([get_evaluation_split(open_source(source))], skip_unreadable=False)[0]


def compute_source_fingerprint(source):
    return scan_source(source).compute_fingerprint()


def count_images_per_class(images):
    return Counter(images.class_names[label] for label in images.labels)


def redirect_cache(cache_home, monkeypatch):
    """Set XDG_CACHE_HOME to `cache_home`, and return vitproof's cache directory within it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    return cache_home / "vitproof"


def spy_on_decode(monkeypatch):
    """Return a list that receives the arguments of each call to `decode_image` during a scan."""
    calls, original_decode = [], scanning.decode_image

    def decode_and_record(*arguments, **options):
        calls.append(arguments)
        return original_decode(*arguments, **options)

    monkeypatch.setattr(scanning, "decode_image", decode_and_record)
    return calls


def write_tar(path, members):
    """Write the (name, content) pairs `members` to the archive `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_webdataset(path, image_paths, create_annotations=lambda class_name: {".cls": class_name}):
    """Write a sample for each of `image_paths`. `create_annotations` returns its other members, by extension."""
    members = []
    for image_path in image_paths:
        class_name = image_path.parent.name
        key = f"./{class_name}/{image_path.stem}"
        members += [(key + extension, text.encode()) for extension, text in create_annotations(class_name).items()]
        members.append((f"{key}.png", image_path.read_bytes()))
    return write_tar(path, members)


def convert_source(directory, source_format):
    """Write the class directories of `directory` to a sibling file in `source_format`, and return the source's path."""
    image_paths = sorted(directory.glob("*/*.png"))
    if source_format == "csv":
        rows = "".join(f"{directory.name}/{path.relative_to(directory)},{path.parent.name}\n" for path in image_paths)
        (csv_path := directory.with_suffix(".csv")).write_text("path,label\n" + rows)
        return csv_path
    if source_format == "parquet":
        return write_parquet(directory.with_suffix(".parquet"), directory)
    if source_format == "tar":
        return write_webdataset(directory.with_suffix(".tar"), image_paths)
    return directory
