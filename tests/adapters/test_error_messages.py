"""The frameworks' out-of-memory messages."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fitprobe.adapters.out_of_memory import find_failed_request
from fitprobe.tracefile.fields import MAX_COUNT


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), (True, None, 0)),
        (
            RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 800 bytes."),
            (True, None, 800),
        ),
        (RuntimeError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has a total"), (False, 3, 3 * 2**29)),
        (RuntimeError("CUDA error: out of memory"), (False, None, 0)),
        (ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes."), (False, None, 4096)),
        (RuntimeError("Failed copying input tensor to /device:GPU:1: Dst tensor is not initialized."), (False, 1, 0)),
    ],
)
def test_message_gives_memory_space_and_size(error, expected):
    wrapper = KeyError()
    wrapper.__cause__ = error
    assert find_failed_request(error)[1:] == find_failed_request(wrapper)[1:] == expected


@pytest.mark.parametrize("error", [None, RuntimeError("RESOURCE_EXHAUSTED: quota"), KeyError("CUDA out of memory")])
def test_other_error_is_not_recognized(error):
    assert find_failed_request(error) is None


FRAGMENTS = ["allocate ", "tensor with shape[", "] and type float", "GPU ", "9" * 5000, "1.", ",", " GiB", "B", "7"]


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=8))
def test_any_message_gives_a_size_that_a_trace_can_store(fragments):
    request = find_failed_request(RuntimeError("CUDA out of memory " + "".join(fragments)))
    assert 0 <= request.requested_bytes <= MAX_COUNT
