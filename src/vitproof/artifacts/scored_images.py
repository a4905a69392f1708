"""images.parquet: which images of each dataset an audit scores, and which of them are related."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vitproof.artifacts.storage import write_atomically
from vitproof.errors import InputError

SCORED_IMAGES_FILE = "images.parquet"


class ScoredImages(NamedTuple):
    """The (N,) uint64 keys of one dataset's scored images, and their (N,) uint64 group ids. N may be 0."""

    image_keys: np.ndarray
    group_ids: np.ndarray


def write_scored_images(audit_directory: Path, images_by_prefix: Mapping[str, ScoredImages]) -> None:
    """Store `images_by_prefix`, which is keyed by the metric prefix of each dataset, in `audit_directory`."""
    tables = [
        pa.table(
            {"set": pa.repeat(prefix, len(images.image_keys)), "image": images.image_keys, "group": images.group_ids}
        )
        for prefix, images in images_by_prefix.items()
    ]
    with write_atomically(audit_directory / SCORED_IMAGES_FILE) as temporary_path:
        pq.write_table(pa.concat_tables(tables), temporary_path)


def read_scored_images(audit_directory: Path) -> dict[str, ScoredImages] | None:
    """Return the scored images of each dataset that has any, or None for an audit of version 0.2, which stored none.

    Raises:
        InputError: If the file is corrupt.
    """
    path = audit_directory / SCORED_IMAGES_FILE
    if not path.exists():
        return None
    try:
        table = pq.ParquetFile(path).read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is corrupt ({error}). Run the audit again.") from None
    tables = {prefix: table.filter(pc.equal(table["set"], prefix)) for prefix in pc.unique(table["set"]).to_pylist()}
    return {prefix: ScoredImages(rows["image"].to_numpy(), rows["group"].to_numpy()) for prefix, rows in tables.items()}
