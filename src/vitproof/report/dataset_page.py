"""report.html of `vitproof check`, a single file that shows the images of each finding."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import ImageOps
from torchvision.transforms.v2.functional import pil_to_tensor

from vitproof.artifacts.storage import write_text
from vitproof.auditing.scorer import encode_thumbnails
from vitproof.data.findings import Finding, ImageReference
from vitproof.data.validation import DatasetReport
from vitproof.report.dataset_report import format_status
from vitproof.report.pages import REPORT_FILE, create_environment

_MAX_IMAGE_COUNT = 600
_MAX_GALLERY_IMAGE_COUNT = 60
_THUMBNAIL_SIZE = 160
_PADDING_COLOR = "#f4f6f8"


class _Gallery(NamedTuple):
    finding: Finding
    examples: Sequence[Sequence[ImageReference]]


def write_dataset_page(
    output_directory: Path, report: DatasetReport, findings: Sequence[Finding], origins: Mapping[str, str]
) -> Path:
    """Write the page of `report`, with a gallery for each of its `findings`, and return the path of the page.

    `origins` has the source of each set, by name.
    """
    image_limit = min(_MAX_IMAGE_COUNT // max(len(findings), 1), _MAX_GALLERY_IMAGE_COUNT)
    galleries = [
        _Gallery(finding, finding.examples[: image_limit // max(map(len, finding.examples))])
        for finding in sorted(findings, key=lambda finding: not finding.is_problem)
    ]
    gallery_messages = {finding.format_message() for finding in findings}
    template = create_environment().get_template("check.html")
    page = template.render(
        report=report,
        origins=origins,
        status=format_status(report),
        galleries=galleries,
        other_problems=[problem for problem in report.problems if problem not in gallery_messages],
        other_notes=[note for note in report.notes if note not in gallery_messages],
        render_thumbnail=_render_thumbnail,
        warnings=[],
        gates=[],
    )
    write_text(output_directory / REPORT_FILE, page)
    return output_directory / REPORT_FILE


def _render_thumbnail(reference: ImageReference) -> bytes:
    """Return a JPEG of the whole image, padded to a square."""
    image = reference.images.decode_image(reference.image_index, _THUMBNAIL_SIZE)
    image = image.copy()  # The caller's Dataset may own the image, and `thumbnail` works in place.
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    square_image = ImageOps.pad(image, (max(image.size), max(image.size)), color=_PADDING_COLOR)
    return encode_thumbnails(pil_to_tensor(square_image)[None])[0]
