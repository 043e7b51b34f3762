"""The base types of the fields of a trace."""

from enum import IntEnum, StrEnum
from typing import Annotated, Self

from msgspec import Meta, Struct

# Bounded, so that sums of values from a corrupt file fit in 64 bits.
MAX_COUNT = 2**50
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]


class ArrayStruct(Struct, frozen=True, array_like=True, gc=False):
    """Stored as an array, so the order of fields is the format: add fields at the end, with a default."""


class Record(ArrayStruct, frozen=True, tag=True):
    """One frame of a trace. A reader skips the tags that it does not know, so a tag is never reused."""


class Location(Struct, frozen=True, gc=False):
    """A line of the user's code. String literals in `source` are masked."""

    file: str
    line: Count
    function: str = ""
    source: str = ""


class LibraryFile(ArrayStruct, frozen=True):
    name: str  # the top-level package
    version: str = ""
    file: str = ""  # relative to the directory that the package is installed in


class OpenStrEnum(StrEnum):
    """A value from a later release decodes to an object that equals no member, so code that tests members skips it."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        unknown = str.__new__(cls, value)
        unknown._name_, unknown._value_ = "UNKNOWN", str(value)
        return unknown


class OpenIntEnum(IntEnum):
    """Like `OpenStrEnum`, in one byte, for the fields that occur many times in a snapshot."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, int):
            return None
        unknown = int.__new__(cls, value)
        unknown._name_, unknown._value_ = "UNKNOWN", value
        return unknown
