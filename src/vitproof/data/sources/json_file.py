"""JSON and JSON Lines files with one object per image: Hugging Face metadata, and Label Studio exports."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vitproof.data.sources.table import MAX_LINE_LENGTH, Table, create_record_table, iterate_lines
from vitproof.errors import InputError

MAX_JSON_BYTES = 500_000_000


def parse_json(path: Path) -> Table:
    """Return the table whose rows are the objects in `path`, and whose columns are the keys of any of them.

    Raises:
        InputError: If the file is unreadable, malformed or ambiguous, or if no key identifies images.
    """
    return create_record_table(path, _iterate_records, "line" if _is_json_lines(path) else "record")


def _is_json_lines(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl"


def _iterate_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the 1-based number and the content of each object."""
    location = str(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            if _is_json_lines(path):
                for number, line in enumerate(iterate_lines(file, path), 1):
                    location = f"{path}, line {number}"
                    if line.strip():
                        yield number, _flatten_record(json.loads(line), location)
                return
            if path.stat().st_size > MAX_JSON_BYTES:
                raise InputError(f"{path} is larger than {MAX_JSON_BYTES // 10**6} MB. Convert it to CSV or JSONL.")
            # This avoids parsing a large file of another kind, such as COCO annotations.
            if not file.read(MAX_LINE_LENGTH).lstrip().startswith("["):
                raise InputError(f"{path} must contain a list with one object per image.")
            file.seek(0)
            records = json.load(file)
        for number, record in enumerate(records, 1):
            yield number, _flatten_record(record, f"{path}, record {number}")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not valid JSON: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _flatten_record(record: Any, location: str) -> dict[str, Any]:
    """Return `record`, or the data fields and the label of a task in Label Studio's full JSON form."""
    if not isinstance(record, dict):
        raise InputError(f"{location} must be an object with a 'path' key and a 'label' key.")
    if not (isinstance(record.get("data"), dict) and "annotations" in record):
        return record
    try:
        choice_lists = [
            [
                choice
                for result in annotation["result"]
                for choice in result["value"].get("choices") or map("/".join, result["value"].get("taxonomy", ()))
            ]
            for annotation in record["annotations"]
            if not annotation.get("was_cancelled")
        ]
        distinct_choices = {frozenset(choices) for choices in choice_lists if choices}
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{location} is not a Label Studio classification task.") from None
    if len(distinct_choices) != 1:
        cause = "annotations that disagree" if distinct_choices else "no annotation with a choice"
        raise InputError(f"{location}: task {record.get('id')} has {cause}. Correct it, or omit it from the export.")
    # A data field named "label" holds an imported label, which the annotation supersedes.
    return {"id": record.get("id")} | record["data"] | {"label": sorted(distinct_choices.pop(), key=str)}
