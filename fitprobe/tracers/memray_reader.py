"""A program that prints the largest surviving allocations of a memray capture as JSON."""

import itertools
import json
import os
import re
import sys
from contextlib import suppress
from typing import Any

import memray

MAX_STACKS = 60
MAX_FRAMES = 60

_ALLOCATOR_FRAME_PATTERN = re.compile(
    r"alloc|operator new|^std::|^__gnu_cxx|^_?_?mmap|<unknown>|^ffi_|Tensor::Tensor|memray", re.I
)
_OPERATION_PATTERN = re.compile(r"(\w+(?:Op|Kernel))\b")


def describe_allocating_code(frames: list[tuple[str, str, int]]) -> dict[str, str]:
    """Return the `NativeFrame` fields of the TensorFlow op, or else of the first function that is not an allocator."""
    # Keep the frames inside the innermost Python frame: an op further out only called into Python.
    frames = list(itertools.takewhile(lambda frame: "PyEval_Eval" not in frame[0], frames))
    for function, _, _ in frames:
        match = _OPERATION_PATTERN.search(function)
        if match and "tensorflow" in function and not match.group(1).endswith(("OpKernel", "Context")):
            return {"op": match.group(1)}
    for function, filename, _ in frames:
        if "ctypes" in function or "ctypes" in filename:
            return {"library": "ctypes"}
        if not _ALLOCATOR_FRAME_PATTERN.search(function):
            name = re.split(r"[(<]", function.replace("(anonymous namespace)::", ""))[0]
            return {"symbol": name, "library": "" if filename.startswith("<") else os.path.basename(filename)}
    return {}


def list_surviving_allocations(capture_path: str, negligible_bytes: int) -> list[Any]:
    records = list(memray.FileReader(capture_path).get_leaked_allocation_records(merge_threads=True))
    stacks, remaining_bytes = [], sum(record.size for record in records)
    for record in sorted(records, key=lambda record: -record.size)[:MAX_STACKS]:
        if remaining_bytes <= negligible_bytes:
            break
        remaining_bytes -= record.size
        native_frame = {}
        with suppress(NotImplementedError, ValueError):
            native_frame = describe_allocating_code(list(record.native_stack_trace(MAX_FRAMES)))
        stacks.append([record.size, record.n_allocations, native_frame, list(record.stack_trace(MAX_FRAMES))])
    return stacks


if __name__ == "__main__":
    json.dump(list_surviving_allocations(sys.argv[1], int(sys.argv[2])), sys.stdout)
