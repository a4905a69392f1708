"""File names packed into one buffer, which forked workers share instead of copying."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, overload

import numpy as np

_FILE_SYSTEM_ENCODING = sys.getfilesystemencoding()


@dataclass(frozen=True, eq=False)
class PackedNames:
    """An array of byte strings that, unlike NumPy's, does not pad each string to the maximum length.

    Attributes:
        buffer: Concatenated NUL-terminated names.
        offsets: (N,) offset of each name in `buffer`.
    """

    buffer: bytes
    offsets: np.ndarray

    @classmethod
    def from_buffer(cls, buffer: bytes) -> Self:
        """Index `buffer`, which is a result of `pack_names` or a concatenation of such results."""
        terminator_offsets = np.flatnonzero(np.frombuffer(buffer, np.uint8) == 0)
        return cls(buffer, np.concatenate([[0], terminator_offsets + 1])[:-1])

    def __len__(self) -> int:
        return len(self.offsets)

    @overload
    def __getitem__(self, selection: int) -> bytes: ...
    @overload
    def __getitem__(self, selection: np.ndarray) -> "PackedNames": ...
    def __getitem__(self, selection: int | np.ndarray) -> "bytes | PackedNames":
        start = self.offsets[selection]
        return PackedNames(self.buffer, start) if start.ndim else self.buffer[start : self.buffer.index(0, start)]


def pack_names(names: Iterable[str], encoding: str = _FILE_SYSTEM_ENCODING) -> bytes:
    """Encode `names` with `encoding` and concatenate them as NUL-terminated strings."""
    return "\0".join([*names, ""]).encode(encoding, "surrogateescape")
