"""The file layout: a preamble, then one frame of length, checksum and MessagePack payload per record."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"FITPROBE"
VERSION = 2
PREAMBLE = struct.Struct("<8sHII")  # magic, version, checksum of the writer's host name, its process id
FRAME = struct.Struct("<II")  # length and CRC-32 of the payload
CLOSED = FRAME.pack(0, 0xC105ED00)  # the writer has closed the file

# Bounds the time that a file made of false frame headers can take, in checksummed bytes per byte of the file.
MAX_SEARCH_COST_RATIO = 16
# A length under 16 MiB, any checksum, and the header of a MessagePack array; or the closing mark.
_FRAME_START = re.compile(rb"(?=...\x00....[\x91-\x9f\xdc]|" + re.escape(CLOSED) + b")", re.DOTALL)


class Frame(NamedTuple):
    offset: int
    payload: bytes | memoryview | None  # None for damaged bytes, which extend to the next frame
    is_truncated: bool = False  # the file ends inside it


def encode_frame(payload: bytes) -> bytes:
    return FRAME.pack(len(payload), zlib.crc32(payload)) + payload


def iterate_frames(data: bytes) -> Iterator[Frame]:
    """Yield the frames after the preamble. After a damaged one, resume at the next whose checksum is valid."""
    view, offset, search_budget = memoryview(data), PREAMBLE.size, MAX_SEARCH_COST_RATIO * len(data)
    while offset < len(data):
        end = _get_frame_end(data, offset)
        if data.startswith(CLOSED, offset):
            pass
        elif _has_valid_checksum(view, offset, end):
            yield Frame(offset, view[offset + FRAME.size : end])
        else:
            next_offset = len(data)
            for start, candidate_end in _iterate_candidates(data, offset + 1):
                search_budget -= candidate_end - start
                if search_budget < 0 or _has_valid_checksum(view, start, candidate_end):
                    next_offset = start if search_budget >= 0 else next_offset
                    break
            yield Frame(offset, None, is_truncated=end > len(data) == next_offset)
            end = next_offset
        offset = end


def _get_frame_end(data: bytes, offset: int) -> int:
    return offset + FRAME.size + int.from_bytes(data[offset : offset + 4], "little")


def _has_valid_checksum(view: memoryview, offset: int, end: int) -> bool:
    """Reject an empty payload, whose checksum is 0: a power failure can leave a run of zeros."""
    start = offset + FRAME.size
    return start < end <= len(view) and zlib.crc32(view[start:end]) == FRAME.unpack_from(view, offset)[1]


def _iterate_candidates(data: bytes, offset: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each apparent frame that is followed by another, or by the end of the file."""
    for match in _FRAME_START.finditer(data, offset):
        end = _get_frame_end(data, match.start())
        if 0 <= len(data) - end <= FRAME.size or _FRAME_START.match(data, end):
            yield match.start(), end
