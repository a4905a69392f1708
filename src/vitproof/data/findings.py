"""Results of `vitproof check` that refer to individual images, in a form that both the console and the page show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vitproof.data.image_set import ImageSet

MAX_EXAMPLES = 60
"""The number of examples that a finding needs to store, since no output shows more."""

_MAX_LISTED_EXAMPLES = 10


class ImageReference(NamedTuple):
    """Image `image_index` of `images`, which is the set named `set_name`, with an optional `annotation` to display."""

    set_name: str
    images: ImageSet
    image_index: int
    annotation: str = ""

    @property
    def name(self) -> str:
        """The file name of the image."""
        return self.images.get_name(self.image_index)

    @property
    def label(self) -> str:
        """The class name of the image."""
        return self.images.class_names[self.images.labels[self.image_index]]

    def __str__(self) -> str:
        text = self.name if self.name.startswith(f"{self.label}/") else f"{self.name} ({self.label})"
        return f"{text}: {self.annotation}" if self.annotation else text


@dataclass(frozen=True)
class Finding:
    """A note or a problem, with the images that it concerns.

    Attributes:
        heading: A sentence without final punctuation.
        examples: At most `MAX_EXAMPLES` instances. Each is one image, a pair, or some members of a group.
        total_count: Number of instances, including those that `examples` omits.
        separator: Joins the images of an example in the message. If None, the message lists no examples.
        advice: A sentence on the consequence or the remedy.
        is_problem: Whether it fails the check.
    """

    heading: str
    examples: Sequence[Sequence[ImageReference]]
    total_count: int
    separator: str | None = " = "
    advice: str = ""
    is_problem: bool = False

    def format_message(self) -> str:
        """Return the heading, the first examples and the advice, one per line."""
        if self.separator is None:
            return f"{self.heading}. {self.advice}".rstrip()
        lines = [self.separator.join(map(str, example)) for example in self.examples[:_MAX_LISTED_EXAMPLES]]
        if (omitted_count := self.total_count - len(lines)) > 0:
            lines.append(f"and {omitted_count:,} more")
        return "\n  ".join([f"{self.heading}:", *lines, *filter(None, [self.advice])])
