"""Recognizes the frameworks' out-of-memory exceptions, without importing a framework or running an error's code."""

import re
from contextlib import suppress
from typing import NamedTuple

from fitprobe.heap.introspection import get_module_name
from fitprobe.tracefile.fields import MAX_COUNT
from fitprobe.units import parse_bytes

MAX_CHAIN_LENGTH = 20
MAX_MESSAGE_CHARACTERS = 20_000

BUILT_IN_ERROR_TYPES = (MemoryError, RuntimeError, ValueError)
_CLASS_NAMES = ("ResourceExhaustedError", "OutOfMemoryError")
_MESSAGE_PATTERN = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|(CUDA|HIP) (error: )?out of memory"
    r"|(MPS backend|XPU) out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED"
    r"|RESOURCE_EXHAUSTED.*?(?i:memory|OOM)|Dst tensor is not initialized|Out of memory allocating"
)
_HOST_PATTERN = re.compile(r"DefaultCPUAllocator|device:CPU:\d+ by allocator|Out of memory allocating \d+ bytes\.")
_REQUEST_PATTERN = re.compile(r"(?i:allocat(?:e|ing)(?: request for)?) ([\d.]+ ?(?:bytes|[KMGTP]i?B|B))")
_TENSOR_PATTERN = re.compile(r"tensor with shape ?\[([\d,]{1,200})\] and type (\w+)")
_DEVICE_PATTERN = re.compile(r"GPU[ :](\d{1,4})")
_ITEM_BYTES = {"float": 4, "double": 8, "half": 2, "bfloat16": 2, "int32": 4, "int64": 8, "bool": 1, "uint8": 1}


class FailedRequest(NamedTuple):
    error: BaseException
    is_on_host: bool  # certainly; otherwise it is on a device if the job uses one
    device_index: int | None
    requested_bytes: int  # 0 when unknown


def find_failed_request(error: BaseException | None) -> FailedRequest | None:
    """Return the allocation whose failure is `error`, or caused it."""
    for _ in range(MAX_CHAIN_LENGTH):
        if error is None:
            break
        if request := parse_failed_request(error):
            return request
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def parse_failed_request(error: BaseException) -> FailedRequest | None:
    if not (issubclass(type(error), BUILT_IN_ERROR_TYPES) or get_module_name(type(error)).startswith("tensorflow")):
        return None
    if issubclass(type(error), MemoryError):
        # Only numpy's subclass has a size; others have it in the message, or not at all.
        size_bytes = getattr(error, "_total_size", 0) if get_module_name(type(error)).startswith("numpy") else 0
        return FailedRequest(error, True, None, min(size_bytes, MAX_COUNT))
    # TensorFlow keeps the message outside `args`.
    texts = [text for text in (*error.args, vars(error).get("_message")) if type(text) is str]
    message = " ".join(text[:MAX_MESSAGE_CHARACTERS] for text in texts)
    if type(error).__name__ not in _CLASS_NAMES and not _MESSAGE_PATTERN.search(message):
        return None
    device = _DEVICE_PATTERN.search(message)
    requested_bytes = min(_parse_requested_bytes(message), MAX_COUNT)
    return FailedRequest(
        error, bool(_HOST_PATTERN.search(message)), int(device[1]) if device else None, requested_bytes
    )


def _parse_requested_bytes(message: str) -> int:
    if tensor := _TENSOR_PATTERN.search(message):
        size_bytes = _ITEM_BYTES.get(tensor[2], 0)
        for length in filter(None, tensor[1].split(",")):
            size_bytes *= int(length)
        return size_bytes
    with suppress(ValueError):
        if request := _REQUEST_PATTERN.search(message):
            return parse_bytes(request[1])
    return 0
