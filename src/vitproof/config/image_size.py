"""The height and width of a model input, and the forms in which settings and stored files give them."""

import math
import re
from typing import NamedTuple, Self

from vitproof.errors import InputError

ImageSizeSetting = int | tuple[int, int]
"""One length for a square, and otherwise (height, width)."""

_SIZE_PATTERN = re.compile(r"[\[(]?\s*([0-9]{1,9})\s*(?:[x,\N{MULTIPLICATION SIGN}]\s*([0-9]{1,9})\s*)?[\])]?", re.I)


class ImageSize(NamedTuple):
    """A size in pixels, in the order of a tensor's axes. Pillow uses the reverse order."""

    height: int
    width: int

    @classmethod
    def parse(cls, value: object) -> Self:
        """Parse N, "N", "HxW" or a sequence (H, W). Raise InputError for any other `value`."""
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if not (match := _SIZE_PATTERN.fullmatch(text)):
            raise InputError(
                f"Setting 'image_size' must be an integer, or HEIGHTxWIDTH such as 128x512, not {value!r}."
            )
        return cls(int(match[1]), int(match[2] or match[1]))

    @property
    def is_square(self) -> bool:
        """Whether `height` equals `width`."""
        return self.height == self.width

    @property
    def area(self) -> int:
        """The number of pixels."""
        return self.height * self.width

    def scale_to_area(self, area: int) -> Self:
        """Return the size with this aspect ratio and, up to rounding, `area` pixels."""
        scale = math.sqrt(area / self.area)
        return type(self)(*(max(round(length * scale), 1) for length in self))

    def to_setting(self) -> ImageSizeSetting:
        """Return the form that settings and stored files use."""
        return self.height if self.is_square else (self.height, self.width)

    def __str__(self) -> str:
        return str(self.height) if self.is_square else f"{self.height}x{self.width}"


def parse_image_size_setting(value: object) -> ImageSizeSetting | None:
    """Return the canonical form of the `image_size` setting `value`, so that equal sizes compare equal."""
    return None if value is None or value == "null" else ImageSize.parse(value).to_setting()
